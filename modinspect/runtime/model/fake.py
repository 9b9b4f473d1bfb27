"""Running on shapes alone: tensors that have a size, a dtype and a device, and no data."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor, jit, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from modinspect.errors import InspectError, describe
from modinspect.patching import attribute_set
from modinspect.runtime import private
from modinspect.runtime.model.attributes import attributes_of, set_script_attributes
from modinspect.runtime.model.fake_distributed import build_fake_shards
from modinspect.runtime.model.nested import all_tensors, map_tensors, tensors_among
from modinspect.runtime.model.session import in_session
from modinspect.runtime.model.tree import is_cpp, own_tensors
from modinspect.runtime.private.distributed import local_part

Built = TypeVar("Built")


def build_without_weights(build: Callable[[], Built]) -> Built:
    if in_session():
        return build_fake_shards(build)
    try:
        with torch.device("meta"):
            return build()
    except (RuntimeError, TypeError) as error:
        if "meta" not in str(error).lower():
            raise
    # The constructor reads values, as in `linspace(...).tolist()`: let all but parameters be real.
    with register_module_parameter_registration_hook(_move_to_meta):
        return build()


def _move_to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    if parameter is not None and not parameter.is_meta and not is_lazy(parameter):
        # Swapped in place, so that a tie to this object holds.
        stand_in = nn.Parameter(parameter.to("meta").detach(), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, stand_in)


def swap_in_fakes(modules: list[Any], device: torch.device) -> Any:
    """Give the model fake tensors, ties kept, and return their mode. The state guard undoes it."""
    if any(map(is_cpp, modules)):
        raise InspectError("--fake cannot replace the tensors of a C++ module. Run without it.")
    held = (local_part(tensor) for module in modules for tensor in own_tensors(module))
    existing = (tensor.fake_mode for tensor in held if isinstance(tensor, private.FakeTensor))
    mode = next(existing, None) or private.FakeTensorMode(allow_non_fake_inputs=True)
    fakes: dict[int, tuple[Tensor, Tensor]] = {}

    def swap(tensor: Tensor) -> Tensor:
        if id(tensor) not in fakes:
            fakes[id(tensor)] = tensor, as_fake(mode, tensor, device)
        return fakes[id(tensor)][1]

    for module in modules:
        if isinstance(module, jit.ScriptModule):
            attributes = {k: v for k, v in attributes_of(module).items() if all_tensors(v)}
            set_script_attributes(module, map_tensors(swap, attributes))
            continue
        # The tables of parameters and buffers are dicts among the attributes.
        for name, value in list(vars(module).items()):
            if type(value) in (dict, OrderedDict):
                value.update({k: map_tensors(swap, v) for k, v in value.items() if all_tensors(v)})
            elif isinstance(value, Tensor | list | tuple) and all_tensors(value):
                vars(module)[name] = map_tensors(swap, value)
    return mode


def as_fake(mode: Any, tensor: Tensor, device: torch.device) -> Tensor:
    if is_lazy(tensor):
        raise InspectError("--fake cannot initialise a lazy module. Run without it.")
    if type(tensor) not in (Tensor, nn.Parameter):
        return tensor
    with private.outside_dispatch_modes():
        if tensor.is_meta:
            stand_in: Tensor = private.FakeTensor(mode, tensor.detach(), device)
        else:
            stand_in = mode.from_tensor(tensor.detach())
    if isinstance(tensor, nn.Parameter):
        stand_in = nn.Parameter(stand_in, tensor.requires_grad)
    return stand_in.requires_grad_(tensor.requires_grad)


@contextmanager
def running(mode: Any) -> Iterator[None]:
    # torch logs a traceback for each operator that fails on fake tensors, and then raises it too.
    log = logging.getLogger(private.FakeTensor.__module__)
    with attribute_set(log, "disabled", True), private.unchecked_distributions(), mode, _Stopgaps():
        yield


class _Stopgaps(private.DispatchMode):
    """What runs on real tensors, and would not on torch's fake ones."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(kind is not private.FakeTensor and kind is not Tensor for kind in types):
            return NotImplemented  # a subclass, such as DTensor, goes first
        kwargs = kwargs or {}
        tensors = tensors_among(*args, *kwargs.values())
        # Layer drop tosses a coin with a tensor.
        is_coin = operator is torch.ops.aten.rand.default and prod(args[0]) == 1
        if is_coin or (tensors and all(map(_is_bookkeeping, tensors))):
            with private.outside_dispatch_modes():
                return operator(*args, **kwargs)
        if operator is private.GROUPED_MATMUL and args[0].dtype != torch.bfloat16:
            # Its shape function accepts only what the GPU kernel does.
            first, second, *rest = args
            return operator(first.bfloat16(), second.bfloat16(), *rest, **kwargs).to(first.dtype)
        result = operator(*args, **kwargs)
        if operator is torch.ops.aten.mkldnn_rnn_layer.default and args[-1]:
            return *result[:3], result[3].new_empty(_kept_by_lstm(args[0], result[0]))
        return result


def _is_bookkeeping(tensor: Tensor) -> bool:
    """A traced graph computes its sizes as real tensors, and DDP notes its used weights in one."""
    is_real = type(tensor) is Tensor
    return is_real and (tensor.numel() == 1 or (tensor.dtype == torch.int32 and in_session()))


def _kept_by_lstm(input: Tensor, output: Tensor) -> int:
    """The bytes that oneDNN's LSTM keeps for backward. Its shape function says none."""

    def row(width: int) -> int:
        lines = -(-width // 16)
        return 16 * (lines + (lines % 16 == 0))

    (steps, batch, hidden), width = output.shape, input.shape[-1]
    states = 2 * (steps + 1) * (3 * row(max(width, hidden)) + 2 * hidden)
    floats = batch * (steps * (row(4 * hidden) + row(hidden)) + states)
    return 4 * floats + 7 * 4096  # each of its seven parts starts on a page


def needs_values(error: BaseException | None) -> bool:
    return type(error).__name__ in private.DATA_DEPENDENT_ERRORS


def explain(error: BaseException) -> str:
    cause = describe(error)
    if needs_values(error):
        operator = cause.rpartition(" ")[2]
        return f"it depends on a tensor's values ({operator}), which --fake does not have."
    if cause == "RuntimeError:":  # TorchScript drops the message of an error raised in Python
        return "an operator cannot run on shapes alone. It probably depends on a tensor's values."
    return cause
