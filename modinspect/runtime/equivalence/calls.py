"""Where two models first part on one set of inputs, call by call.

The first model runs, and its activations are kept. The second runs to pair the calls, again to
measure each pair and, if the outputs differ, once more on the first model's values.
"""

from contextlib import suppress
from functools import partial

from modinspect.errors import InspectError
from modinspect.names import groups_by
from modinspect.report.changes import Pair, Verdict
from modinspect.runtime.equivalence.causes import Causes
from modinspect.runtime.equivalence.closeness import Gap, Tolerance, worst
from modinspect.runtime.equivalence.forward_pass import Activations, Called, ForwardPass
from modinspect.runtime.equivalence.matches import Match
from modinspect.runtime.equivalence.pairing import pair_calls
from modinspect.runtime.equivalence.precision import FINE
from modinspect.runtime.equivalence.replay import Isolation, measure_outputs, output_pairs
from modinspect.runtime.equivalence.shared_inputs import SharedInputs
from modinspect.runtime.equivalence.sides import RunFailed, Side
from modinspect.text import shape_text

_GROWS = "The difference is small here, and grows later."
_ADDS_UP = "Small errors add up to more than the tolerance, and this call's is the largest."
_CHOOSES = "It returns integers, and a small error can change which it chooses."
_NOT_FINITE = "Its output is finite on one side only."
_HEALED = 30  # times smaller
_CLEARLY = 3  # times the tolerance

Blame = dict[Match, tuple[str, Gap]]  # each call's cause, and the error that is its own


class CallComparison:
    """`agree` is the verdict on what the models return for these inputs."""

    def __init__(
        self, sides: tuple[Side, Side], inputs: SharedInputs, tolerance: Tolerance, *, agree: bool
    ) -> None:
        first, second = self.sides = sides
        self.store, self.passed, self.agree = Activations(), inputs.second, agree
        # Looking at each channel costs time, and pays only when there is a fault to find.
        self.tolerance = tolerance._replace(by_channel=tolerance.is_default and not agree)
        # Calls are paired by the default tolerance, whatever was asked of the outputs.
        look_up = partial(self.store.look_up, tolerance=Tolerance(tolerance.precision))
        old = first.run(inputs.first, identify=self.store.keep)
        new = second.run(self.passed, identify=look_up)
        self.runs = old, new
        self.weights = first.weights_by_call(old), second.weights_by_call(new)
        matches = pair_calls(old.calls, new.calls, self.weights)
        self.root = matches[-1]
        gaps = measure_outputs(second, self.passed, matches, self.store, self.tolerance)
        if self.root not in gaps:
            raise InspectError(f"{second.name} returns other tensors each time that it runs.")
        self.matches = [match for match in matches if gaps.get(match) or match is self.root]
        self.gap = {match: worst(gaps[match]) for match in self.matches}
        self.gap[self.root] = self.gap[self.root]._replace(agrees=agree)
        agrees = {match: gap.agrees for match, gap in self.gap.items()}
        self.causes = Causes(sides, self.runs, self.weights, agrees, self.tolerance)

    def rows(self) -> tuple[Pair, ...]:
        harmless = self.harmless()
        suspects = [match for match in self.matches if match not in harmless]
        # Outputs may hold the same values and still differ, as in their shapes.
        is_blameless = self.agree or self.gap[self.root].max_abs == 0
        blame = {} if is_blameless else self._find_causes(suspects)

        def row(match: Match) -> Pair:
            cause, gap = blame.get(match, (None, self.gap[match]))
            passive: Verdict = "harmless" if match in harmless else "inherits"
            verdict: Verdict = "differs" if match in blame else "agrees" if gap.agrees else passive
            return pair_of(match.before, match.after, verdict, gap, cause)

        return _in_order({match: row(match) for match in self.matches}, *self.runs)

    def changed_settings(self) -> list[str]:
        return [
            f"{match.before.fqn or 'the root'} ({text})"
            for match in self.matches
            if match.before.type == match.after.type
            if self.gap[match].max_abs and not match.before.passes_through
            for text in self.causes.settings(match.before, match.after)
        ]

    def harmless(self) -> set[Match]:
        """Pairs that differ inside a call that agrees, or whose value feeds one that agrees."""
        agreeing = [match for match in self.matches if self.gap[match].agrees]
        around = {call: match for match in agreeing for call in match[:2]}
        fed = {n: m for m in agreeing for seen in m.firsts[0].inputs[:1] for n in seen.twins}
        order = {match: number for number, match in enumerate(self.matches)}

        def is_healed(match: Match) -> bool:
            later = [around.get(call) for side in match[:2] for call in side.callers()]
            takers = (fed.get(n) for seen in match.before.outputs[:1] for n in seen.twins)
            later += [m for m in takers if m and order[m] > order[match]]
            # A difference near the tolerance dips under it and comes back.
            gone = self.gap[match].size / _HEALED
            return any(m and (m is self.root or self.gap[m].size < gone) for m in later)

        differing = (match for match in self.matches[:-1] if not self.gap[match].agrees)
        return set(filter(is_healed, differing))

    def _find_causes(self, matches: list[Match]) -> Blame:
        agreeing = {match for match in matches if self.gap[match].agrees}
        alone = Isolation(matches, agreeing, self.store, self.tolerance, self.causes)
        with suppress(RunFailed):  # what it found until then still holds
            alone.run(self.sides[1], self.passed)

        def inside(match: Match) -> list[str]:
            return self.causes.inside(match, acts_transposed=match in alone.transposed)

        causes = {}
        for match in (match for match in matches if match not in agreeing):
            own = match in alone.own and not alone.own[match].agrees
            if match in alone.fed_wrongly:
                causes[match] = " ".join([self.causes.before(match), *inside(match) * own][:2])
            elif own and match in alone.other_inputs and not inside(match):
                start = f"Its input {alone.other_inputs[match]} differs."
                causes[match] = self.causes.before(match, start)
            elif own:
                only_first = match in alone.other_inputs
                start = "Its first input agrees." if only_first else "Its inputs agree."
                found = inside(match)
                if alone.own[match].max_abs is None:
                    found = [*(_shapes(match) or [_NOT_FINITE]), *found]
                chooses = not all(seen.is_float for seen in match.before.outputs)
                cast = [f"B rounds to {dtype}."] if (dtype := self.sides[1].options.dtype) else []
                causes[match] = " ".join([start, *(found or [_CHOOSES] * chooses or cast)])
        blame = {m: (text, alone.fed_wrongly.get(m) or alone.own[m]) for m, text in causes.items()}
        if self.tolerance.precision not in FINE:
            # Rounding alone takes a few calls just past the tolerance, which a real fault dwarfs.
            rtol = self.tolerance.rtol
            if clear := {
                match: (cause, gap)
                for match, (cause, gap) in blame.items()
                if gap.size > _CLEARLY * rtol or gap.excess > _CLEARLY
            }:
                return clear
        first = next(match for match in matches if match not in agreeing)
        if first in blame:
            return blame
        # No call is past the tolerance by itself, so a small difference has grown.
        shares = {
            (match, is_exit): gaps[match]
            for match in matches[: matches.index(first) + 1]
            for is_exit, gaps in ((False, alone.fed), (True, alone.own))
            if match in gaps
        }
        largest = max(shares, key=lambda edge: shares[edge].size, default=(first, True))
        most = shares.get(largest, self.gap[first])
        least = max(most.size / 10, self.tolerance.limits.rtol / 20)
        for (match, is_exit), share in shares.items() if self.tolerance.precision in FINE else ():
            if share.size > least and is_exit and (found := inside(match)):
                return blame | {match: (" ".join(["Its inputs agree.", *found, _GROWS]), share)}
            if share.size > least and not is_exit and self.causes.shows_before(match):
                return blame | {match: (f"{self.causes.before(match)} {_GROWS}", share)}
        found = inside(largest[0]) if largest[1] else []
        return {largest[0]: (" ".join([_ADDS_UP, *found[:1]]), most)} | blame


