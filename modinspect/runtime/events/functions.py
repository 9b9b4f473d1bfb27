"""The one watch on the torch functions that a model or a script calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modinspect.runtime.events import FunctionRan
from modinspect.runtime.events.bus import Bus
from modinspect.runtime.model.capture import is_capturing
from modinspect.runtime.private import watching as private

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_PROPERTIES = ("data", "T", "mT", "real", "imag")  # the others are told only if asked for by name
_FUSING = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def fuses(module: object) -> bool:
    """In eval mode these have a fused path, which rounds otherwise and which any mode turns off."""
    return isinstance(module, _FUSING) and not module.training


class Functions(TorchFunctionMode):
    """Runs each function as it is, and sends `FunctionRan`. `backward` runs those passes."""

    def __init__(self, bus: Bus, backward: Callable[..., Any] | None = None) -> None:
        super().__init__()
        self._bus: Bus | None = bus
        self._backward = backward
        self.paused_for: object | None = None
        self._later: Any = None

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, bus, name = kwargs or {}, self._bus, getattr(function, "__name__", "")
        if bus is None:
            return function(*args, **kwargs)
        for_all = True
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
            if not (for_all := name in _PROPERTIES) and name not in bus.handlers:
                return function(*args, **kwargs)
        elif name == "__set__":
            name = f"set {getattr(function.__self__, '__name__', '')}"
        elif self._backward and name in ("backward", "grad") and function in _BACKWARD:
            result = self._backward(function, args, kwargs)
            if not is_capturing():
                bus.send(FunctionRan(name, args, kwargs, result), f"autograd {name}")
            return result
        result = function(*args, **kwargs)
        if is_capturing():
            return result
        event = FunctionRan(name.partition(".")[0], args, kwargs, result)  # without an overload
        bus.send(event, event.name or "?")
        if for_all:
            bus.send(event)
        return result

    def start(self) -> None:
        private.add_mode(self)

    def pause(self, reason: object) -> None:
        if self.paused_for is None and private.remove_mode(self):
            self.paused_for = reason

    def resume(self, reason: object) -> None:
        if self.paused_for is reason:
            self.paused_for = None
            private.add_mode(self)

    def end(self) -> None:
        """From inside its own handler a mode cannot leave, so it does at the next module call."""
        first, paused = self._bus is not None, self.paused_for is not None
        self._bus = self._backward = self.paused_for = None
        if self._later is not None:
            self._later.remove()
        if not private.remove_mode(self) and first and not paused:
            self._later = nn.modules.module.register_module_forward_pre_hook(lambda *_: self.end())
