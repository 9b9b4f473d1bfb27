"""Every private torch name that modinspect uses, so that a new release breaks one place.

Those that only one feature needs are in the files beside this one, imported with that feature.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from modinspect.errors import InspectError
from modinspect.patching import attribute_set


def need(path: str) -> Any:
    """The object at `module:attribute`, or a plain message if this torch lacks it."""
    module, _, attributes = path.partition(":")
    try:
        found = import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError) as error:
        raise InspectError(
            f"torch {torch.__version__} has no {path.replace(':', '.')}, which modinspect needs. "
            "Use torch 2.9 to 2.16, or a newer modinspect."
        ) from error
    return found


# Autograd

next_sequence_number: Callable[[], int] = need("torch.autograd:_get_sequence_nr")
running_node: Callable[[], Any] = need("torch._C:_current_autograd_node")
graph_task_id: Callable[[], int] = need("torch._C:_current_graph_task_id")
# Only from inside a backward pass that runs with multithreading off.
planned_nodes: Callable[[], list[Any]] = need("torch._C:_current_graph_task_execution_order")
AccumulateGrad: Any = need("torch._C:_functions.AccumulateGrad")
# How DataParallel spreads a batch, and joins the results.
Scatter: Any = need("torch.nn.parallel._functions:Scatter")
Gather: Any = need("torch.nn.parallel._functions:Gather")
# What a checkpoint raises, and catches, once it has recomputed enough.
RECOMPUTATION_DONE = "_StopRecomputationError"


def in_backward() -> bool:
    return graph_task_id() != -1


sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")


# A trace asks these of every tensor, and a getter costs less than a function.
_Hooks = dict[Any, Any] | None
gradient_hooks: Callable[[Tensor], _Hooks] = attrgetter("_backward_hooks")
after_accumulate_hooks: Callable[[Tensor], _Hooks] = attrgetter("_post_accumulate_grad_hooks")


# Tensors


version: Callable[[Tensor], int] = attrgetter("_version")  # grows with each in-place change
PLAIN_DISPATCH: Any = need("torch._C:_disabled_torch_dispatch_impl")


def set_version(tensor: Tensor, number: int) -> None:
    need("torch._C:_autograd._unsafe_set_version_counter")((tensor,), (number,))


def detach_view(view: Tensor) -> None:
    """`detach_` refuses a view. The Python object and its memory stay the same."""
    need("torch._C:_swap_tensor_impl")(view, view.detach())


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors on one storage, also where there is no data and so no address."""
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def sparse_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.layout == torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def weights_only_globals() -> dict[str, Any]:
    """What `torch.load(weights_only=True)` accepts, by `module.name`."""
    return need("torch._weights_only_unpickler:_get_allowed_globals")()  # type: ignore[no-any-return]


# Modules. The C++ frontend's and TorchScript's have the same three tables, as live views.


def is_initialised(module: nn.Module) -> bool:
    return hasattr(module, "_modules")


children: Callable[[Any], Any] = attrgetter("_modules")
own_parameters: Callable[[Any], Any] = attrgetter("_parameters")
own_buffers: Callable[[Any], Any] = attrgetter("_buffers")


def unsaved_buffers(module: Any) -> set[str]:
    return getattr(module, "_non_persistent_buffers_set", set())


def copy_state_versions(model: nn.Module, state: Any) -> None:
    """Without versions, layers would read a state dict as if torch 0.4 had written it."""
    state._metadata = {name: {"version": m._version} for name, m in model.named_modules()}


forward_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_hooks")


def keywords_of_hooked_call() -> dict[str, Any]:
    """Call straight from a global pre-hook, to which torch passes no keyword arguments."""
    return sys._getframe(2).f_locals["kwargs"]  # type: ignore[no-any-return]


# Wrapper class -> the child that is the user's model. By name, as importing these is slow.
WRAPPERS = {
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": (
        "_fsdp_wrapped_module"
    ),
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": (
        "_checkpoint_wrapped_module"
    ),
    "deepspeed.runtime.engine.DeepSpeedEngine": "module",
    "opacus.grad_sample.gsm_base.AbstractGradSampleModule": "_module",
    "opacus.distributed.DifferentiallyPrivateDistributedDataParallel": "module",
    "lightning.fabric.wrappers._FabricModule": "_forward_module",
    "lightning_fabric.wrappers._FabricModule": "_forward_module",
}


# What `ExportedProgram.module()` adds to check its inputs.
EXPORT_GUARDS = "GuardsFn"


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_compiled_backward(module: nn.Module) -> bool:
    """Compiled autograd runs a whole backward pass as one graph module."""
    return isinstance(module, torch.fx.GraphModule) and type(module).__name__.startswith(
        "CompiledAutograd"
    )


