"""The range, mean and deviation of a tensor's values, and its norm, in few passes."""

from functools import reduce
from math import hypot, inf, isfinite, sqrt
from typing import NamedTuple

from torch import Tensor

from modinspect.report.tensors import Stats
from modinspect.runtime import private
from modinspect.runtime.model.equality import plain

_CHUNK_ELEMENTS = 1 << 18  # stays in the processor's cache from one reduction to the next
# Outside these sizes, a square overflows or vanishes in float32.
_QUICK_SIZES = 1e-12, 1e12


class Summary(NamedTuple):
    """`count`, `least`, `most`, `mean` and `squares` (of deviations) are of the finite values."""

    count: int = 0  # type: ignore[assignment]
    least: float = inf
    most: float = -inf
    mean: float = 0.0
    squares: float = 0.0
    zeros: int = 0
    nan: int = 0
    infinite: int = 0

    def merged(self, other: "Summary") -> "Summary":
        count, shift = self.count + other.count, other.mean - self.mean
        share = other.count / count if count else 0.0
        return Summary(
            count,
            min(self.least, other.least),
            max(self.most, other.most),
            self.mean + shift * share,
            self.squares + other.squares + shift * (shift * self.count * share),
            self.zeros + other.zeros,
            self.nan + other.nan,
            self.infinite + other.infinite,
        )

    @property
    def elements(self) -> int:
        return self.count + self.nan + self.infinite

    def stats(self) -> Stats:
        std = sqrt(self.squares / max(1, self.count - 1))
        spread = self.least, self.most, self.mean, std
        least, most, mean, deviation = (x if self.count and isfinite(x) else None for x in spread)
        return Stats(
            min=least,
            max=most,
            mean=mean,
            std=deviation,
            zeros=self.zeros,
            nan=self.nan,
            inf=self.infinite,
        )


def summary_of(tensor: Tensor) -> Summary:
    """A complex number counts as its magnitude, as in `params --stats`."""
    with private.unwatched():
        values = _flat(tensor)
        omitted = tensor.numel() - len(values) if "sparse" in str(tensor.layout) else 0
        zeros = Summary(omitted, 0.0, 0.0, zeros=omitted) if omitted else Summary()
        return reduce(Summary.merged, map(_summary_of_chunk, _chunks(values)), zeros)


def norm_of(tensor: Tensor) -> float | None:
    """The Euclidean norm, or None if it is not finite."""
    with private.unwatched():
        chunks = _chunks(_flat(tensor))
        norm = hypot(*(sqrt(float(chunk.dot(chunk))) for chunk in map(_widened, chunks)))
        if not _QUICK_SIZES[0] < norm < _QUICK_SIZES[1]:
            norm = hypot(*(float(chunk.cpu().double().norm()) for chunk in chunks))
    return norm if isfinite(norm) else None


def _flat(tensor: Tensor) -> Tensor:
    values = plain(tensor)
    if not values.is_contiguous():
        # The order does not matter, and in that of memory most layouts need no copy.
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return (values.abs() if values.is_complex() else values).reshape(-1)


def _chunks(values: Tensor) -> tuple[Tensor, ...]:
    if len(values) > _CHUNK_ELEMENTS:
        return tuple(values.split(_CHUNK_ELEMENTS if values.is_cpu else 64 * _CHUNK_ELEMENTS))
    return (values,) if len(values) else ()


def _widened(chunk: Tensor) -> Tensor:
    return chunk.float() if chunk.itemsize < 4 else chunk


def _summary_of_chunk(chunk: Tensor) -> Summary:
    chunk, count = _widened(chunk), len(chunk)
    least, most = map(float, chunk.aminmax())
    if least == most == 0:
        return Summary(count, 0.0, 0.0, zeros=count)
    if not _QUICK_SIZES[0] < max(-least, most) < _QUICK_SIZES[1]:
        return _careful_summary(chunk.cpu().double())
    mean, power = float(chunk.sum()) / count, float(chunk.dot(chunk))
    squares = power - mean * mean * count
    if squares < power / 10:  # the mean is large, and the subtraction has lost the digits
        return _careful_summary(chunk.cpu().double())
    zeros = count - int(chunk.bool().count_nonzero()) if least <= 0 <= most else 0
    return Summary(count, least, most, mean, squares, zeros)


def _careful_summary(chunk: Tensor) -> Summary:
    finite, nan = chunk[chunk.isfinite()], int(chunk.isnan().sum())
    others = Summary(nan=nan, infinite=len(chunk) - len(finite) - nan)
    if not len(finite):
        return others
    least, most = map(float, finite.aminmax())
    mean = float(finite.mean())
    squares = float((finite - mean).square().sum())
    return Summary(len(finite), least, most, mean, squares, int((finite == 0).sum())).merged(others)
