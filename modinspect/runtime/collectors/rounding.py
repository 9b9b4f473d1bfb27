"""Finds whole numbers, such as positions, in a float type too coarse to tell them apart."""

import torch
from torch import Tensor

from modinspect.facts.behaviour import Rounded
from modinspect.runtime import private
from modinspect.runtime.events import OperatorRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.nested import dtype_name
from modinspect.runtime.model.storages import is_dense
from modinspect.runtime.probes.first_step import StepCollector
from modinspect.runtime.probes.runs import Runs, from_steps
from modinspect.runtime.recording.operators import operator_name

_EXACT_UP_TO = {torch.bfloat16: 256, torch.float16: 2048}
# Arithmetic casts an integer operand to the other's float type, with no operator of its own.
_CASTING = {f"aten.{name}" for name in ("_to_copy", "copy_", "arange", "mul", "div", "add", "sub")}
_FEWEST = 4


class _Casts(StepCollector):
    def start(self) -> None:
        self.found: dict[str, Rounded] = {}
        with private.unwatched():
            for name, role, tensor in self.first.step.tree.tensors():
                if role == "buffer" and _is_rounded_range(tensor):
                    self.note(name, tensor.dtype, tensor.numel() - 1, in_buffer=True)

    @on(OperatorRan)
    def ran(self, ran: OperatorRan) -> None:
        frame, result, args = ran.frame, ran.result, ran.args
        if frame is None or type(result) is not Tensor or result.dtype not in _EXACT_UP_TO:
            return
        with private.unwatched():
            if (name := operator_name(ran.operator)) == "aten.arange":
                args = (torch.arange(*args, dtype=torch.float64),)
            for source in args if name in _CASTING else ():
                wider = type(source) is Tensor and source.dtype not in _EXACT_UP_TO
                if wider and (largest := _largest_merged(source, result.dtype)):
                    self.note(frame.fqn, result.dtype, largest, in_buffer=False)

    def note(self, name: str, dtype: torch.dtype, largest: int, *, in_buffer: bool) -> None:
        self.found[name] = Rounded(
            name=name,
            in_buffer=in_buffer,
            dtype=dtype_name(dtype),
            largest=largest,
            exact_up_to=_EXACT_UP_TO[dtype],
        )


@from_steps("eval", watching=_Casts)
def rounded(runs: Runs) -> tuple[Rounded, ...]:
    runs.experiment.require_values()
    runs.experiment.require_operators()
    return tuple(runs.ran("eval").bus.collected(_Casts).found.values())


def _largest_merged(source: Tensor, dtype: torch.dtype) -> int | None:
    """The largest value, if these are evenly spaced whole numbers of which the cast merges some.

    A count or a mask's constant may be rounded too, which does no harm.
    """
    if source.numel() < _FEWEST or not is_dense(source):
        return None
    if source.is_meta or source.is_complex() or source.itemsize == 1:
        return None
    last_row = source.detach()[(-1,) * (source.dim() - 1)]
    if source.is_floating_point() and (last_row.frac().any() or source.frac().any()):
        return None
    numbers = source.detach().cpu().double().unique()
    if len(numbers) < _FEWEST or len(numbers.diff().unique()) > 1:
        return None
    return int(numbers.abs().max()) if len(numbers.to(dtype).unique()) < len(numbers) else None


def _is_rounded_range(buffer: Tensor) -> bool:
    """Whether it was `arange(n)` before the model was cast."""
    if type(buffer) is not Tensor or buffer.dtype not in _EXACT_UP_TO or buffer.is_meta:
        return False
    count = buffer.numel()
    if buffer.layout != torch.strided or count not in buffer.shape:
        return False
    too_long = count > _EXACT_UP_TO[buffer.dtype] + 1
    return too_long and torch.equal(buffer.flatten().cpu(), torch.arange(count).to(buffer.dtype))
