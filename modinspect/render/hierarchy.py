"""The stored hierarchy: modules and dotted prefixes, and which of them are alike."""

from collections.abc import Hashable

from modinspect.names import parent
from modinspect.render import Display
from modinspect.render.folding import Repeats, runs
from modinspect.render.names import matcher
from modinspect.render.tensor_rows import natural
from modinspect.render.traits import traits
from modinspect.report.model import ModelReport


class Hierarchy:
    """Every module and dotted prefix in a report, with the totals of those that have them."""

    def __init__(self, model: ModelReport) -> None:
        self.totals = {each.name: each.totals for each in model.subtrees}
        if model.totals:
            self.totals[""] = model.totals
        self.types = {name: m.type for m in model.modules for name in (m.fqn, *m.aliases)}
        self.children: dict[str, list[str]] = {"": []}
        self.tensors = [name for tensor in model.tensors for name in (tensor.name, *tensor.aliases)]
        for name in (*self.types, *self.totals, *map(parent, self.tensors)):
            self._add(name)
        held = traits(model, self.children)
        self.kinds: dict[str, int] = {}
        numbering: dict[Hashable, int] = {}
        for name in sorted(self.children, key=len, reverse=True):
            below = self.children[name]
            if all(child.rpartition(".")[2].isdigit() for child in below):
                below.sort(key=natural)
            inside = frozenset((child[len(name) :], self.kinds[child]) for child in below)
            key = (self.types.get(name), self.totals.get(name), held.get(name), inside)
            self.kinds[name] = numbering.setdefault(key, len(numbering))

    def _add(self, name: str) -> None:
        missing = []
        while name not in self.children:
            missing.append(name)
            name = parent(name)
        for child in reversed(missing):
            self.children[name].append(child)
            self.children[child], name = [], child

    def runs(self, names: list[str]) -> list[Repeats]:
        """The runs of identical siblings, as indices into `names`."""
        return runs(range(len(names)), names, [self.kinds[name] for name in names])

    def shown(self, root: str, display: Display) -> set[str]:
        matches = matcher(display.filter, root)
        shown = {""}
        for name in (*filter(matches, self.children), *map(parent, filter(matches, self.tensors))):
            while name not in shown:
                shown.add(name)
                name = parent(name)
        if display.depth is None:
            return shown
        return {name for name in shown if not name or name.count(".") < display.depth}
