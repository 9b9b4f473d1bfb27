"""Which renamed tensors hold the same values, though transposed, cast or quantized."""

from collections import defaultdict
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from modinspect.compare.movement import Array, Values, is_dense
from modinspect.names import grouped, groups_by, parent
from modinspect.report.inventory import Entry

_SAMPLES = 32
_FEWEST_TO_BE_NEAR = 8  # fewer values than this are near each other by chance, so must be equal
_FEW = 64  # candidates that a tensor is compared with, in each of the tables
_TABLES, _MOST_IN_A_CELL = 6, 1024
_NEAR = 0.25  # of the spread of the values


def paired_by_values(before: Values, after: Values) -> dict[str, str]:
    """The new name of each tensor whose name is gone, where its values show it."""
    gone, came = _only_in(before, after), _only_in(after, before)
    pairs: dict[str, str] = {}
    for size, olds in gone.items():
        for old, new in _nearest([before.entries[n[0]] for n in olds], after, came.get(size, [])):
            pairs.update(zip(olds[old], came[size][new], strict=False))
    return pairs | dict(_siblings(pairs, before, after))


def _only_in(one: Values, other: Values) -> dict[int, list[list[str]]]:
    """The names of each tensor that only `one` has, grouped by its size."""
    entries = one.entries
    lone = (n for n, e in entries.items() if n not in other.entries and is_dense(e) and e.elements)
    tensors = grouped(lone, lambda name: entries[name].name)
    return groups_by(tensors, lambda aliases: entries[aliases[0]].elements)


def _nearest(olds: list[Entry], after: Values, news: list[list[str]]) -> Iterator[tuple[int, int]]:
    """The indices of the pairs in which each is plainly the other's nearest."""
    if not news:
        return
    samples = np.stack([_samples(after.entries[names[0]]) for names in news])
    index, claims = _Index(samples), defaultdict(list)
    for number, entry in enumerate(olds):
        own = _samples(entry)[0]
        if not own.std() or not (near := index.near(own)).size:
            continue
        distances = np.sqrt(np.square(samples[near] - own).mean(axis=2)).min(axis=1)
        limit = _NEAR * own.std() if own.size >= _FEWEST_TO_BE_NEAR else 0
        if np.count_nonzero(distances <= 2 * distances.min()) == 1 and distances.min() <= limit:
            claims[int(near[distances.argmin()])].append(number)
    yield from ((found[0], best) for best, found in claims.items() if len(found) == 1)


class _Index:
    """Finds the samples that may be near another, without a look at all of them.

    Near samples mostly lie on the same side of a random plane. Each table cuts the space with
    enough planes to leave few in a cell, and so with none if there are few to begin with.
    """

    def __init__(self, samples: Array) -> None:
        planes = (len(samples) // _FEW).bit_length()
        shape = (_TABLES if planes else 1, planes, samples.shape[-1])
        self._planes = np.random.default_rng(0).standard_normal(shape)
        cells = defaultdict(list)
        for number, both_ways in enumerate(samples):
            for cell in {cell for one in both_ways for cell in self._cells_of(one)}:
                cells[cell].append(number)
        self._cells = {c: np.array(n) for c, n in cells.items() if len(n) <= _MOST_IN_A_CELL}

    def near(self, sample: Array) -> Array:
        found = [self._cells[cell] for cell in self._cells_of(sample) if cell in self._cells]
        return np.unique(np.concatenate(found)) if found else np.empty(0, int)

    def _cells_of(self, sample: Array) -> list[tuple[int, bytes]]:
        sides = self._planes @ (sample - sample.mean()) > 0
        return [(table, side.tobytes()) for table, side in enumerate(sides)]


@lru_cache(maxsize=64)
def _places(size: int) -> Array:
    return np.random.default_rng(0).choice(size, min(size, _SAMPLES), replace=False)


def _samples(entry: Entry) -> Array:
    """Values from all over a tensor, and those at the same places in its transpose."""
    assert entry.read is not None and entry.shape is not None
    places = _places(entry.elements)
    rows, columns = entry.shape if len(entry.shape) == 2 else (1, entry.elements)
    wanted = np.stack([places, places % rows * columns + places // rows])
    found, start = np.zeros(wanted.shape), 0
    for chunk in entry.read():
        here = (wanted >= start) & (wanted < start + chunk.size)
        found[here] = chunk[wanted[here] - start].real
        start += chunk.size
    return np.nan_to_num(found, posinf=0, neginf=0)


def _siblings(pairs: dict[str, str], before: Values, after: Values) -> Iterator[tuple[str, str]]:
    """A bias of zeros has no telling values, and goes with its weight."""
    olds, news = _unpaired(before, after, pairs), _unpaired(after, before, set(pairs.values()))
    modules = {parent(old): parent(new) for old, new in pairs.items()}
    for (module, shape), names in olds.items():
        place = (modules[module], shape) if module in modules else None
        if place and len(names) == len(news.get(place, ())) == 1:
            yield names[0], news.pop(place)[0]


def _unpaired(one: Values, other: Values, paired: Container[str]) -> dict[Any, list[str]]:
    """By module and shape."""
    names = (name for name in one.entries if name not in other.entries and name not in paired)
    return groups_by(names, lambda name: (parent(name), one.entries[name].shape))
