"""The factor by which a GradScaler has multiplied a loss, and so its gradients."""

import torch
from torch import Tensor

from modinspect.runtime.events import BeforeBackward
from modinspect.runtime.events.bus import on
from modinspect.runtime.watching.loop import LoopCollector
from modinspect.runtime.watching.wrapped import SCALING, WrappedRan


class Scaling(LoopCollector):
    def start(self) -> None:
        self.factor: Tensor | None = None  # of the last backward pass
        self._next: Tensor | None = None

    @on(WrappedRan, SCALING)
    def scaled(self, ran: WrappedRan) -> None:
        """`get_scale()` would wait for the device."""
        if ran.args[0].is_enabled() and isinstance(ran.result, Tensor):
            self._next = ran.function(ran.args[0], torch.ones((), device=ran.result.device))

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        self.factor, self._next = self._next, None