def never_compile(function: Callable[..., Any]) -> None:
    """Neither it nor what it calls. Unlike `torch.compiler.disable`, this imports no compiler."""
    frames = need("torch._C:_dynamo.eval_frame")
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


# TorchScript

is_tracing: Callable[[], bool] = need("torch._C:_is_tracing")
TracedModule: Any = need("torch.jit._trace:TopLevelTracedModule")
optimized_execution: Any = need("torch.jit._fuser:optimized_execution")
# torch 2.16 no longer exports these two from torch.jit.
load_script: Any = need("torch.jit._serialization:load")
save_script: Any = need("torch.jit._serialization:save")


def script_core(module: Any) -> Any:
    """The C++ object behind a scripted module. It hashes as the operators' argument does."""
    return module._c


def script_methods(module: Any) -> dict[str, Any]:
    return {name: module._c._get_method(name) for name in module._c._method_names()}


def script_method(module: Any, name: str) -> Any:
    """The method or, as in a recurrent layer, its first overload. None if there is neither."""
    methods = script_methods(module)
    return methods.get(name) or methods.get(f"{name}__0")


def script_class(module: Any) -> str:
    return module._c._type().qualified_name()  # type: ignore[no-any-return]


def script_attributes(module: Any) -> list[str]:
    """The names of parameters, buffers and plain attributes, without the children."""
    concrete = need("torch._C:ConcreteModuleType").from_jit_type(module._c._type())
    return list(concrete.get_attributes())


def script_tuple_type(types: list[Any]) -> Any:
    return need("torch._C:TupleType")(types)


def inline_forks(graph: Any) -> None:
    need("torch._C:_jit_pass_inline_fork_wait")(graph)


# Dispatch modes and fake tensors

# Above every dispatch mode: a kernel here runs without a mode seeing the operator.
KEY_ABOVE_MODES = "PythonTLSSnapshot"
FakeTensor: Any = need("torch._subclasses.fake_tensor:FakeTensor")
FakeTensorMode: Any = need("torch._subclasses.fake_tensor:FakeTensorMode")
_count_modes: Callable[[], int] = need("torch._C:_len_torch_dispatch_stack")
_pop_mode: Any = need("torch.utils._python_dispatch:_pop_mode")
_push_mode: Any = need("torch.utils._python_dispatch:_push_mode")
_without_function_modes: Any = need("torch._C:DisableTorchFunction")
_without_autocast: Any = need("torch._C:_DisableAutocast")
is_inside_transform: Any = need("torch._C:_functorch.is_functorch_wrapped_tensor")  # as in vmap
GROUPED_MATMUL: Any = need("torch:ops.aten._grouped_mm.default")
DATA_DEPENDENT_ERRORS = ("DataDependentOutputException", "DynamicOutputShapeException")


@contextmanager
def outside_dispatch_modes() -> Iterator[None]:
    """torch's `_disable_current_modes` takes longer than the arithmetic on most tensors."""
    modes = [_pop_mode() for _ in range(_count_modes())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


@contextmanager
def unwatched() -> Iterator[None]:
    """For our own arithmetic on a model's tensors: no mode, and no autocast, comes between."""
    with outside_dispatch_modes(), _without_function_modes(), _without_autocast():
        yield


def unchecked_distributions() -> AbstractContextManager[None]:
    """A distribution would check its arguments' values."""
    return attribute_set(torch.distributions.Distribution, "_validate_args", False)


class DispatchMode(need("torch.utils._python_dispatch:TorchDispatchMode")):  # type: ignore[misc]
    """A dispatch mode that does not import dynamo, which takes a second or more."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# Quantized layers


def packed_weights(module: Any) -> list[tuple[str, Tensor]]:
    """A quantized layer's own weights and biases, which are no parameters."""
    found = []
    for attribute in ("_packed_params", "_packed_weight", "param"):
        packed = getattr(module, attribute, None)
        if isinstance(packed, torch.ScriptObject):
            state = _unpacked(packed)
            found += [(f"{attribute}.{name}", t) for name, t in state if t is not None]
    return found


def _unpacked(packed: Any) -> list[tuple[str, Tensor | None]]:
    kind = packed._type().name()
    if kind == "EmbeddingPackedParamsBase":
        return [("weight", torch.ops.quantized.embedding_bag_unpack(packed))]
    if kind == "CellParamsBase":
        _, biases, _, _, layers = packed.__getstate__()[0]
        weights = [torch.ops.quantized.linear_unpack(layer)[0] for layer in layers]
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        return list(zip(names, [*weights, *biases], strict=False))
    if kind == "LinearPackedParamsBase":
        return list(zip(("weight", "bias"), packed.__getstate__()[0], strict=True))
    return list(zip(("weight", "bias"), packed.unpack(), strict=True)) if "Conv" in kind else []


# torch.export

tree_leaves: Callable[[Any], list[Any]] = need("torch.utils._pytree:tree_leaves")
