"""Splits a training checkpoint into its sections, and finds the model's among them."""

import re
from collections.abc import Hashable
from typing import Any

from msgspec import Struct

from modinspect.formats.inert import Key, Object
from modinspect.formats.limits import BadFile
from modinspect.formats.rebuild import is_tensor
from modinspect.formats.scalars import scalar_text
from modinspect.formats.walk import CONTAINERS, Contents, Walker, children, label
from modinspect.report.inventory import Entry, Inventory
from modinspect.report.tensors import Section
from modinspect.sharing import Census
from modinspect.wording import some

# Most telling first.
_MODEL_NAMES = [
    "state_dict",
    "model_state_dict",
    "model",
    "model_state",
    "model_dict",
    "model_weights",
    "models",
    "net",
    "network",
    "net_state_dict",
    "network_state_dict",
    "network_weights",
    "module",
    "weights",
    "params",
    "parameters",
    "policy",
]
_LIKE_A_MODEL = re.compile(r"model|state_?dict|weights|params")
_AVERAGED = re.compile(r"ema(?![a-z])|swa(?![a-z])|averag|teacher|shadow")
_TRAINING_STATE = re.compile(
    r"optim(?!ized)|(^|_)opt\d*($|_)|scheduler|(^|_)lr($|_)|scaler|rng|random_state|^amp$"
    r"|^(callbacks|loops|hyper_parameters|hparams|args|cfg|config|metrics|history|extra_state)$"
)
_WRAPPERS = ("state", "app", "checkpoint")
_MAX_DEPTH = 4
_MAX_SECTIONS = 1000


class _Part(Struct):
    key: Any
    name: str
    node: Any
    contents: Contents

    @property
    def is_training_state(self) -> bool:
        return _is_optimizer(self.node) or bool(_TRAINING_STATE.search(self.name.lower()))

    @property
    def is_group(self) -> bool:
        """A container of tensors, or a module."""
        holds = self.contents.entries or self.contents.modules
        return bool(holds) and not _is_single(self.node)


def inventory_of(format: str, root: Any, walker: Walker, key: str | None) -> Inventory:
    """The model's section of `root`, or the one that `key` names."""
    return _Checkpoint(walker).read(format, root, key)


