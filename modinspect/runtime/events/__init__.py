"""The events that every driver sends. `watching/events.py` has those that only a loop has."""

from typing import Any

from msgspec import Struct
from torch import Tensor, nn

from modinspect.runtime.recording.operators import OperatorRan as OperatorRan
from modinspect.runtime.recording.recorder import Frame


class Entered(Struct):
    """A module is being called. Inside TorchScript or a saved graph, `module` may be None."""

    frame: Frame
    module: nn.Module | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Exited(Struct):
    frame: Frame
    module: nn.Module | None
    output: Any


class FunctionRan(Struct):
    """A torch function or a tensor's method has returned. Setting `x.grad` is named `set grad`."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class BeforeBackward(Struct):
    roots: list[Tensor]


class Ended(Struct):
    """The step or the watch is over, and the model still has its gradients and its mode."""
