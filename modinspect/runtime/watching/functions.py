"""The torch functions that a script calls, seen through a function mode."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modinspect.runtime.private import watching as private

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_PROPERTIES = ("data", "is_leaf", "T", "mT")
# In eval mode these have a fused path, whose rounding differs, and which any mode turns off.
_FUSING = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Listener(Protocol):
    def backward(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def ran(
        self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None: ...


class Functions(TorchFunctionMode):
    """Runs each function as it is. Setting `x.grad` is told as `set grad`."""

    def __init__(self, listener: Listener, on_fault: Callable[[Exception], None]) -> None:
        super().__init__()
        self._listener: Listener | None = listener
        self._on_fault: Callable[[Exception], None] | None = on_fault
        self._paused_for: object | None = None
        self._later: Any = None

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, listener = kwargs or {}, self._listener
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
            if name not in _PROPERTIES:
                return function(*args, **kwargs)
        elif name == "__set__":
            name = f"set {getattr(function.__self__, '__name__', '')}"
        elif listener and name in ("backward", "grad") and function in _BACKWARD:
            return listener.backward(function, args, kwargs)
        result = function(*args, **kwargs)
        try:
            if listener:
                listener.ran(function, name, args, kwargs, result)
        except Exception as error:
            if self._on_fault:
                self._on_fault(error)
        return result

    def start(self) -> None:
        private.add_mode(self)

    def entering(self, module: nn.Module, call: object) -> None:
        fuses = isinstance(module, _FUSING) and not module.training
        if fuses and self._paused_for is None and private.remove_mode(self):
            self._paused_for = call

    def leaving(self, call: object) -> None:
        if self._paused_for is call:
            self._paused_for = None
            private.add_mode(self)

    def end(self) -> None:
        """From inside its own handler a mode cannot leave, so it does at the next module call."""
        first, paused = self._listener is not None, self._paused_for is not None
        self._listener = self._on_fault = self._paused_for = None
        if self._later is not None:
            self._later.remove()
        if not private.remove_mode(self) and first and not paused:
            self._later = nn.modules.module.register_module_forward_pre_hook(lambda *_: self.end())


def tensors_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            found += [inner for inner in value if isinstance(inner, Tensor)]
    return found
