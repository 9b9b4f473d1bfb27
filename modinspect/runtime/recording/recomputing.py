"""Whose work it is when a checkpointed function runs again."""

from typing import Any

import torch
from msgspec import Struct

from modinspect.report.cost import Phase
from modinspect.runtime import private
from modinspect.runtime.recording.recorder import Frame, Listener


class Attribution(Struct, gc=False):
    """The call that some work belongs to. Read `frame` once the step is over."""

    frame: Frame


class Recomputing(Listener):
    """A recorder's listener, which corrects the owner of operators between recomputed calls.

    Autograd recomputes in the first node that needs it, which may be a layer's inside the function.
    The function's own operators belong to the call that checkpointed it, and that is only known
    once a layer is entered again: it is that layer's parent.
    """

    def __init__(self) -> None:
        self._claims: dict[Any, Attribution] = {}
        self._settled: set[Any] = set()

    def attribute(self, frame: Frame, phase: Phase) -> Attribution:
        if phase == "forward" or frame.recompute or not torch.is_grad_enabled():
            return Attribution(frame)
        return self._claims.setdefault(private.running_node(), Attribution(frame))

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (
            frame.recompute
            and frame.parent
            and (node := private.running_node()) not in self._settled
        ):
            self._settled.add(node)
            self._claims.setdefault(node, Attribution(frame)).frame = frame.parent
