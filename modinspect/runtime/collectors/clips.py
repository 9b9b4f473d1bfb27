"""Where gradients are clipped, between the backward pass, the unscaling and the step."""

from collections.abc import Callable, Iterable
from math import inf
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from modinspect.facts import Place
from modinspect.facts.updates import Clip, Found
from modinspect.runtime import private
from modinspect.runtime.collectors.scaling import Scaling
from modinspect.runtime.events import FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.private.watching import CHECK_FOR_OVERFLOW, CLIP_BY_NORM
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import AfterBackward, BeforeUpdate
from modinspect.runtime.watching.loop import LoopCollector, from_loop


class BeforeClip(Struct):
    parameters: list[Tensor]
    scale: Tensor | None  # a GradScaler's factor, if their gradients still have it


class _Line:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.found: set[Found] = set()
        self.tensors: set[int] = set()
        self.applied = False
        self.scale: Tensor | None = None


class Clipping(LoopCollector):
    def start(self) -> None:
        self._scaling = self.using(Scaling)
        self.lines: dict[Place | None, _Line] = {}
        # Since the last backward pass: the ids of the gradients that were clipped, and unscaled.
        self._clipped: dict[_Line, set[int]] = {}
        self._unscaled: set[int] = set()
        patches, note = self.loop.patches, self.guarded(self._note)

        def clip(original: Callable[..., Any], parameters: Any, *args: Any, **named: Any) -> Any:
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            note(parameters, args[0] if args else named.get("clip_value"))
            return original(parameters, *args, **named)

        # With no gradients to clip, these call no function that a mode would see.
        patches.around(torch.nn.utils.clip_grad, CLIP_BY_NORM, clip)
        patches.around(torch.nn.utils.clip_grad, "clip_grad_value_", clip)
        patches.around(torch.nn.utils, "clip_grad_value_", clip)

    @on(FunctionRan, CHECK_FOR_OVERFLOW.__name__)
    def unscaled(self, ran: FunctionRan) -> None:
        fresh = set(map(id, ran.args[0])) - self._unscaled
        for line, gradients in self._clipped.items():
            if not fresh.isdisjoint(gradients) and line.scale is None:
                line.scale = self._scaling.factor
        self._unscaled |= fresh

    @on(AfterBackward)
    def passed(self, event: AfterBackward) -> None:
        """With two optimizers, the second's pass may come before the first's step."""
        tensors = (entry.tensor for entry in event.reached)
        again = _gradients_of(tensors) if self._clipped or self._unscaled else set()
        self._clipped = {line: ids - again for line, ids in self._clipped.items()}
        self._unscaled = self._unscaled - again

    @on(BeforeUpdate)
    def updating(self, event: BeforeUpdate) -> None:
        taken = _gradients_of(event.tracked.tensors()) if self._clipped else set()
        for line, gradients in self._clipped.items():
            line.applied |= not taken.isdisjoint(gradients)
            gradients -= taken

    def _note(self, parameters: list[Tensor], limit: Any) -> None:
        if private.in_backward() or self.loop.running_pass:
            return  # in a hook
        with private.unwatched():
            limit = float(limit) if isinstance(limit, int | float) else inf
            line = self.lines.setdefault(stack.user_place(), _Line(limit))
            gradients, entries = _gradients_of(parameters), self.loop.ledger.entries
            scale = self._scaling.factor if gradients.isdisjoint(self._unscaled) else None
            self.bus.send(BeforeClip(parameters, scale))
        line.tensors.update(map(id, parameters))
        known = [entries[id(tensor)] for tensor in parameters if id(tensor) in entries]
        if gradients and any(entry.waiting for entry in known):
            line.found.add("fresh")
        else:
            line.found.add("used" if gradients else "none" if parameters else "empty")
        self._clipped[line] = gradients


def _gradients_of(tensors: Iterable[Tensor]) -> set[int]:
    return {id(gradient) for tensor in tensors if (gradient := tensor.grad) is not None}


@from_loop
def clips(seen: Clipping) -> tuple[Clip, ...]:
    seen.loop.require_backward()
    stepping = seen.loop.optimizers.stepping()

    def steps_of(line: _Line) -> int:
        own = (t for t in stepping if not line.tensors or line.tensors & t.ids)
        return max((tracked.steps for tracked in own), default=0)

    applied = [line for line in seen.lines.values() if line.applied]
    return tuple(
        Clip(
            place=place,
            limit=line.limit,
            found=frozenset(line.found),
            applied=line.applied,
            others_applied=any(o is not line and o.tensors & line.tensors for o in applied),
            steps=steps_of(line),
            scale=None if line.scale is None else float(line.scale),
        )
        for place, line in seen.lines.items()
    )
