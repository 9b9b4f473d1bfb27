"""Finds weights that were made by `torch.empty` and never filled, whatever the memory held."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from modinspect.facts import NotAsked
from modinspect.facts.behaviour import Unfilled
from modinspect.runtime import private
from modinspect.runtime.events import Ended, OperatorRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.nested import tensors_among
from modinspect.runtime.model.storages import is_ordinary, storages_of
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.probes.first_step import StepCollector
from modinspect.runtime.probes.runs import Runs, from_steps

# Exact in every float type from float16 up, and so small that the model runs as with fresh memory.
_MARKER = 3 * 2.0**-24
_aten = torch.ops.aten
_EMPTY = {
    id(operator)
    for operator in (
        _aten.empty.memory_format,
        _aten.empty_like.default,
        _aten.empty_strided.default,
        _aten.new_empty.default,
    )
}
_seen_built: WeakSet[nn.Module] = WeakSet()


class _Marking(private.DispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **kwargs or {})
        if id(operator) in _EMPTY and _can_hold_marker(result):
            result.fill_(_MARKER)
        return result


@contextmanager
def marking_unfilled() -> Iterator[None]:
    """Inside the block, new memory holds a marker until something is written to it."""

    def note(module: nn.Module, name: str, value: Any) -> None:
        if type(module).__hash__ is not None:
            _seen_built.add(module)

    with (
        register_module_parameter_registration_hook(note),
        register_module_buffer_registration_hook(note),
        register_module_module_registration_hook(note),
        _Marking(),
    ):
        yield


class _Unfilled(StepCollector):
    """The first batch may still fill a weight, and an unread buffer is only space for later."""

    def start(self) -> None:
        tree = self.first.step.tree
        modules = (m for m in tree.modules if isinstance(m, nn.Module) and isinstance(m, Hashable))
        self.was_marked = any(module in _seen_built for module in modules)
        self._before = set(_marked(tree) if self.was_marked else ())
        self._read: set[int] = set()
        self.names: list[str] = []

    @on(OperatorRan)
    def reading(self, ran: OperatorRan) -> None:
        for tensor in tensors_among(*ran.args) if self._before else ():
            self._read.update(map(id, storages_of(tensor)))

    @on(Ended)
    def ended(self, event: Ended) -> None:
        for name, tensor in _marked(self.first.step.tree).items() if self._before else ():
            is_read = id(tensor.untyped_storage()) in self._read and (tensor == _MARKER).all()
            if name in self._before and (isinstance(tensor, nn.Parameter) or is_read):
                self.names.append(name)


@from_steps("train", "eval", watching=_Unfilled)
def unfilled(runs: Runs) -> Unfilled:
    found = runs.whose_forward_ran()[0].bus.collected(_Unfilled)
    if not (found.was_marked and runs.experiment.has_values):
        raise NotAsked("the model was not built from code, with values")
    return Unfilled(tuple(found.names))


def _marked(tree: Tree) -> dict[str, Tensor]:
    first_names = {id(tensor): (name, tensor) for name, _, tensor in reversed([*tree.tensors()])}
    with private.unwatched():
        return {name: t for name, t in reversed(first_names.values()) if _holds_marker(t)}


def _holds_marker(tensor: Tensor) -> bool:
    """In whole rows, or in a large part: a single trained value may equal it by chance."""
    if not (_can_hold_marker(tensor) and tensor.numel()):
        return False
    rows = torch.atleast_2d(tensor.detach()).flatten(1)
    if not ((rows[:, 0] == _MARKER) | (rows[:, -1] == _MARKER)).any():
        return False
    marked = rows == _MARKER
    return bool(marked.all(1).any() or 4 * marked.sum() >= marked.numel())


def _can_hold_marker(tensor: Tensor) -> bool:
    usable = is_ordinary(tensor) and not tensor.is_meta
    return usable and tensor.is_floating_point() and tensor.itemsize > 1
