"""The largest batch whose peak stays within a size, for `--fit`."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise

import torch
from msgspec.structs import replace
from torch import Tensor

from modinspect.errors import InspectError
from modinspect.report.calls import Call
from modinspect.runtime.cost.peak import Peak, StepFailed, measure_peak
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model import session
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.tree import Tree
from modinspect.settings.options import Options
from modinspect.text import size_text

_LARGEST = 1 << 40
_SMALL_BATCHES = (2, 3, 4, 5)  # BatchNorm refuses a batch of one
_CHECKED_UP_TO_BYTES = 1 << 30  # a larger real step takes minutes on a CPU
_MOST_CHECKS = 4


def largest_batch(
    loaded: Loaded, inputs: Inputs, options: Options, limit: int, calls: Sequence[Call], known: Peak
) -> tuple[int, tuple[str, ...]]:
    """The batch, which is 0 if none fits, and remarks. `known` is the peak of the `inputs`."""
    axis, given = _batch_axis(loaded, inputs, calls)
    remarks = ("The batch is the second axis, as batch_first is False.",) * axis
    has_values = not (options.fake or loaded.weightless(Tree(loaded.module)))

    @cache
    def peak_of(batch: int, *, fake: bool = not has_values) -> Peak:
        if batch == given and fake != has_values:
            return known
        resized = with_batch(inputs, axis, given, batch, values=not fake)
        try:
            return measure_peak(loaded, resized, replace(options, fake=fake))
        except StepFailed as failure:
            raise StepFailed(f"with a batch of {batch:,}, {failure}") from failure

    # Real ranks must all take the same steps, which a search does not promise.
    if session.current is not None and session.current.lockstep is not None:
        found, remark = _extrapolated([peak_of(batch) for batch in _SMALL_BATCHES], limit)
    elif not has_values:
        found, remark = _search(peak_of, limit)
    else:
        found, remark = _on_fakes(partial(peak_of, fake=True), limit, given, known) or _from_small(
            peak_of, limit
        )
        if found and limit <= _CHECKED_UP_TO_BYTES:
            found, remark = _checked(peak_of, limit, found)
    return found, (remark, *remarks)


def _on_fakes(
    peak_of: Callable[[int], Peak], limit: int, given: int, real: Peak
) -> tuple[int, str] | None:
    """Fake tensors take no memory, but count only if they hold what the real ones held."""
    with suppress(StepFailed, InspectError):
        fake = peak_of(given)
        if fake.kept >= 0.99 * real.kept and fake.in_passes >= 0.99 * real.in_passes:
            return _search(peak_of, limit)
    return None


def _from_small(peak_of: Callable[[int], Peak], limit: int) -> tuple[int, str]:
    for batch in _SMALL_BATCHES:
        if peak_of(batch).bytes > limit:
            return _search(peak_of, limit, too_large=batch + 1)
    return _extrapolated(list(map(peak_of, _SMALL_BATCHES)), limit)


def _extrapolated(peaks: list[Peak], limit: int) -> tuple[int, str]:
    """Place by place: a small batch peaks among its gradients, and a large one elsewhere."""
    first, last = _SMALL_BATCHES[0], _SMALL_BATCHES[-1]
    if any(peak.highs.keys() != peaks[0].highs.keys() for peak in peaks):
        raise StepFailed(
            f"the model runs other operators on batches of {first} to {last}, so they do not "
            "tell what a larger one holds. Try batches one by one with --cost."
        )
    series = {tuple(peak.highs[place] for peak in peaks) for place in peaks[0].highs}

    def bytes_of(batch: int) -> int:
        return max(peaks[-1].in_update, *(_continued(each, batch - last) for each in series))

    found = bisect_right(range(1, _LARGEST), limit, key=bytes_of)
    if found == _LARGEST - 1:
        raise StepFailed("the peak does not grow with the first axis of the inputs.")
    return found, f"The largest batch is extrapolated from batches of {first} to {last}."


def _continued(sizes: tuple[int, ...], further: int) -> int:
    """Along a line, or along a parabola if the sizes lie on one, as where samples are paired."""
    rises = [after - before for before, after in pairwise(sizes)]
    bends = {after - before for before, after in pairwise(rises)}
    bend = max(*bends, 0) if len(bends) == 1 and further > 0 else 0
    return sizes[-1] + further * max(*rises, 0) + bend * further * (further + 1) // 2


def _checked(peak_of: Callable[[int], Peak], limit: int, batch: int) -> tuple[int, str]:
    """Run the batch for real, and take a smaller one if it does not fit after all."""
    for _ in range(_MOST_CHECKS):
        if (peak := peak_of(batch)).bytes <= limit:
            return batch, f"A real step on a batch of {batch:,} peaked at {size_text(peak.bytes)}."
        fixed = sum(peak.at.parts.get(part, 0) for part in ("weights", "optimizer_state"))
        if (batch := batch * (limit - fixed) // (peak.bytes - fixed)) < 1:
            break
    raise StepFailed("real steps hold more than smaller ones foretold. Try batches with --cost.")


def _search(
    peak_of: Callable[[int], Peak], limit: int, too_large: int = _LARGEST
) -> tuple[int, str]:
    """Memory is nearly linear in the batch, so a line through two tries is a good next guess."""
    fits, last, batch = 0, None, _SMALL_BATCHES[0]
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


def _batch_axis(loaded: Loaded, inputs: Inputs, calls: Sequence[Call]) -> tuple[int, int]:
    """The axis and its length. It is the second where a layer takes the first for a sequence."""
    tensors = (t for t in inputs.tensors() if t.dim() and t.numel())
    if (leading := next(tensors, None)) is None or leading.is_nested:
        raise StepFailed("no input has a first axis to take for the batch.")
    modules = Tree(loaded.module).by_name
    sequences = (
        call.inputs[0].shape
        for call in calls
        if call.inputs and getattr(modules.get(call.fqn), "batch_first", None) is False
    )
    shape = next(sequences, ())
    second = len(shape) == 3 and shape[:2] == leading.shape[:2] and shape[0] != shape[1]
    return int(second), leading.shape[second]


def with_batch(inputs: Inputs, axis: int, given: int, batch: int, *, values: bool) -> Inputs:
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

    return inputs.mapped(resized)
