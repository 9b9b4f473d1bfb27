"""Where in the source a fault can be mended."""

import ast
import os
from collections.abc import Iterator
from functools import lru_cache

from modinspect.names import lineage
from modinspect.paths import start_folder
from modinspect.rules.facts import Facts
from modinspect.rules.rule import Fault
from modinspect.rules.suppressions import Comment, comments_in
from modinspect.source import parsed, text_of, tree_of

Place = tuple[str | None, int | None]

_REGISTERING = ("register_buffer", "register_parameter", "register_module", "add_module")


class Places:
    """In the user's own classes or, in a model with none, in those of its library."""

    def __init__(self, facts: Facts) -> None:
        self._seen = facts.seen
        modules = [info for info in facts.inventory.modules if info.file]
        own = [info for info in modules if info.fqn in facts.seen.own_code]
        self._classes = {
            name: (str(info.file), info.line)
            for info in own or (m for m in modules if not str(m.file).startswith("torch/"))
            for name in (info.fqn, *info.aliases)
        }

    def of(self, fault: Fault) -> Place:
        """The line that defines the layer or tensor at fault, or else its owner's class."""
        if fault.place:
            return fault.place
        file, line = self._defined_at(fault)
        # A model of stock layers has no source of the user's. The script's line stands in for it.
        is_users = file and os.path.isfile(os.path.join(start_folder(), file))
        return (file, line) if is_users or not self._seen.built_at else self._seen.built_at

    def comments(self) -> Iterator[Comment]:
        """Those that ask for silence, where this check could have found something."""
        classes = set(self._classes.values()) if self._seen.own_code else set()
        for file in {*self._seen.files, *(file for file, _ in classes)}:
            for comment in comments_in(file):
                around = [
                    node
                    for node in ast.walk(tree_of(file))
                    if isinstance(node, ast.ClassDef) and "def forward" in ast.unparse(node)
                    if node.lineno <= comment.line <= (node.end_lineno or 0)
                ]
                is_for_run = "backward(" in text_of(file) and not self._seen.watched
                if any((file, node.lineno) in classes for node in around) or not (
                    around or is_for_run
                ):
                    yield comment

    def _defined_at(self, fault: Fault) -> Place:
        if fault.owner is None:
            return None, None
        around = (*reversed([*lineage(fault.owner)]), "")
        owner = next((fqn for fqn in around if fqn in self._classes), None)
        if owner is None:
            return None, None
        file, line = self._classes[owner]
        defined = _definitions(text_of(file)).get(line or 0, {})
        prefix = f"{owner}." if owner else ""
        inside = (name.removeprefix(prefix) for name in fault.subjects if name.startswith(prefix))
        attributes = (next(lineage(name)) for name in inside)
        return file, next((defined[name] for name in attributes if name in defined), line)


@lru_cache(maxsize=8)
def _definitions(source: str) -> dict[int, dict[str, int]]:
    """By the line of each class, the line that first sets each of its attributes."""
    classes = [node for node in ast.walk(parsed(source)) if isinstance(node, ast.ClassDef)]
    found: dict[int, dict[str, int]] = {}
    by_name: dict[str, dict[str, int]] = {}
    for cls in sorted(classes, key=lambda cls: cls.lineno):
        inherited = (by_name.get(ast.unparse(base), {}) for base in reversed(cls.bases))
        lines = {name: line for base in inherited for name, line in base.items()}
        lines |= {name: line for line, name in sorted(_attributes_set(cls), reverse=True)}
        found[cls.lineno] = by_name[cls.name] = lines
    return found


def _attributes_set(cls: ast.ClassDef) -> Iterator[tuple[int, str]]:
    for node in ast.walk(cls):
        match node:
            case ast.Attribute(value=ast.Name(), attr=name, ctx=ast.Store()):
                yield node.lineno, name
            case ast.Call(func=ast.Attribute(attr=method), args=[ast.Constant(str(name)), *_]):
                if method in _REGISTERING:
                    yield node.lineno, name
