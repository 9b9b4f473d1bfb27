"""Statistics of a tensor's values, gathered a chunk at a time."""

from collections.abc import Callable
from math import inf, sqrt

import numpy as np

from modinspect.report.inventory import Entry
from modinspect.report.tensors import Stats


def stats(entry: Entry, advance: Callable[[int], None] = lambda elements: None) -> Stats | None:
    """None without values. A complex number counts as its magnitude; `std` divides by n - 1."""
    if entry.read is None:
        return None
    moments = _Moments()
    zeros = nans = infs = 0
    for chunk in entry.read():
        advance(chunk.size)
        # A sparse tensor's zeros come as one element, repeated.
        repeats = chunk.size if chunk.strides == (0,) else 1
        values = chunk[:1] if repeats > 1 else chunk
        with np.errstate(all="ignore"):
            if values.dtype.kind == "c":
                values = np.where(np.isnan(values), np.nan, np.abs(values.astype(np.complex128)))
            values = values.astype(np.float64)
            finite = np.isfinite(values)
            if not finite.all():
                missing = int(np.isnan(values).sum())
                nans += missing * repeats
                infs += (values.size - int(finite.sum()) - missing) * repeats
                values = values[finite]
            zeros += int(np.count_nonzero(values == 0)) * repeats
            if values.size:
                moments.add(values, repeats)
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


class _Moments:
    """Merges each chunk's mean and squared deviations, which loses no precision to a large mean."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, 0.0, 0.0
        self.least, self.most = inf, -inf

    def add(
        self, values: "np.ndarray[tuple[int, ...], np.dtype[np.float64]]", repeats: int
    ) -> None:
        """Overwrites `values`."""
        self.least = min(self.least, float(values.min()))
        self.most = max(self.most, float(values.max()))
        count, mean = values.size * repeats, float(values.mean())
        values -= mean
        shift, share = mean - self.mean, count / (self.count + count)
        self.squares += float(np.square(values, out=values).sum()) * repeats
        self.squares += shift * (shift * self.count * share)
        self.mean += shift * share
        self.count += count
