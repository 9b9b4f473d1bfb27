"""The real batch that is kept for each model, for the experiments to run on."""

import dis
import inspect
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple, cast

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from modinspect.runtime import private
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.watching import stack

_NEAREST_FRAMES = 12  # ours, and those of a function or two


class Batch(NamedTuple):
    module: nn.Module  # that took it: the model, or a part of it
    inputs: Inputs
    autocast: torch.dtype | None


class DirectCalls:
    """What each `module.forward(x)` was first given, which no hook of torch's sees.

    It is read from the frame as early as can be, since forward may assign to its argument.
    """

    def __init__(self) -> None:
        self._given = {True: WeakIdKeyDictionary(), False: WeakIdKeyDictionary()}  # by grad mode

    def note_caller(self) -> None:
        """For a torch function that runs outside every call, as in `x = x.view(-1, 8)`."""
        for frame in islice(stack.frames(), _NEAREST_FRAMES):
            if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
                owner = stack.local_variables(frame).get(frame.f_code.co_varnames[0])
                if issubclass(type(owner), nn.Module):
                    self.given_to(owner, frame)

    def given_to(self, root: Any, frame: FrameType) -> Inputs | None:
        known = self._given[torch.is_grad_enabled()]
        if root not in known:
            given = _arguments_of(frame)
            known[root] = given and _detached(given)
        return cast(Inputs | None, known[root])


def batch_of(
    root: nn.Module, module: nn.Module, given: Inputs, direct: DirectCalls
) -> Batch | None:
    """`module` is being called. If that is from a direct `root.forward(x)`, the batch is `x`."""
    frame = None if module is root else _running_forward(root)
    if frame and (outer := direct.given_to(root, frame)):
        module, given = root, outer
    tensors = given.tensors()
    if any(map(private.is_inside_transform, tensors)):
        return None
    device = tensors[0].device.type if tensors else "cpu"
    return Batch(module, _detached(given), autocast_dtype(device))


def autocast_dtype(device: str) -> torch.dtype | None:
    """None unless autocast is on for this kind of device."""
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def best_of(root: nn.Module, batches: list[Batch]) -> Batch | None:
    """The model's own or, if only its parts were called, that of the largest."""

    def size(batch: Batch) -> int:
        return sum(tensor.numel() for tensor in batch.module.parameters())

    whole = [batch for batch in batches if batch.module is root]
    # A lone layer says little, and its first axis need not be the batch.
    networks = {id(b.module): b for b in reversed(batches) if not _is_layer(b.module)}
    return max(whole, key=_elements) if whole else max(networks.values(), key=size, default=None)


def _detached(given: Inputs) -> Inputs:
    return replace(given.mapped(Tensor.detach), movable=False)


def _elements(batch: Batch) -> int:
    return sum(tensor.numel() for tensor in batch.inputs.tensors())


def _is_layer(module: nn.Module) -> bool:
    of_torch = type(module).__module__.startswith("torch.")
    if not isinstance(module, nn.Sequential) and (of_torch or not any(module.children())):
        return True
    return next(module.parameters(), None) is None


def _running_forward(root: nn.Module) -> FrameType | None:
    code = getattr(inspect.unwrap(inspect.getattr_static(type(root), "forward")), "__code__", None)
    running = (frame for frame in stack.frames() if frame.f_code is code)
    return next(
        (f for f in running if any(v is root for v in stack.local_variables(f).values())), None
    )


def _arguments_of(frame: FrameType) -> Inputs | None:
    code, variables = frame.f_code, stack.local_variables(frame)
    names, more, keywords = inspect.getargs(code)
    if _assigned(frame, [*names[1:], more, keywords]):
        return None
    args = [*map(variables.get, names[1 : code.co_argcount]), *variables.get(more or "", ())]
    kwargs = {name: variables[name] for name in names[code.co_argcount :]}
    return Inputs(args=tuple(args), kwargs=kwargs | variables.get(keywords or "", {}))


def _assigned(frame: FrameType, names: Any) -> bool:
    """Whether the function may have given one of these arguments another value by now."""
    so_far = (each for each in dis.get_instructions(frame.f_code) if each.offset < frame.f_lasti)
    stored = (each.argval for each in so_far if each.opname.startswith(("STORE_", "DELETE_")))
    return any(set(names) & set(to if isinstance(to, tuple) else [to]) for to in stored)
