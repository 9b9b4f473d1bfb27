"""Key-value caches, which a port may lack or lay out in its own way."""

from collections.abc import Mapping

from torch import Tensor

from modinspect.report.changes import Pair
from modinspect.runtime.equivalence.closeness import Gap, Tolerance, closest, worst
from modinspect.runtime.equivalence.returned import Result
from modinspect.runtime.equivalence.values import Named, Values
from modinspect.text import shape_text


def result_of(old: Values, new: Values, kept: Tensor | None) -> Result:
    old, new = _with_cache_like(old, new), _with_cache_like(new, old)
    return Result(old.outputs, new.outputs, kept, (old.cache, new.cache))


def _with_cache_like(own: Values, other: Values) -> Values:
    """An ONNX file or an older model returns its cache as further outputs."""
    outputs, rest = own.outputs[: len(other.outputs)], own.outputs[len(other.outputs) :]
    if own.cache or _shapes(rest) != _shapes(other.cache):
        return own
    return Values(outputs, [(n, t) for (n, _), (_, t) in zip(other.cache, rest, strict=True)])


def are_alike(result: Result) -> bool:
    """Whether the two caches are of one class, and so should hold the same."""
    olds, news = ({name for name, _ in cache} for cache in result.caches)
    return olds == news


def compare_caches(results: Mapping[int, Result], tolerance: Tolerance) -> dict[int, Pair]:
    """A row for each trial in which both have one."""
    return {
        trial: _compared(*result.caches, result.kept, tolerance)
        for trial, result in results.items()
        if result.caches[0] and are_alike(result)
    }


def _compared(olds: Named, news: Named, kept: Tensor | None, tolerance: Tolerance) -> Pair:
    name, gaps, causes = olds[0][0], [], []
    if len(olds) != len(news):
        causes.append(f"The cache holds {len(olds):,} tensors in A and {len(news):,} in B.")
    for place, ((_, old), (_, new)) in enumerate(zip(olds, news, strict=False)):
        gaps.append(gap := _gap(old, new, kept, tolerance))
        if old.shape != new.shape:
            was, now = shape_text(old.shape), shape_text(new.shape)
            causes.append(f"Tensor {place} of the cache is {was} in A and {now} in B.")
        elif not gap.agrees:
            causes.append(f"Tensor {place} of the cache holds other values.")
    gap = worst(gaps)
    return Pair(
        before=name,
        after=name,
        verdict="differs" if causes else "agrees",
        max_abs=gap.max_abs,
        relative=gap.relative,
        cause=next(iter(causes), None),
    )


def _gap(old: Tensor, new: Tensor, kept: Tensor | None, tolerance: Tolerance) -> Gap:
    if old.shape != new.shape:
        return Gap(agrees=False)
    if kept is not None and old.shape[:1] == kept.shape[:1]:
        # Nothing reads what is stored for padding, and the axis of positions is not known.
        old, new = old[kept.all(1)], new[kept.all(1)]
    gap = closest(old, new, tolerance)[0]
    if tolerance.is_default and old.is_floating_point():
        # What rounding in the keys and values does to the outputs has been judged there.
        return gap._replace(agrees=gap.size <= tolerance.limits.spread)
    return gap


def _shapes(named: Named) -> list[tuple[int, ...]]:
    return [tensor.shape for _, tensor in named]
