"""The operations that a forward pass runs, as its source spells them.

The kernels below them vary with the batch size, the device and the release of torch: one `linear`
may be an `addmm`, or an `mm` and an `add`. These names do not.
"""

import inspect
import re
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, jit
from torch.overrides import TorchFunctionMode

from modinspect.patching import attribute_set
from modinspect.runtime import private
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import tensors_among
from modinspect.runtime.recording.recorder import Frame, Listener, Recorder
from modinspect.runtime.step import Step

# These change how values are laid out or stored, and nothing that is computed from them.
LAYOUT = {
    "view", "view_as", "unsafe_view", "reshape", "reshape_as", "flatten", "unflatten", "squeeze",
    "unsqueeze", "expand", "expand_as", "contiguous", "clone", "alias", "to", "to_copy", "type",
    "type_as", "float", "half", "bfloat16", "double", "long", "int", "bool", "cpu", "cuda",
    "requires_grad", "lift_fresh", "lift_fresh_copy",
}  # fmt: skip
_SPELLINGS = {
    "truediv": "div",
    "true_divide": "div",
    "multiply": "mul",
    "mm": "matmul",
    "bmm": "matmul",
    "concat": "cat",
    "concatenate": "cat",
    "chunk": "split",
    "split_with_sizes": "split",
    "clip": "clamp",
    "t": "transpose",
    "T": "transpose",
    "mT": "transpose",
    "special_expit": "sigmoid",
}
_VARIANT = re.compile(r"^__[ri](?=(add|sub|mul|div|truediv|floordiv|matmul|pow|mod|and|or|xor)__)")
_NO_SETTINGS = ("inplace", "training", "train", "device", "dtype", "out")
_INDEXING = ("getitem", "setitem", "slice", "select")


class Operation(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    function: Any

    def operands(self) -> list[Tensor]:
        return tensors_among(*self.args, *self.kwargs.values())

    def settings(self) -> str:
        """The plain arguments, such as `0.1, dim=-1`, without those left at their defaults."""
        if self.name in _INDEXING:
            return ""
        defaults = _defaults(self.function) if inspect.isfunction(self.function) else {}
        words = [str(plain) for value in self.args if (plain := as_setting(value)) is not None]
        words += [
            f"{name}={plain}"
            for name, value in self.kwargs.items()
            if name not in _NO_SETTINGS and not name.startswith("_")
            if (plain := as_setting(value)) not in (None, defaults.get(name))
        ]
        return ", ".join(words)


def as_setting(value: Any) -> Any:
    """A number, a short text or a short list of them, as JSON holds it. None for anything else."""
    if isinstance(value, float):
        # The last digits of a computed number may depend on the machine.
        return float(f"{value:.6g}") if abs(value) < float("inf") else str(float(value))
    if type(value) in (bool, int) or (type(value) is str and len(value) <= 40):
        return value
    if isinstance(value, tuple | list) and 0 < len(value) <= 8:
        items = [as_setting(item) for item in value]
        return None if None in items else items
    return None


@cache
def _defaults(function: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: as_setting(parameter.default) for name, parameter in parameters.items()}


def _name(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    if name == "__get__":  # a property, such as `x.T`
        name = getattr(function.__self__, "__name__", "")
    if name in ("__bool__", "__int__", "__float__", "__index__"):
        return name
    name = _VARIANT.sub("", name.partition(".")[0]).strip("_")
    return _SPELLINGS.get(name, name)


class Observer(Listener, Protocol):
    def ran(self, operation: Operation) -> None: ...


def observed_call(step: Step, prepared: Inputs, observer: Observer) -> Any:
    """Run the model, and tell the observer of each call and of each outermost operation."""
    modules, watch = step.tree.modules, _InPython(step.recorder, observer)
    with ExitStack() as stack:
        stack.enter_context(step.recorder.listening(watch))
        if isinstance(modules[0], jit.ScriptModule):
            # Without autograd, an operator reaches the dispatcher whole.
            stack.enter_context(torch.inference_mode(not step.options.backward))
        if any(isinstance(module, jit.ScriptModule) for module in modules):
            stack.enter_context(_InScripts(watch))
        stack.enter_context(watch)
        return step.call(prepared)


class _InPython(TorchFunctionMode):
    """Paused inside an operation, and while the observer does its own work on tensors."""

    def __init__(self, recorder: Recorder, observer: Observer) -> None:
        super().__init__()
        self._recorder, self._observer, self.paused = recorder, observer, False

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with attribute_set(self, "paused", True):
            self._observer.entered(frame, args, kwargs)

    def exited(self, frame: Frame, output: Any) -> None:
        with attribute_set(self, "paused", True):
            self._observer.exited(frame, output)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or getattr(func, "namespace", "") == "modinspect":
            return func(*args, **kwargs)
        with attribute_set(self, "paused", True):
            result = func(*args, **kwargs)
            try:
                self._observer.ran(Operation(_name(func), args, kwargs, result, func))
            except Exception as error:
                self._recorder.blame_observer(error)
        return result


class _InScripts(private.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, watch: _InPython) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._watch.__torch_function__(func, types, args, kwargs)
