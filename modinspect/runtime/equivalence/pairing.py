"""Which call of one model stands for which call of the other."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modinspect.names import Item
from modinspect.runtime.equivalence.forward_pass import Called, Key, Seen
from modinspect.runtime.equivalence.matches import (
    Match,
    Weights,
    mark_of,
    side_by_side,
    with_chains,
)

_MOST_CELLS = 9_000_000  # of the table of scores. Longer runs are paired by name alone.

Table = NDArray[Any]


def pair_calls(
    olds: list[Called], news: list[Called], weights: tuple[Weights, Weights]
) -> list[Match]:
    """In the order of `olds`. Both lists end with their root."""
    (*olds, old_root), (*news, new_root) = olds, news
    same = [(c.fqn, c.type) for c in olds] == [(c.fqn, c.type) for c in news]
    order = {call: number for number, call in enumerate(olds)}
    fused = [] if same else list(side_by_side((olds, news), weights))
    in_parts = {call for match in fused for call in match.firsts}
    olds, news = ([call for call in side if call not in in_parts] for side in (olds, news))
    if same or not 0 < len(olds) * len(news) <= _MOST_CELLS:
        by_key = {call.key: call for call in news}
        mates = {call: by_key[call.key] for call in olds if call.key in by_key}
    else:
        scores, sure = _scores(olds, news, weights)
        found = dict(_aligned(scores))
        # The same work in another order, such as a shortcut before its branch or after it.
        taken = set(found.values())
        for i, j in sorted(np.argwhere(sure).tolist(), key=lambda cell: -scores[tuple(cell)]):
            if i not in found and j not in taken:
                found[i] = j
                taken.add(j)
        mates = {olds[i]: news[j] for i, j in sorted(found.items())}
    matches = sorted([*fused, *with_chains(mates, olds, news)], key=lambda m: order[m.before])
    return [*matches, Match(old_root, new_root, (old_root, new_root))]


def pair_tensors(olds: Sequence[Seen], news: Sequence[Seen], *, strict: bool) -> dict[int, int]:
    """By name, values and size. What a model returns is `strict`: there, order is meaning."""
    tests: list[Callable[[Seen, Seen], object]] = [
        lambda old, new: old.name is not None and old.name == new.name,
        lambda old, new: old.twins & new.twins,
        lambda old, new: old.shape == new.shape,
        lambda old, new: old.shape.numel() == new.shape.numel(),
    ]
    if strict:
        by_place = len(olds) == len(news) and not all(seen.name for seen in (*olds, *news))
        tests = [*tests[: 1 if by_place else None], lambda old, new: True]
    return dict(sorted(paired_in_turn(olds, news, tests).items()))


def paired_in_turn(
    olds: Sequence[Item], news: Sequence[Item], tests: Iterable[Callable[[Item, Item], object]]
) -> dict[int, int]:
    """The places of the pairs. Each test pairs what those before it have left."""
    pairs: dict[int, int] = {}
    for test in tests:
        for i, old in enumerate(olds):
            free = (j for j, new in enumerate(news) if j not in pairs.values() and test(old, new))
            if i not in pairs and (j := next(free, None)) is not None:
                pairs[i] = j
    return pairs


def _scores(
    olds: list[Called], news: list[Called], weights: tuple[Weights, Weights]
) -> tuple[Table, Table]:
    """How alike each two calls are, and which are a pair in whatever order they come."""

    def sharing(keys: Callable[[Called, int], Sequence[Hashable]]) -> Table:
        places, table = defaultdict(list), np.zeros((len(olds), len(news)), bool)
        for j, call in enumerate(news):
            for key in keys(call, 1):
                places[key].append(j)
        for i, call in enumerate(olds):
            for key in keys(call, 0):
                table[i, places.get(key, [])] = True
        return table

    def each(test: Callable[[Called], bool]) -> tuple[Table, Table]:
        return np.array([*map(test, olds)])[:, None], np.array([*map(test, news)])[None, :]

    marks = [{fqn: [*map(mark_of, held)] for fqn, held in side.items()} for side in weights]
    inside = _marks_inside(olds, marks[0]) | _marks_inside(news, marks[1])
    totals = _totals(olds, weights[0]) | _totals(news, weights[1])
    tails = [Counter(map(_tail, side)) for side in (olds, news)]

    def names(call: Called, side: int) -> list[Hashable]:
        """Also the end of its name, which a wrapper's prefix leaves as it is."""
        keys = [call.key, *[_tail(call)] * (tails[side][_tail(call)] == 1)]
        # A number is only a place in a Sequential, which one layer less would shift.
        return [(key, call.fqn.rpartition(".")[2].isdigit() and call.type) for key in keys]

    named = sharing(names)
    typed = sharing(lambda call, _: [call.type])
    sized = sharing(lambda call, _: [seen.shape.numel() for seen in call.outputs])
    fed = sharing(lambda call, _: [n for seen in call.inputs[:1] for n in seen.twins])
    weighted = sharing(lambda call, side: [m for m in marks[side].get(call.fqn, [])[:1] if m])
    holding = sized & sharing(lambda call, _: [frozenset(inside[call])] if inside[call] else [])
    as_large = sharing(lambda call, _: [totals[call]])
    as_heavy = as_large & each(lambda call: totals[call] > 0)[0]
    leaves, passing = each(lambda call: call.is_leaf), each(lambda call: call.passes_through)
    as_active, as_deep = passing[0] == passing[1], leaves[0] == leaves[1]
    equal = as_active & sharing(lambda call, _: [n for s in call.outputs[:1] for n in s.twins])

    def spoken_for(table: Table) -> Table:
        table = table & ~passing[0]
        rows, columns = (
            table.any(1, keepdims=True) & leaves[0],
            table.any(0, keepdims=True) & leaves[1],
        )
        return (rows | columns) & ~table

    # Two layers whose weights were swapped still stand for their namesakes.
    swapped = named & typed & fed & (equal & fed).any(0)[None, :]
    similar = as_active & as_deep & ((typed & fed & as_large) | (sized & (typed | fed | as_heavy)))
    weighted &= sized | typed
    plausible = named | weighted | holding | similar
    idle = named & (passing[0] | passing[1])
    refused = (spoken_for(equal) & ~idle) | (spoken_for(weighted) & ~(named & typed))
    allowed = equal | (named & typed & fed) | (plausible & ~refused)
    evidence = (swapped, equal, weighted, named, holding, fed, typed, as_heavy, as_deep)
    points = np.array([30, 12, 8, 6, 4, 3, 2, 2, 1], np.int32)
    scores = 1 + sum(table * worth for table, worth in zip(evidence, points, strict=True))
    return scores * allowed, allowed & (named | weighted | (equal & ~passing[0]))


