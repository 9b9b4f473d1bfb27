"""Which renamed tensors hold the same values, though transposed, cast or quantized."""

from collections import defaultdict
from collections.abc import Iterator
from math import prod

import numpy as np

from modinspect.compare.movement import Array, Values, is_dense
from modinspect.names import grouped, parent
from modinspect.report.inventory import Entry

_SAMPLES = 32
_FEWEST_TO_BE_NEAR = 8  # fewer values than this are near each other by chance, so must be equal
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
    names = (name for name, e in one.entries.items() if name not in other.entries and is_dense(e))
    by_size = defaultdict(list)
    for aliases in grouped(names, lambda name: one.entries[name].name):
        if size := prod(one.entries[aliases[0]].shape or ()):
            by_size[size].append(aliases)
    return by_size


def _nearest(olds: list[Entry], after: Values, news: list[list[str]]) -> Iterator[tuple[int, int]]:
    """The indices of the pairs in which each is plainly the other's nearest."""
    if not news:
        return
    samples = np.stack([_samples(after.entries[names[0]]) for names in news])
    claims = defaultdict(list)
    for index, entry in enumerate(olds):
        own = _samples(entry)[0]
        distances = np.sqrt(np.square(samples - own).mean(axis=2)).min(axis=1)
        best = int(distances.argmin())
        limit = _NEAR * own.std() if own.size >= _FEWEST_TO_BE_NEAR else 0
        alone = np.count_nonzero(distances <= 2 * distances[best]) == 1
        if own.std() and alone and distances[best] <= limit:
            claims[best].append(index)
    yield from ((found[0], best) for best, found in claims.items() if len(found) == 1)


def _samples(entry: Entry) -> Array:
    """Values from all over a tensor, and those at the same places in its transpose."""
    assert entry.read is not None and entry.shape is not None
    size = prod(entry.shape)
    places = np.random.default_rng(0).choice(size, min(size, _SAMPLES), replace=False)
    rows, columns = entry.shape if len(entry.shape) == 2 else (1, size)
    wanted = np.stack([places, places % rows * columns + places // rows])
    found, start = np.zeros(wanted.shape), 0
    for chunk in entry.read():
        here = (wanted >= start) & (wanted < start + chunk.size)
        found[here] = chunk[wanted[here] - start].real
        start += chunk.size
    return np.nan_to_num(found, posinf=0, neginf=0)


def _siblings(pairs: dict[str, str], before: Values, after: Values) -> Iterator[tuple[str, str]]:
    """A bias of zeros has no telling values, and goes with its weight."""
    taken = set(pairs.values())
    olds = _by_place(
        before, [n for n in before.entries if n not in after.entries and n not in pairs]
    )
    news = _by_place(
        after, [n for n in after.entries if n not in before.entries and n not in taken]
    )
    modules = {parent(old): parent(new) for old, new in pairs.items()}
    for (module, shape), names in olds.items():
        place = (modules[module], shape) if module in modules else None
        if place and len(names) == len(news.get(place, ())) == 1:
            yield names[0], news.pop(place)[0]


def _by_place(side: Values, names: list[str]) -> dict[tuple[str, object], list[str]]:
    places: dict[tuple[str, object], list[str]] = defaultdict(list)
    for name in names:
        places[parent(name), side.entries[name].shape].append(name)
    return places