def pair_of(
    before: Called | str | None,
    after: Called | str | None,
    verdict: Verdict = "unpaired",
    gap: Gap | None = None,
    cause: str | None = None,
) -> Pair:
    (old, old_type), (new, new_type) = (
        (side.fqn, side.type) if isinstance(side, Called) else (side, None)
        for side in (before, after)
    )
    return Pair(
        before=old,
        after=new,
        verdict=verdict,
        max_abs=gap.max_abs if gap else None,
        relative=gap.relative if gap else None,
        cause=cause,
        types=(old_type, new_type),
    )


def _shapes(match: Match) -> list[str]:
    shapes = (
        (shape_text(match.before.outputs[i].shape), shape_text(match.after.outputs[j].shape))
        for i, j in output_pairs(match).items()
    )
    return [f"A returns {was} and B {now}." for was, now in dict.fromkeys(shapes) if was != now]


def _in_order(rows: dict[Match, Pair], old: ForwardPass, new: ForwardPass) -> tuple[Pair, ...]:
    """In A's order. A call that only B makes goes before the next one that is paired."""
    firsts = {match.after: match for match in reversed(rows)}
    waiting: list[Pair] = []
    ahead: dict[Match, list[Pair]] = {}
    for call in new.calls:
        if call in firsts:
            ahead[firsts[call]], waiting = waiting, []
        else:
            waiting.append(pair_of(None, call))
    by_old = groups_by(rows, lambda match: match.before)
    ordered = []
    for call in old.calls:
        paired = [row for m in by_old.get(call, ()) for row in (*ahead.get(m, ()), rows[m])]
        ordered += paired or [pair_of(call, None)]
    return tuple(ordered)
