"""Follows memory from `torch.empty` until it is written. A script's is not marked, as lint's is."""

import ast
import weakref
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from modinspect.facts import NotAsked
from modinspect.facts.behaviour import Unfilled
from modinspect.runtime import private
from modinspect.runtime.events import BeforeBackward, Ended, FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model import source
from modinspect.runtime.model.nested import tensors_among
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.fingerprints import on_host, sample
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.memory import address
from modinspect.runtime.watching.models import Model
from modinspect.runtime.watching.rehearsal.cadence import value_of
from modinspect.source import nodes_around

_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty"}
_MOVING = {"to", "cuda", "cpu", "half", "bfloat16", "float", "double", "clone"}
_HANDING_OUT = {"numpy", "data_ptr", "untyped_storage", "broadcast", "__array__"}
_NOT_WRITING = {"requires_grad_", "share_memory_", "detach_", "__len__", "__getitem__"}


class _Allocations(LoopCollector):
    def start(self) -> None:
        self.built: set[int] = set()  # the ids of modules
        self.unfilled: dict[int, Tensor] = {}
        # A sample shows a write that no function mode sees, such as another thread's.
        self._new: weakref.WeakKeyDictionary[UntypedStorage, Tensor] = weakref.WeakKeyDictionary()
        hook = register_module_parameter_registration_hook(self.guarded(self._registering))
        self.bus.undo.enter_context(hook)

    def _registering(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        if self._may_be_building():
            self.built.add(id(module))
            with private.unwatched():
                is_untouched = _is_dense(tensor) and not (
                    tensor.is_inference() or private.version(tensor)
                )
                if is_untouched and (frame := _registrar()) and _takes_sizes(frame):
                    self._add(tensor)

    @on(FunctionRan)
    def ran(self, ran: FunctionRan) -> None:
        name = ran.name
        if name in _EMPTY:
            if self._may_be_building():
                self._add(ran.result)
        elif not self._new or name in _NOT_WRITING:
            return
        elif name in _MOVING:
            if ran.args and self._is_new(ran.args[0]) and not self._is_new(ran.result):
                self._add(ran.result)
        elif name.endswith("_") or name in _HANDING_OUT or "out" in ran.kwargs:
            first = ran.args[0] if ran.args else ran.kwargs.get("tensor")
            for tensor in filter(self._is_new, tensors_among(first, ran.kwargs.get("out"))):
                del self._new[tensor.untyped_storage()]

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        if self._new and self.loop.running_pass is not None:
            self._settle(list(self.loop.running_pass.leaves.values()))

    @on(Ended)
    def ended(self, event: Ended) -> None:
        for model in self.loop.titles if self._new else ():
            self._settle(list(model.parameters().values()))

    def _may_be_building(self) -> bool:
        if self.loop.uses.running():
            return False
        return not self.loop.steps.passes or stack.is_building_a_module()

    def _add(self, tensor: Any) -> None:
        if _is_dense(tensor) and tensor.is_floating_point():
            self._new[tensor.untyped_storage()] = sample(tensor)

    def _is_new(self, tensor: Any) -> bool:
        return _is_dense(tensor) and tensor.untyped_storage() in self._new

    def _settle(self, tensors: list[Tensor]) -> None:
        new = {tensor.untyped_storage(): tensor for tensor in tensors if self._is_new(tensor)}
        before = on_host(self._new.pop(storage).view(torch.uint8) for storage in new)
        now = on_host(sample(tensor).view(torch.uint8) for tensor in new.values())
        for tensor, first, last in zip(new.values(), before, now, strict=True):
            if torch.equal(first, last):
                self.unfilled[id(tensor)] = tensor


def _is_dense(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and bool(address(tensor))


def _registrar() -> FrameType | None:
    """The user's function that is registering a parameter, if it is not a library's."""
    user, inner = next(stack.user_frames(), None), None
    for frame in stack.frames():
        if frame is user:
            break
        inner = frame
    return user if inner and inner.f_code.co_name in ("__setattr__", "register_parameter") else None


def _takes_sizes(frame: FrameType) -> bool:
    """Whether the line has `Parameter(torch.Tensor(3, 4))`, which no function mode sees."""

    def is_call(node: ast.AST, ending: str) -> bool:
        return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(ending)

    statements = nodes_around(frame.f_code.co_filename, frame.f_lineno)[:1]
    made: list[Any] = [n for s in statements for n in ast.walk(s) if is_call(n, "Parameter")]
    if len(made) != 1 or not made[0].args or not is_call(made[0].args[0], "Tensor"):
        return False
    sizes = made[0].args[0].args
    return len(sizes) > 1 or any(type(value_of(frame, size)) is int for size in sizes)


@from_loop
def unfilled(seen: _Allocations, model: Model) -> Unfilled:
    if not source.script_file and seen.built.isdisjoint(model.tree.names):
        raise NotAsked("the model was not built while it was watched")
    named = model.parameters().items()
    return Unfilled(tuple(n for n, t in named if id(t) in seen.unfilled))
