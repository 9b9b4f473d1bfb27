"""The largest batch whose peak stays within a size, for `--fit`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import torch
from msgspec.structs import replace
from torch import Tensor

from modinspect.errors import InspectError
from modinspect.report.calls import Call
from modinspect.runtime.cost.peak import Peak, StepFailed, measure_peak
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model import session
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors, map_tensors
from modinspect.runtime.model.tree import Tree
from modinspect.settings.options import Options
from modinspect.text import size_text

_LARGEST = 1 << 40


def largest_batch(
    loaded: Loaded, inputs: Inputs, options: Options, limit: int, calls: Sequence[Call]
) -> tuple[int, tuple[str, ...]]:
    """The batch, which is 0 if none fits, and remarks on it.

    Batches are tried on fake tensors, so that none takes its memory.
    """
    axis, given = _batch_axis(loaded, inputs, calls)
    remarks = ("The batch is the second axis, as batch_first is False.",) * axis

    @cache
    def peak_of(batch: int, *, fake: bool = True) -> Peak:
        resized = _with_batch(inputs, axis, given, batch, values=not fake)
        try:
            return measure_peak(loaded, resized, replace(options, fake=fake))
        except StepFailed as failure:
            raise StepFailed(f"with a batch of {batch:,}, {failure}") from failure

    # Real ranks must all take the same steps, which a search does not promise.
    if session.current is None or session.current.lockstep is None:
        with suppress(StepFailed, InspectError):
            found, remark = _search(peak_of, limit)
            return found, (remark, *remarks)
    batch = max(given, 2)
    small, large = (peak_of(size, fake=options.fake) for size in (batch, 2 * batch))
    found = batch + (limit - small.in_passes) * batch // _growth(small, large)
    if small.at.phase == "update" and small.bytes > limit:
        found = 0
    remark = f"The largest batch is extrapolated from batches of {batch:,} and {2 * batch:,}."
    return max(found, 0), (remark, *remarks)


def _search(peak_of: Callable[[int], Peak], limit: int) -> tuple[int, str]:
    """Memory is nearly linear in the batch, so a line through two tries is a good next guess."""
    fits, too_large = 0, _LARGEST
    last, batch = None, 2  # BatchNorm refuses a batch of one
    while too_large - fits > 1:
        try:
            peak = peak_of(batch)
        except StepFailed:
            if batch != 1:
                raise
            return 0, f"A batch of 2 needs {size_text(peak_of(2).bytes)}, and one of 1 fails."
        fits, too_large = (batch, too_large) if peak.bytes <= limit else (fits, batch)
        guess = 2 * batch
        if last is not None:
            low, high = sorted((last, batch))
            growth = peak_of(high).in_passes - peak_of(low).in_passes
            guess = batch + (limit - peak.in_passes) * (high - low) // max(growth, 1)
        if peak.in_passes <= limit < peak.bytes:
            guess = (fits + too_large) // 2  # the update does not fit, and the line says nothing
        last, batch = batch, min(max(guess, fits + 1), too_large - 1)
    shown = max(fits, 1)
    return fits, f"A batch of {shown:,} peaks at {size_text(peak_of(shown).bytes)}."


def _growth(small: Peak, large: Peak) -> int:
    if large.in_passes <= small.in_passes:
        raise StepFailed("the peak does not grow with the first axis of the inputs.")
    return large.in_passes - small.in_passes


def _batch_axis(loaded: Loaded, inputs: Inputs, calls: Sequence[Call]) -> tuple[int, int]:
    """The axis and its length. It is the second where a layer takes the first for a sequence."""
    tensors = (t for t in all_tensors((inputs.args, inputs.kwargs)) if t.dim() and t.numel())
    if (leading := next(tensors, None)) is None or leading.is_nested:
        raise StepFailed("no input has a first axis to take for the batch.")
    modules = dict(Tree(loaded.module).named)
    sequences = (
        call.inputs[0].shape
        for call in calls
        if call.inputs and getattr(modules.get(call.fqn), "batch_first", None) is False
    )
    shape = next(sequences, ())
    second = len(shape) == 3 and shape[:2] == leading.shape[:2] and shape[0] != shape[1]
    return int(second), leading.shape[second]


def _with_batch(inputs: Inputs, axis: int, given: int, batch: int, *, values: bool) -> Inputs:
    """Each input that is as long as the first on that axis gets this length there instead."""

    def resized(tensor: Tensor) -> Tensor:
        if tensor.is_nested or tensor.shape[axis : axis + 1] != (given,):
            return tensor
        if values:
            other = tensor.detach().index_select(
                axis, torch.arange(batch, device=tensor.device) % given
            )
        else:
            shape = (*tensor.shape[:axis], batch, *tensor.shape[axis + 1 :])
            other = torch.empty(shape, dtype=tensor.dtype, device="meta")
        return other.requires_grad_(tensor.requires_grad)

    args, kwargs = map_tensors(resized, (inputs.args, inputs.kwargs))
    return replace(inputs, args=args, kwargs=kwargs)
