"""Statistics of a tensor's values, gathered a chunk at a time."""

from collections.abc import Callable
from math import inf, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modinspect.report.inventory import Entry
from modinspect.report.tensors import Stats
from modinspect.tensors.dtypes import is_decoded


def stats(entry: Entry, advance: Callable[[int], None] = lambda elements: None) -> Stats | None:
    """None without values. A complex number counts as its magnitude; `std` divides by n - 1."""
    if entry.read is None or not is_decoded(entry.dtype):
        return None
    moments = _Moments(entry.omitted_zeros)
    zeros, nans, infs = entry.omitted_zeros, 0, 0
    for chunk in entry.read():
        advance(chunk.size)
        with np.errstate(all="ignore"):
            values = _real(chunk)
            finite = np.isfinite(values)
            if not finite.all():
                missing = int(np.isnan(values).sum())
                nans += missing
                infs += values.size - int(finite.sum()) - missing
                values = values[finite]
            zeros += int(np.count_nonzero(values == 0))
            if values.size:
                moments.add(values)
    if not moments.count:
        return Stats(min=None, max=None, mean=None, std=None, zeros=0, nan=nans, inf=infs)
    return Stats(
        min=moments.least,
        max=moments.most,
        mean=moments.mean,
        std=sqrt(moments.squares / max(1, moments.count - 1)),
        zeros=zeros,
        nan=nans,
        inf=infs,
    )


def _real(chunk: NDArray[Any]) -> NDArray[np.float64]:
    """Always a copy."""
    if chunk.dtype.kind == "c":
        return np.where(np.isnan(chunk), np.nan, np.abs(chunk.astype(np.complex128)))
    return chunk.astype(np.float64)


class _Moments:
    """Merges each chunk's mean and squared deviations, which loses no precision to a large mean."""

    def __init__(self, zeros: int) -> None:
        self.count, self.mean, self.squares = zeros, 0.0, 0.0
        self.least, self.most = (0.0, 0.0) if zeros else (inf, -inf)

    def add(self, values: NDArray[np.float64]) -> None:
        """Overwrites `values`."""
        self.least = min(self.least, float(values.min()))
        self.most = max(self.most, float(values.max()))
        mean = float(values.mean())
        values -= mean
        shift, share = mean - self.mean, values.size / (self.count + values.size)
        self.squares += float(np.square(values, out=values).sum())
        self.squares += shift * (shift * self.count * share)
        self.mean += shift * share
        self.count += values.size
