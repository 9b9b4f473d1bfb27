"""The private names of torch.distributed. None is imported before a model has used it."""

import sys
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from modinspect.runtime.private import need

# Tensors


def is_dtensor(tensor: Tensor) -> bool:
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of a DTensor. Any other tensor is its own."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def is_strided_shard(placement: Any) -> bool:
    """FSDP's, on an axis that tensor parallelism has split before it."""
    return type(placement).__name__ == "_StridedShard"


def forget_sharding_plans() -> None:
    """DTensor's caches hold meshes, and through them the names of process groups."""
    if "torch.distributed.tensor" not in sys.modules:
        return
    if hasattr(torch._C, "_clear_DTensor_sharding_propagator_cache"):
        torch._C._clear_DTensor_sharding_propagator_cache()
    planner = need("torch.distributed.tensor:DTensor._op_dispatcher.sharding_propagator")
    planner.propagate_op_sharding.cache.cache_clear()


def forget_fakes(mode: Any) -> None:
    """`Module.to` swaps fake parameters, which the mode's weak references to them would forbid."""
    mode.fake_tensor_converter.tensor_memo.clear()


# Collectives

# Every operator passes this key on the way to its backend, on any thread and below every mode.
KEY_ABOVE_BACKENDS = "BackendSelect"


def keys_of_backends() -> Any:
    key = getattr(torch.DispatchKey, KEY_ABOVE_BACKENDS)
    return need("torch._C:_dispatch_keyset_full_after")(key)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def group_named(name: str) -> Any:
    return need("torch._C._distributed_c10d:_resolve_process_group")(name)


def finished_work(result: list[Tensor]) -> Any:
    """What an operator returns for a collective that is over."""
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(result)
    return need("torch._C._distributed_c10d:_create_work_from_future")(future).boxed()


def allow_collectives_on_fakes() -> None:
    """torch 2.9 has their kernels in a module that it does not import."""
    if not need("torch._C:_dispatch_has_kernel_for_dispatch_key")("c10d::broadcast_", "Meta"):
        need("torch.distributed._tools.fake_collectives:collective_ops")


def default_store() -> Any:
    return need("torch.distributed.distributed_c10d:_get_default_store")()


def fake_store() -> Any:
    """Importing it also registers the backend called `fake`."""
    return need("torch.testing._internal.distributed.fake_pg:FakeStore")()


# FSDP and DDP


def _is_fsdp_class(cls: type, name: str) -> bool:
    package = sys.modules.get("torch.distributed.fsdp")
    return package is not None and issubclass(cls, getattr(package, name))


def is_fsdp(module: Any) -> bool:
    return _is_fsdp_class(type(module), "FSDPModule")


def is_first_fsdp(module: Any) -> bool:
    return _is_fsdp_class(type(module), "FullyShardedDataParallel")


def is_ddp(module: Any) -> TypeGuard[nn.parallel.DistributedDataParallel]:
    return isinstance(module, nn.parallel.DistributedDataParallel)


def class_before_fsdp(cls: type) -> type:
    """`fully_shard` gives a module a new class, such as FSDPLinear(FSDPModule, Linear)."""
    if len(cls.__bases__) != 2:
        return cls
    mixin, own = cls.__bases__
    made = mixin.__module__.startswith("torch.distributed.")
    return own if made and cls.__name__ in (f"FSDP{own.__name__}", f"DDP{own.__name__}") else cls


def _groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups  # type: ignore[no-any-return]
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def fsdp_stand_ins(module: Any) -> dict[int, Tensor]:
    held = (each for group in _groups(module) for each in group.fsdp_params)
    return {
        id(stand_in): each.sharded_param
        for each in held
        for name in ("_unsharded_param", "_sharded_post_forward_param")
        if (stand_in := getattr(each, name, None)) is not None
    }


def fsdp_mesh(module: Any) -> Any:
    """The data-parallel mesh that `fully_shard` was given, if this module has parameters on it."""
    return next((group.mesh_info.mesh for group in _groups(module)), None)


def start_fsdp(module: Any) -> None:
    """What the first forward would do. It adds hooks to the modules, which have to stay."""
    module._get_fsdp_state()._lazy_init()


def rest_fsdp(module: Any) -> None:
    """Back to between two steps, even from the middle of one."""
    state = module._get_fsdp_state()
    idle = type(state._training_state).IDLE
    state._training_state = idle
    state._modules_to_run_forward.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    state._comm_ctx.all_gather_state = None
    state._comm_ctx.post_forward_order.clear()
    for group in _groups(module):
        group._training_state = idle
        group._all_gather_result = None
        group._post_forward_indices.clear()
        group._to_sharded()
        for each in group.fsdp_params:
            if hasattr(each, "_unsharded_param"):
                each._unsharded_param.grad = None


def rest_ddp(ddp: Any) -> None:
    """Expect no gradients until its next forward."""
    ddp.reducer._reset_state()


def issuer(wanted: Callable[[Any], bool]) -> Any:
    """The nearest `self` on the Python stack that is wanted."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and wanted(found := frame.f_locals["self"]):
            return found
        frame = frame.f_back
    return None


def is_fsdp_group(value: Any) -> bool:
    """It gathers and reduces the parameters of its `modules`."""
    return type(value).__name__ == "FSDPParamGroup"
