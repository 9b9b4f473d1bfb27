"""The contents of containers and plain objects, noted so that they can be put back."""

from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, from_numpy, nn

from modinspect.runtime.model.attributes import DEEPEST
from modinspect.runtime.model.nested import filled_slots, items_of
from modinspect.runtime.model.randomness import rewinder
from modinspect.runtime.model.source import is_installed

_INERT = frozenset({bool, int, float, str, type(None), FunctionType, MethodType, ModuleType})
_TABLES = frozenset({dict, set, OrderedDict})
# Most of a module's attributes are torch's tables of hooks, which are nearly always empty.
_TORCHS, _KINDS = zip(*((name, type(v)) for name, v in vars(nn.Module()).items()), strict=True)
_hook_tables = itemgetter(*(n for n, kind in enumerate(_KINDS) if kind is OrderedDict))
_other_tables = itemgetter(*(n for n, kind in enumerate(_KINDS) if kind in (dict, set)))
_MOST_ITEMS = 1000  # a larger container is data, such as a vocabulary: it is kept, and not entered
# No operator shows a write to an array, so each step copies it. A larger one is a dataset.
_ARRAY_IN_MEMORY_BYTES, _LARGEST_ARRAY_BYTES = 16 << 20, 1 << 30


class Contents:
    """The public lists collect what is met on the way, for the caller to look after."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.large_arrays: list[Tensor] = []  # their bytes
        self._seen: set[int] = set()
        self._empty: list[Any] = []
        self._filled: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._undo: list[Callable[[], object]] = []

    def note_attributes(self, attributes: dict[str, Any], tables: tuple[Any, ...]) -> None:
        """Note a module's attributes. Its `tables` of children and tensors are not entered."""
        self._filled.append((attributes, attributes.copy()))
        values = tuple(attributes.values())
        if tuple(attributes)[: len(_TORCHS)] == _TORCHS and not any(hooks := _hook_tables(values)):
            self._empty += hooks
            values = _other_tables(values) + values[len(_TORCHS) :]
        for value in values:
            kind = type(value)
            if kind in _INERT:
                continue
            if kind in _TABLES and not value:
                self._empty.append(value)
            elif kind is dict and (value is tables[0] or value is tables[1]):
                self._filled.append((value, value.copy()))
            else:
                self.note(value)

    def note(self, value: Any, depth: int = 0, *, of_libraries: bool = False) -> None:
        """A library's object with no `state_dict`, such as a logger, is entered only on request."""
        if (
            type(value) in _INERT
            or isinstance(value, type)
            or id(value) in self._seen
            or depth > DEEPEST
        ):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, nn.Module):
            self.modules.append(value)
        elif rewind := rewinder(value):
            self._undo.append(rewind)
        elif isinstance(value, np.ndarray):
            self._note_array(value)
        elif isinstance(value, dict | list | tuple | set | deque):
            if not isinstance(value, tuple):
                self.keep(value)
            if len(items := items_of(value)) <= _MOST_ITEMS or _is_of_tensors(value, items):
                for inner in items:
                    self.note(inner, depth + 1, of_libraries=of_libraries)
        elif hasattr(type(value), "state_dict"):  # an optimizer, a scheduler, a scaler, an average
            self._note_object(value, 0, of_libraries=False)
        elif of_libraries or _is_plain_object(type(value)):
            self._note_object(value, depth, of_libraries=of_libraries)

    def _note_array(self, array: Any) -> None:
        if not array.flags.writeable or array.nbytes > _LARGEST_ARRAY_BYTES:
            return
        if array.nbytes < _ARRAY_IN_MEMORY_BYTES or array.dtype.hasobject or not array.flags.forc:
            self._arrays.append((array, array.copy()))
        else:
            self.large_arrays.append(from_numpy(np.asarray(array).ravel("K").view(np.uint8)))

    def _note_object(self, value: Any, depth: int, *, of_libraries: bool) -> None:
        if type(value).__dictoffset__:
            self.note(vars(value), depth, of_libraries=of_libraries)
        for slot, inner in filled_slots(value):
            self._undo.append(partial(slot.__set__, value, inner))
            self.note(inner, depth + 1, of_libraries=of_libraries)

    def keep(self, container: Any) -> None:
        if type(container) is dict and not container:
            self._empty.append(container)
        else:
            items = dict(container) if isinstance(container, dict) else items_of(container)
            self._filled.append((container, items))

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, items in self._filled:
            if type(container) is dict:
                container.clear()
                container.update(items)
            elif not _holds(container, items):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(items)
        for array, saved in self._arrays:
            if array.shape == saved.shape:
                np.copyto(array, saved)
        for undo in self._undo:
            undo()


def _holds(container: Any, items: Any) -> bool:
    """A container that did not change is left alone: it may be read-only."""
    now = [*container, *container.values()] if isinstance(container, dict) else items_of(container)
    before = [*items, *items.values()] if isinstance(container, dict) else items
    return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))


def _is_of_tensors(container: Any, items: list[Any]) -> bool:
    """As are the averages of a large model's weights, and an optimizer's state, by its keys."""
    key = next(iter(container)) if isinstance(container, dict) else None
    return isinstance(items[0], Tensor | nn.Module) or isinstance(key, Tensor)


def _is_plain_object(cls: type) -> bool:
    return cls is SimpleNamespace or not is_installed(cls)
