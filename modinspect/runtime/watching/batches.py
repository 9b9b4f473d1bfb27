"""The real batch that is kept for each model, for the experiments to run on."""

import dis
import inspect
import re
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, jit, nn

from modinspect.runtime import private
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors, map_tensors
from modinspect.runtime.probes.behaviour.future import shifted
from modinspect.runtime.watching import stack


class Batch(NamedTuple):
    module: nn.Module  # that took it: the model, or a part of it
    inputs: Inputs
    autocast: torch.dtype | None


def batch_of(root: nn.Module, module: nn.Module, given: Inputs) -> Batch | None:
    """`module` is being called. If that is from a direct `root.forward(x)`, the batch is `x`."""
    if module is not root and (outer := _arguments_of_forward(root)) is not None:
        module, given = root, outer
    tensors = all_tensors((given.args, given.kwargs))
    if any(map(private.is_inside_transform, tensors)):
        return None
    args, kwargs = map_tensors(Tensor.detach, (given.args, given.kwargs))
    device = tensors[0].device.type if tensors else "cpu"
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    inputs = Inputs(args=args, kwargs=kwargs, movable=False)
    return Batch(module, inputs, torch.get_autocast_dtype(device) if is_on else None)


def best_of(root: nn.Module, batches: list[Batch]) -> Batch | None:
    """The model's own or, if only its parts were called, that of the largest."""

    def size(batch: Batch) -> int:
        return sum(tensor.numel() for tensor in batch.module.parameters())

    whole = [batch for batch in batches if batch.module is root]
    # A lone layer says little, and its first axis need not be the batch.
    networks = {id(b.module): b for b in reversed(batches) if not _is_layer(b.module)}
    return max(whole, key=_elements) if whole else max(networks.values(), key=size, default=None)


def are_next_tokens(batch: Batch | None, targets: Tensor | None) -> bool:
    """Whether the script's loss took the batch's own ids, shifted, which makes the model causal."""
    if batch is None or type(targets) is not Tensor or isinstance(batch.module, jit.ScriptModule):
        return False
    args, kwargs = batch.inputs.args, batch.inputs.kwargs
    named = dict(zip(inspect.signature(batch.module.forward).parameters, args, strict=False))
    tensors = [(name, t) for name, t in (named | kwargs).items() if type(t) is Tensor]
    decoders = (t for name, t in tensors if re.search("decoder_input|^(tgt|trg)", name))
    ids = next(decoders, tensors[0][1] if tensors else None)
    if ids is None or ids.dim() != 2 or ids.dtype not in (torch.int32, torch.int64):
        return False
    return shifted(ids.cpu(), targets.cpu()) is not None


def _elements(batch: Batch) -> int:
    return sum(tensor.numel() for tensor in all_tensors((batch.inputs.args, batch.inputs.kwargs)))


def _is_layer(module: nn.Module) -> bool:
    of_torch = type(module).__module__.startswith("torch.")
    if not isinstance(module, nn.Sequential) and (of_torch or not any(module.children())):
        return True
    return next(module.parameters(), None) is None


def _arguments_of_forward(root: nn.Module) -> Inputs | None:
    code = getattr(inspect.unwrap(inspect.getattr_static(type(root), "forward")), "__code__", None)
    for frame in stack.frames():
        if frame.f_code is code:
            variables = stack.local_variables(frame)
            own, *names = frame.f_code.co_varnames[: frame.f_code.co_argcount] or ("",)
            takes_more = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
            if variables.get(own) is root and not takes_more and not _assigned(frame, names):
                return Inputs(args=tuple(variables[name] for name in names))
    return None


def _assigned(frame: FrameType, names: Any) -> bool:
    """Whether the function may have given one of these arguments another value by now."""
    so_far = (each for each in dis.get_instructions(frame.f_code) if each.offset < frame.f_lasti)
    stored = (each.argval for each in so_far if each.opname.startswith(("STORE_", "DELETE_")))
    return any(set(names) & set(to if isinstance(to, tuple) else [to]) for to in stored)
