"""A trace's calls as a tree: what each holds, in order, and which of them are alike."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from statistics import median_low

from modinspect.render.folding import Repeats, runs
from modinspect.render.parameters import CallParameters
from modinspect.render.traits import traits
from modinspect.render.trends import condition, odd_values, slow, stats_in
from modinspect.report.calls import Call
from modinspect.report.cost import Phase
from modinspect.report.model import ModelReport

_LONG = 80  # calls


class CallTree:
    """The calls of one phase. `children[None]` holds the roots.

    Calls outside `only` are left out, but still tell otherwise identical blocks apart. So do values
    that are dead or not finite in the phases of `by_values`, and with those, `outliers` of a trend.
    `by_time` has lists of seconds by call id, in which a slow call is an outlier too.
    """

    def __init__(
        self,
        model: ModelReport,
        phase: Phase,
        only: set[int] | None = None,
        *,
        by_values: Sequence[Phase] = (),
        by_time: Sequence[Sequence[float]] = (),
        by_weights: bool = False,
    ) -> None:
        self.calls, self.phase = model.calls, phase
        self._by_values, self._by_time = by_values, by_time
        self.outliers: dict[int, float] = {}  # filled by `runs`
        order: Iterable[int] = range(len(self.calls)) if phase == "forward" else model.backward
        self.ids = list(order)
        present = set(self.ids)
        self.children: defaultdict[int | None, list[int]] = defaultdict(list)
        for id in self.ids:
            parent = self.calls[id].parent
            while parent is not None and parent not in present:
                parent = self.calls[parent].parent
            self.children[parent].append(id)
        self._only = set(self.ids) if only is None else only
        self._kinds = self._classify(model, by_weights)
        self.ids = [id for id in self.ids if id in self._only]
        self._all_children = {id: ids.copy() for id, ids in self.children.items()}
        # A long tree folds two like blocks too, unless by values: of two, neither is an outlier.
        is_long = len(self.calls) > _LONG and not (by_values or by_time)
        self._pairs = {id for id in self.children if is_long and id is not None}
        for ids in self.children.values():
            ids[:] = [id for id in ids if id in self._only]

    def runs(self, parent: int | None) -> list[Repeats]:
        """The children of a call, with identical ones together."""
        work = self._work_before(parent)
        found = []
        for run in self._runs(self.children[parent], {}):
            # A fold must not hide operators that the caller runs between the repeats.
            found += self._runs(run.ids, work) if any(id in work for id in run.ids[1:]) else [run]
        if self._by_values or self._by_time:
            return [part for run in found for part in self._split(run)]
        return found

    def _split(self, run: Repeats) -> list[Repeats]:
        """Each block that holds an outlier stands alone."""
        odd: dict[int | None, Hashable] = {}
        for lane in run.lanes() if len(run.ids) > 1 else ():
            pending = [lane]
            blocks = [median_low(times[id] for id in lane) for times in self._by_time]
            for like in pending:
                found: dict[int, float] = {}
                for phase in self._by_values:
                    found |= odd_values([stats_in(self.calls[id], phase) for id in like])
                for times, block in zip(self._by_time, blocks, strict=True):
                    found = slow([times[id] for id in like], block) | found
                for at, size in found.items():
                    self.outliers[like[at]], odd[lane[at]] = size, lane[at]
                pending += zip(*(self._all_children.get(id, ()) for id in like), strict=True)
        return self._runs(run.ids, odd) if odd else [run]

    def _runs(self, ids: Sequence[int], work: Mapping[int | None, Hashable]) -> list[Repeats]:
        names = [self.calls[id].fqn for id in ids]
        return runs(ids, names, [(self._kinds[id], work.get(id)) for id in ids], self._pairs)

    def _work_before(self, parent: int | None) -> dict[int | None, tuple[Hashable, ...]]:
        work = defaultdict(list)
        for op in (parent is not None and self.calls[parent].ops) or ():
            if op.phase == self.phase:
                work[op.before].append((op.name, op.inputs, op.outputs, op.parameters))
        return {id: tuple(ops) for id, ops in work.items()}

    def _classify(self, model: ModelReport, by_weights: bool) -> dict[int, int]:
        """A number for each call, equal only where all that is in and under two calls is."""
        held = traits(model, {call.fqn for call in self.calls}, by_weights=by_weights)
        numbers: dict[Hashable, int] = {}
        kinds: dict[int, int] = {}
        for id in sorted(self.ids, reverse=True):
            call = self.calls[id]
            inside = tuple(
                (_relative(self.calls[child].fqn, call), kinds[child], child in self._only)
                for child in self.children.get(id, ())
            )
            state = tuple(condition(stats_in(call, phase)) for phase in self._by_values)
            key = (_facts(call), state, held.get(call.fqn), inside)
            kinds[id] = numbers.setdefault(key, len(numbers))
        return kinds


def absent_from_reversal(model: ModelReport, parameters: CallParameters) -> list[Call] | None:
    """If backward is just forward reversed, the calls without parameters that it passes over."""
    last: dict[int | None, int] = {}
    for id in model.backward:
        call = model.calls[id]
        if call.recompute or last.get(call.parent, id) < id:
            return None
        last[call.parent] = id
    present = set(model.backward)
    absent = [call for call in model.calls if call.id not in present]
    if any(parameters.total[c.id] or parameters.marks[c.id] or c.recompute for c in absent):
        return None
    return absent


def with_ancestors(calls: Sequence[Call], ids: Iterable[int]) -> set[int]:
    found: set[int] = set()
    for start in ids:
        id: int | None = start
        while id is not None and id not in found:
            found.add(id)
            id = calls[id].parent
    return found


def _relative(name: str, call: Call) -> tuple[bool, str]:
    inside = name == call.fqn or name.startswith(call.fqn + ".")
    return inside, name[len(call.fqn) :] if inside else name


def _facts(call: Call) -> Hashable:
    ops = tuple(
        (op.name, op.phase, op.inputs, op.outputs, *(_relative(p, call) for p in op.parameters))
        for op in call.ops or ()
    )
    marks = (call.recompute, call.inferred, call.error)
    return call.type, call.inputs, call.outputs, marks, call.flops, ops, call.collectives
