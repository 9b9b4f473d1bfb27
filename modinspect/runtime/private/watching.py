"""The private torch names that watching a training loop needs."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from modinspect.runtime.private import need

# Our own work on the script's tensors goes inside this, so that no function mode sees it.
unobserved: Callable[[], Any] = need("torch._C:DisableTorchFunction")

BatchNorm: Any = need("torch.nn.modules.batchnorm:_BatchNorm")
Dropout: Any = need("torch.nn.modules.dropout:_DropoutNd")
Loss: Any = need("torch.nn.modules.loss:_Loss")

# A GradScaler calls this on the gradients, and skips the step if the second argument is then set.
CHECK_FOR_OVERFLOW: Any = need("torch:_amp_foreach_non_finite_check_and_unscale_")
# `clip_grad_norm_` calls the function of this name in its module, however it was imported itself.
CLIP_BY_NORM: str = need("torch.nn.utils.clip_grad:_clip_grads_with_norm_").__name__

_push_mode: Any = need("torch.overrides:_push_mode")
_pop_mode: Any = need("torch.overrides:_pop_mode")
_mode_stack: Any = need("torch.overrides:_get_current_function_mode_stack")


def add_mode(mode: TorchFunctionMode) -> None:
    """Below the others, which each leave by taking the top of the stack."""
    modes = _mode_stack()
    # The mode of `torch.set_default_device` has to be the lowest.
    lowest = int(bool(modes) and type(modes[0]).__name__ == "DeviceContext")
    _set_modes([*modes[:lowest], mode, *modes[lowest:]])


def remove_mode(mode: TorchFunctionMode) -> bool:
    """From any depth. False if it is not on the stack, as during its own handler."""
    modes = _mode_stack()
    _set_modes([each for each in modes if each is not mode])
    return any(each is mode for each in modes)


def _set_modes(modes: list[Any]) -> None:
    for _ in _mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


def is_last_step_hook(key: int) -> bool:
    """While torch goes through these hooks, only the last can be removed."""
    hooks = need("torch.optim.optimizer:_global_optimizer_post_hooks")
    return next(reversed(hooks), None) == key


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)`, `module.compile()`, or a compiled forward."""
    forward = vars(module).get("forward") or getattr(type(module), "forward", None)
    wrapped = type(module).__name__ == "OptimizedModule"
    in_place = vars(module).get("_compiled_call_impl") is not None
    return wrapped or in_place or hasattr(forward, "get_compiler_config")


def slice_start(node: Any) -> int:
    """Of a SliceBackward. One that counts from the end is a huge number."""
    return int(node._saved_start or 0)
