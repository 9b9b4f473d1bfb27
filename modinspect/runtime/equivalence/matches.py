"""A pair of calls, and the layers that one model fuses where the other has several."""

from collections.abc import Hashable, Iterator
from functools import partial
from itertools import accumulate, pairwise, permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from modinspect.compare.movement import whole
from modinspect.names import grouped, groups_by
from modinspect.report.inventory import Entry
from modinspect.runtime.equivalence.forward_pass import Called, Seen

_MOST_PARTS = 4  # every order of them is tried

Weights = dict[str, list[Entry]]  # by call, the largest first


class Part(NamedTuple):
    """The stretch of a wide layer's output that stands for one layer of the other model."""

    side: int
    axis: int
    start: int
    length: int


class Match(NamedTuple):
    """Where one side runs a chain for the other's one call, `firsts` has the start of each."""

    before: Called
    after: Called
    firsts: tuple[Called, Called]
    part: Part | None = None

    @property
    def is_chain(self) -> bool:
        return self.firsts != (self.before, self.after)

    def share(self, side: int, output: Tensor) -> Tensor:
        """What this match covers of an output of that side."""
        return output.narrow(*self.part[1:]) if self.part and self.part.side == side else output


def mark_of(entry: Entry) -> Hashable:
    """What a weight keeps when it is transposed. None for one that tells nothing."""
    assert entry.read is not None
    ends = [(float(chunk.real.min()), float(chunk.real.max())) for chunk in entry.read()]
    least, most = min(low for low, _ in ends), max(high for _, high in ends)
    return (entry.elements, least, most) if least < most else None


def side_by_side(
    calls: tuple[list[Called], list[Called]], weights: tuple[Weights, Weights]
) -> Iterator[Match]:
    """Layers on one input, such as q, k and v, whose weights the other model has in one."""
    layers = [
        [c for c in side if c.is_leaf and c.inputs and len(c.outputs) == 1 and held.get(c.fqn)]
        for side, held in zip(calls, weights, strict=True)
    ]

    def size(side: int, *group: Called) -> tuple[int, int]:
        weight = sum(weights[side][call.fqn][0].elements for call in group)
        return weight, sum(call.outputs[0].shape.numel() for call in group)

    for wide, narrow in ((0, 1), (1, 0)):
        siblings = grouped(layers[narrow], lambda call: (call.parent, call.inputs[0].summary))
        alone = groups_by(reversed(layers[wide]), partial(size, wide))
        for group in siblings:
            if 1 < len(group) <= _MOST_PARTS and (left := alone.get(size(narrow, *group))):
                fused = left.pop()
                for call, *place in _places(fused, weights[wide], group, weights[narrow]):
                    pair = (fused, call) if wide == 0 else (call, fused)
                    yield Match(*pair, pair, Part(wide, *place))


def _places(
    fused: Called, own: Weights, group: list[Called], held: Weights
) -> list[tuple[Called, int, int, int]]:
    """Each layer's axis, start and length in the fused output, if the weights bear that out."""
    entry, shape = own[fused.fqn][0], fused.outputs[0].shape
    assert entry.shape is not None
    axis = 1 if len(entry.shape) > 2 else len(shape) - 1  # a convolution's channels
    if not 0 <= axis < len(shape) or shape[axis] not in entry.shape:
        return []
    weight = np.moveaxis(whole(entry), entry.shape.index(shape[axis]), 0)
    marks = {call: mark_of(held[call.fqn][0]) for call in group}
    best, most = [], 0
    for order in permutations(group):
        lengths = [call.outputs[0].shape.numel() * shape[axis] // shape.numel() for call in order]
        spans = list(zip(order, accumulate([0, *lengths]), lengths, strict=False))
        fits = sum(marks[call] == _mark(weight[start : start + n]) for call, start, n in spans)
        if fits > most:
            best, most = [(call, axis, start, n) for call, start, n in spans], fits
    return best


def _mark(values: NDArray[Any]) -> Hashable:
    return values.size and (values.size, float(values.real.min()), float(values.real.max()))


def _share(olds: list[Seen], news: list[Seen]) -> bool:
    return bool(olds and news and olds[0].twins & news[0].twins)


def with_chains(mates: dict[Called, Called], olds: list[Called], news: list[Called]) -> list[Match]:
    """Widens a pair over the BatchNorm or the activation that the other side has folded in."""
    partners = mates | {new: old for old, new in mates.items()}
    following: dict[Called, Called] = {}
    for calls in (olds, news):
        following.update(pairwise(c for c in calls if c.is_leaf and not c.passes_through))
    following = {call: later for call, later in following.items() if call.feeds(later)}
    preceding = {later: call for call, later in following.items()}

    def is_free(call: Called) -> bool:
        """Folding leaves an Identity under the old name."""
        return call not in partners or partners[call].passes_through

    def folds(call: Called, fused: Called) -> bool:
        return "BatchNorm" in call.type or call.type in fused.type.removeprefix(call.type)

    def chain(call: Called, fused: Called, *, ends_here: bool) -> list[Called]:
        earlier = [call]
        while not _share(earlier[0].inputs, fused.inputs):
            before = preceding.get(earlier[0])
            if before is None or not is_free(before):
                break
            earlier.insert(0, before)
        if not (ends_here and _share(earlier[0].inputs, fused.inputs)):
            while len(earlier) > 1 and not all(folds(each, fused) for each in earlier[1:]):
                del earlier[0]
        while not ends_here and (later := following.get(earlier[-1])):
            if not (is_free(later) and folds(later, fused)):
                break
            earlier.append(later)
        return earlier

    matches, absorbed = [], set[Called]()
    for old, new in mates.items():
        was, now = [old], [new]
        if not (old.passes_through or new.passes_through):
            ends_here = _share(old.outputs, new.outputs)
            was = chain(old, new, ends_here=ends_here)
            now = chain(new, old, ends_here=ends_here)
        matches.append(Match(was[-1], now[-1], (was[0], now[0])))
        for calls, links in ((olds, was), (news, now)):
            if len(links) > 1:
                absorbed.update(calls[calls.index(links[0]) : calls.index(links[-1]) + 1])
    return [m for m in matches if m.is_chain or absorbed.isdisjoint(m[:2])]