class _Checkpoint:
    def __init__(self, walker: Walker) -> None:
        self.walker = walker
        self.above: list[Any] = []
        self.trail: list[_Part] = []
        self.listed: list[tuple[str, _Part]] = []
        self.notes: list[str] = []

    def read(self, format: str, root: Any, key: str | None) -> Inventory:
        node = root if key is None else self._follow(root, key)
        while len(self.trail) < _MAX_DEPTH and key is None and (part := self._choose(node)):
            node = self._enter(node, part)

        others: list[Entry] = []
        if self.trail and (self.trail[-1].node is node):
            contents = self.trail[-1].contents
        else:
            contents = self.walker.contents(node, "tensor", self.above)
        if key is None and _is_optimizer(node):
            self.notes.append("This is an optimizer's state, which is never counted as a model.")
            contents = Contents([], ())
        elif not contents.entries and not contents.modules:
            self.notes.append("There are no tensors here.")
        entries = contents.entries
        if key is None and (skipped := self._training_state_in(node)):
            entries = [entry for entry in entries if not entry.name.startswith(skipped)]
        for _, part in self.listed:
            others += () if any(part is step for step in self.trail) else part.contents.entries

        return Inventory(
            format=format,
            entries=tuple(entries),
            modules=contents.modules,
            section=".".join(part.name for part in self.trail) if self.trail else None,
            section_path=tuple(_raw(part.key) for part in self.trail),
            sections=tuple(_section(name, part) for name, part in self.listed),
            storage_bytes=_storage_bytes(entries, others),
            notes=tuple(self.notes),
        )

    def _split(self, node: Any) -> list[_Part]:
        """A module, a tensor and a plain state dict have no sections."""
        if _is_single(node) or (type(node) is Object and self.walker.members(node)):
            return []
        items = list(children(node))
        if len(items) > _MAX_SECTIONS or all(_is_single(value) for _, value in items):
            return []
        above = [*self.above, node]
        return [
            _Part(key, name, value, self.walker.contents(value, name, above))
            for key, value in items
            for name in [label(key)[:200]]
        ]

    def _list(self, parts: list[_Part]) -> None:
        prefix = "".join(f"{part.name}." for part in self.trail)
        self.listed += [(prefix + part.name, part) for part in parts]

    def _enter(self, node: Any, part: _Part) -> Any:
        self.above.append(node)
        self.trail.append(part)
        return part.node

    def _choose(self, node: Any) -> _Part | None:
        if _from_state_dict(node):
            return None
        parts = self._split(node)
        if _is_optimizer(node):
            self._list(parts)
            return None
        candidates = [part for part in parts if part.is_group and not part.is_training_state]
        loose = [part for part in parts if _is_single(part.node)]
        if any("." in part.name for part in loose) and not any(map(_is_named, candidates)):
            return None  # a state dict that keeps extra state or packed weights in containers
        training = any(_is_optimizer(part.node) for part in parts)
        scalars = any(type(part.node) not in CONTAINERS for part in parts if part not in loose)
        whole = all(_from_state_dict(p.node) or p.contents.modules for p in candidates)
        evident = any(map(_is_named, candidates)) or training
        if not candidates or not (
            evident or (not loose and (whole or (scalars and len(candidates) == 1)))
        ):
            if training or (scalars and not self.trail and not any(p.is_group for p in parts)):
                self._list([part for part in parts if part not in loose])
            return None
        chosen = min(candidates, key=_preference)
        self._list(parts)
        if rivals := [part.name for part in candidates if part is not chosen]:
            prefix = "".join(f"{part.name}." for part in self.trail)
            self.notes.append(
                f"Took {prefix}{chosen.name} as the model. "
                f"--key chooses another: {some([prefix + name for name in rivals], 12)}."
            )
        return chosen

    def _training_state_in(self, node: Any) -> tuple[str, ...]:
        """For weights that lie loose beside an optimizer."""
        if _is_single(node) or (type(node) is Object and self.walker.members(node)):
            return ()
        return tuple(f"{label(key)}." for key, value in children(node) if _is_optimizer(value))

    def _follow(self, node: Any, key: str) -> Any:
        """A key may have dots of its own, or use them to reach into a section."""
        rest = key
        while True:
            parts = self._split(node)
            self._list(parts)
            matches = [part for part in parts if f"{rest}.".startswith(f"{part.name}.")]
            if not matches:
                raise BadFile(self._no_such_section(key))
            part = max(matches, key=lambda part: len(part.name))
            node = self._enter(node, part)
            if rest == part.name:
                break
            rest = rest[len(part.name) + 1 :]
        if not part.contents.entries and not part.contents.modules:
            raise BadFile(f"has no tensors in its section {key}. {self._choices()}")
        return node

    def _no_such_section(self, key: str) -> str:
        if not self.listed:
            return no_sections(key)
        return f"has no section {key}. {self._choices()}"

    def _choices(self) -> str:
        names = [name for name, part in self.listed if part.contents.entries]
        return f"Those with tensors: {some(names, 20)}." if names else "It has none anywhere."


def no_sections(key: str) -> str:
    return f"has no sections, so --key {key} selects nothing. Leave it out."


def _is_single(node: Any) -> bool:
    return type(node) is Entry or is_tensor(node)


def _from_state_dict(node: Any) -> bool:
    state = getattr(node, "state", None)
    return isinstance(node, dict) and type(state) is dict and "_metadata" in state


def _is_optimizer(node: Any) -> bool:
    fields = node.attributes if type(node) is Object else node
    if type(node) is list:
        return any(_is_optimizer(item) for item in node[:8] if type(item) is not list)
    return isinstance(fields, dict) and "param_groups" in fields


def _is_named(part: _Part) -> bool:
    name = part.name.lower()
    return name in _MODEL_NAMES or name in _WRAPPERS or bool(_LIKE_A_MODEL.search(name))


def _preference(part: _Part) -> tuple[bool, int, bool]:
    """Lowest first; among equals, the first in the file."""
    name = part.name.lower()
    known = _MODEL_NAMES.index(name) if name in _MODEL_NAMES else len(_MODEL_NAMES)
    return bool(_AVERAGED.search(name)), known, not _is_named(part)


def _raw(key: Any) -> str | int:
    return label(key) if type(key) is Key else key


def _section(name: str, part: _Part) -> Section:
    census = Census(part.contents.entries)
    numel, nbytes = census.stored()
    value = None if part.is_group else scalar_text(part.node, part.contents.entries)
    return Section(key=name, tensors=census.count(), numel=numel, bytes=nbytes, value=value)


def _storage_bytes(entries: list[Entry], others: list[Entry]) -> dict[Hashable, int]:
    """The storages that only the model's dense tensors use."""
    elsewhere = {entry.view.storage for entry in others if entry.view}
    for entry in (*entries, *others):
        if entry.parts:
            elsewhere.update(view.storage for view in entry.parts)
    sizes = {}
    for entry in entries:
        storage = getattr(getattr(entry.read, "dense", entry.read), "storage", None)
        if entry.view and storage and storage.key not in elsewhere:
            sizes[storage.key] = storage.size
    return sizes
