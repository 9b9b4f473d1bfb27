"""The private torch names that watching operators needs."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor

from modinspect.runtime.private import need

_COMPOSITE: Any = need("torch._C:DispatchKey.CompositeImplicitAutograd")
_is_dispatched: Callable[[str], bool] = need("torch._C:_dispatch_has_kernel")
_has_kernel: Callable[[str, Any], bool] = need("torch._C:_dispatch_has_kernel_for_dispatch_key")


def schema(operator: Any) -> Any:
    """The operator's schema. A higher-order operator has none."""
    return getattr(operator, "_schema", None)


def kernel(operator: Any) -> Callable[..., Any]:
    """Runs the operator, with one Python frame less."""
    return getattr(operator, "_op", operator)  # type: ignore[no-any-return]


def is_composite(operator: Any) -> bool:
    """Whether autograd, had it been on, would have replaced this operator by others."""
    if schema(operator) is None:
        return False
    name = operator.name()
    return _is_dispatched(name) and _has_kernel(name, _COMPOSITE) and not _has_kernel(name, "CPU")


def decompose(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the C++ kernel, as eager does. torch's `decompose` prefers the compiler's own."""
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def registered_formula(operator: Any) -> Callable[..., int] | None:
    """What torch, or a library through `register_flop_formula`, counts for an operator."""
    registry = need("torch.utils.flop_counter:flop_registry")
    return registry.get(getattr(operator, "overloadpacket", operator))  # type: ignore[no-any-return]


def convolution_backend(*arguments: Any) -> str:
    """The kernel that `aten.convolution` picks for these arguments, such as `Slow2d`."""
    return need("torch._C:_select_conv_backend")(*arguments).name  # type: ignore[no-any-return]


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def planning_shards() -> bool:
    """Whether DTensor is trying an operator on fake tensors, only to learn the result's shape."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_name.startswith("_propagate_tensor_meta"):
        frame = frame.f_back
    return frame is not None
