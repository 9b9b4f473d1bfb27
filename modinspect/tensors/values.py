"""Statistics of a tensor's values, gathered a chunk at a time."""

from collections.abc import Callable
from math import inf, isfinite, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modinspect.report.inventory import Entry
from modinspect.report.tensors import Stats
from modinspect.tensors.dtypes import is_decoded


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

    @staticmethod
    def of_zeros(count: int) -> "Summary":
        return Summary(count, 0.0, 0.0, zeros=count) if count else Summary()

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


def stats(entry: Entry, advance: Callable[[int], None] = lambda elements: None) -> Stats | None:
    """None without values. A complex number counts as its magnitude; `std` divides by n - 1."""
    if entry.read is None or not is_decoded(entry.dtype):
        return None
    summary = Summary.of_zeros(entry.omitted_zeros)
    for chunk in entry.read():
        advance(chunk.size)
        summary = summary.merged(careful_summary(chunk))
    return summary.stats()


@np.errstate(all="ignore")
def careful_summary(chunk: NDArray[Any]) -> Summary:
    """In float64, and with the mean taken off first, so that a large one costs no precision."""
    values, others = _real(chunk), Summary()
    if not (finite := np.isfinite(values)).all():
        nan, values = int(np.isnan(values).sum()), values[finite]
        others = Summary(nan=nan, infinite=chunk.size - values.size - nan)
    if not values.size:
        return others
    least, most, mean = float(values.min()), float(values.max()), float(values.mean())
    zeros = int(np.count_nonzero(values == 0))
    values -= mean
    squares = float(np.square(values, out=values).sum())
    return others.merged(Summary(values.size, least, most, mean, squares, zeros))


def _real(chunk: NDArray[Any]) -> NDArray[np.float64]:
    """Always a copy."""
    if chunk.dtype.kind == "c":
        return np.where(np.isnan(chunk), np.nan, np.abs(chunk.astype(np.complex128)))
    return chunk.astype(np.float64)
