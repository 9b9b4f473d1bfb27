"""The geometry behind sharing.py: which bytes of a storage a strided view touches.

Nothing here is proportional to a tensor's elements. A strided pattern repeats, so one period of it
is measured and multiplied.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from math import lcm

from msgspec import Struct

from modinspect.errors import InspectError

MAX_PIECES = 500_000


class Pattern(Struct, frozen=True, gc=False):
    """`count` copies of `inner`, `stride` bytes apart. With no `inner`, a solid run of bytes."""

    extent: int
    count: int = 1
    stride: int = 0
    inner: "Pattern | None" = None


Footprint = tuple[int, Pattern]  # the first byte, and the pattern that starts there
_Piece = tuple[int, Pattern, int]  # a part of a footprint, and that footprint's index
Link = Callable[[int, int], None]


@lru_cache(maxsize=4096)
def pattern_of(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Pattern:
    """The same for a view that is not empty and for its transposes, expands and reshapes."""
    pattern = Pattern(itemsize)
    for step, count in sorted(zip(strides, shape, strict=True)):
        stride = step * itemsize
        if count == 1 or stride == 0:
            continue
        extent = pattern.extent + (count - 1) * stride
        if pattern.inner is None and stride <= pattern.extent:
            pattern = Pattern(extent)
        elif (
            pattern.inner is not None
            and stride % pattern.stride == 0
            and stride <= pattern.count * pattern.stride
        ):
            longer = pattern.count + (count - 1) * (stride // pattern.stride)
            pattern = Pattern(extent, longer, pattern.stride, pattern.inner)
        else:
            pattern = Pattern(extent, count, stride, pattern)
    return pattern


def covered(footprints: Sequence[Footprint], link: Link = lambda first, second: None) -> int:
    """How many bytes the footprints touch. `link` joins up the indices of those that meet."""
    if len(footprints) == 1 and footprints[0][1].inner is None:
        return footprints[0][1].extent
    pieces = [(start, pattern, index) for index, (start, pattern) in enumerate(footprints)]
    end = max(start + pattern.extent for start, pattern in footprints)
    return _Sweep(link, MAX_PIECES + 16 * len(pieces)).measure(pieces, 0, end)


class _Sweep:
    def __init__(self, link: Link, budget: int) -> None:
        self.link = link
        self.budget = budget

    def measure(self, pieces: list[_Piece], low: int, high: int) -> int:
        """The bytes from `low` up to `high` that the pieces touch."""
        total = 0
        for cluster, start, end in _clusters(pieces):
            first, last = max(start, low), min(end, high)
            if first >= last:
                continue
            if len(cluster) == 1 and cluster[0][1].inner is None:
                total += last - first  # nearly every tensor of a live model
                continue
            spanning = low <= start and end <= high and _solid_over(cluster, start, end)
            if spanning or all(pattern.inner is None for _, pattern, _ in cluster):
                total += last - first
                for _, _, index in cluster[1:]:
                    self.link(cluster[0][2], index)
            else:
                total += self._measure_strided(cluster, first, last)
        return total

    def _measure_strided(self, pieces: list[_Piece], low: int, high: int) -> int:
        period = 1
        for _, pattern, _ in pieces:
            if pattern.inner is not None:
                interleaved = pattern.inner.extent > pattern.stride
                period = lcm(period, pattern.stride)
                if interleaved or 4 * period > high - low:
                    return self.measure(self._unroll(pieces, low, high), low, high)

        # Cut the range into rows of one period. Rows differ only where a piece starts or ends.
        edges = {low, high}
        for start, pattern, _ in pieces:
            edges.update((max(start, low), min(start + pattern.extent, high)))
        rows = sorted({edge // period + step for edge in edges for step in (0, 1)})
        total, waiting = 0, pieces[::-1]
        active: list[_Piece] = []
        for row, following in pairwise(rows):
            first, last = max(row * period, low), min((row + 1) * period, high)
            while waiting and waiting[-1][0] < last:
                active.append(waiting.pop())
            active = [piece for piece in active if piece[0] + piece[1].extent > first]
            if first < last:
                in_row = self.measure(self._unroll(active, first, last), first, last)
                total += in_row * (following - row)
        return total

    def _unroll(self, pieces: list[_Piece], low: int, high: int) -> list[_Piece]:
        """The pieces that reach into the range, with their outermost repetition spelled out."""
        unrolled: list[_Piece] = []
        for start, pattern, index in pieces:
            inner, stride = pattern.inner, pattern.stride
            if inner is None:
                self._spend(1)
                if start < high and start + pattern.extent > low:
                    unrolled.append((start, pattern, index))
                continue
            first = max(0, (low - start - inner.extent) // stride + 1)
            last = min(pattern.count, -((start - high) // stride))
            self._spend(max(1, last - first))
            unrolled += [(start + copy * stride, inner, index) for copy in range(first, last)]
        return unrolled

    def _spend(self, pieces: int) -> None:
        self.budget -= pieces
        if self.budget < 0:
            raise InspectError(
                "Some tensors interleave too irregularly to count exactly: "
                f"their strides cut one storage into more than {MAX_PIECES:,} pieces."
            )


def _clusters(pieces: list[_Piece]) -> Iterator[tuple[list[_Piece], int, int]]:
    """Runs of pieces whose ranges overlap, in order of their first byte, each with its range."""
    cluster: list[_Piece] = []
    first = furthest = 0
    for piece in sorted(pieces, key=lambda piece: piece[0]):
        start = piece[0]
        if cluster and start >= furthest:
            yield cluster, first, furthest
            cluster = []
        if not cluster:
            first = furthest = start
        cluster.append(piece)
        furthest = max(furthest, start + piece[1].extent)
    if cluster:
        yield cluster, first, furthest


def _solid_over(pieces: list[_Piece], start: int, end: int) -> bool:
    return any(pattern.inner is None and pattern.extent == end - start for _, pattern, _ in pieces)