def _tail(call: Called) -> Key:
    return ".".join(call.fqn.split(".")[-3:]), call.key[1]


def _marks_inside(calls: list[Called], marks: dict[str, list[Hashable]]) -> dict[Called, set[Any]]:
    inside = {call: set(filter(None, marks.get(call.fqn, ()))) for call in calls}
    for call in calls:
        if call.parent in inside:
            inside[call.parent] |= inside[call]
    return inside


def _totals(calls: list[Called], weights: Weights) -> dict[Called, int]:
    """The size of the largest weight of each call, summed with those of the calls inside."""
    totals = dict.fromkeys(calls, 0)
    for call in calls:
        learned = (e for e in weights.get(call.fqn, ()) if e.kind not in ("buffer", "constant"))
        totals[call] += next((entry.elements for entry in learned), 0)
        if call.parent in totals:
            totals[call.parent] += totals[call]
    return totals


def _aligned(scores: Table) -> Iterator[tuple[int, int]]:
    """The pairs of the highest total score that keep the order of both sides."""
    rows, columns = scores.shape
    best = np.zeros((rows + 1, columns + 1), np.int32)
    for i in range(rows):
        best[i + 1, 1:] = np.maximum.accumulate(np.maximum(best[i, 1:], best[i, :-1] + scores[i]))
    i, j = rows, columns
    while i and j:
        if best[i, j] == best[i - 1, j]:
            i -= 1
        elif best[i, j] == best[i, j - 1]:
            j -= 1
        else:
            i, j = i - 1, j - 1
            yield i, j
