"""The private torch names that graphs need."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from modinspect.runtime.private import need

# Autograd turns it off inside the forward of a custom Function, and `no_grad` does not.
forward_ad_enabled: Callable[[], bool] = need("torch._C:_is_fwd_grad_enabled")


def load_compiler() -> None:
    """make_fx imports these on first use, which must not happen among fake tensors."""
    need("torch._dynamo:config")
    need("torch._inductor.fx_passes.dedupe_symint_uses:dedupe_symints")


def make_fx(function: Callable[..., Any], tensors: list[Tensor]) -> fx.GraphModule:
    """A value that the model reads from a tensor, as in `.item()`, is fixed in the graph."""
    make = need("torch.fx.experimental.proxy_tensor:make_fx")
    # With no table at all, torch 2.14 turns `detach` into `alias`, which lets gradients through.
    trace = make(function, decomposition_table={}, _error_on_data_dependent_ops=False)
    return trace(*tensors)  # type: ignore[no-any-return]


def running_tracer() -> Any:
    return need("torch.fx.experimental.proxy_tensor:get_proxy_mode")().tracer


def hooks(module: fx.GraphModule, event: str) -> list[Callable[..., object]]:
    """The live list for `create_node`, `erase_node`, `replace` or `deepcopy`."""
    return getattr(module, f"_{event}_hooks")  # type: ignore[no-any-return]
