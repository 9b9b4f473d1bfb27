"""Runs a step while counting its operators, FLOPs and bytes."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from threading import get_ident
from typing import Any

from msgspec.structs import replace

from modinspect.report.calls import Call
from modinspect.report.cost import Flops, Memory, Phase, StepCost
from modinspect.report.model import ModelReport
from modinspect.runtime.cost.formulas import counter_for, is_heavy
from modinspect.runtime.cost.listing import Listing
from modinspect.runtime.cost.memory import Outputs, Saved
from modinspect.runtime.cost.peak import Follower, Peak
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.storages import storages_of
from modinspect.runtime.recording.operators import (
    Args,
    Kwargs,
    OperatorListener,
    OperatorRan,
    OperatorWatch,
    operator_name,
)
from modinspect.runtime.recording.recomputing import Attribution, Recomputing
from modinspect.runtime.recording.recorder import Frame, Listener
from modinspect.runtime.step import Step
from modinspect.text import some

Sizes = Iterable[tuple[int, int]]  # a call's id, and an amount of its own


class Meter:
    """`run` takes the place of a step's forward and backward. `added_to` completes its report.

    With `peak`, the same step measures the peak too, if the model's outputs let it.
    """

    def __init__(self, *, ops: bool, cost: bool, saved: bool, peak: bool) -> None:
        self._ops, self._cost, self._count_saved, self._follows = ops, cost, saved, peak
        self.peak: Peak | None = None
        self._recomputing = Recomputing()
        self._listing: Listing | None = None
        self._counters: dict[int, Callable[[Args, Kwargs, Any], int | None]] = {}
        self._flops: dict[Phase, list[tuple[Attribution, int]]] = {"forward": [], "backward": []}
        self._uncounted: set[str] = set()
        self._outputs: Sizes = ()
        self._threads = _OtherThreads()
        self._saved: Sizes | None = None

    def run(self, step: Step, inputs: Inputs) -> None:
        prepared, recorder = step.prepare(inputs), step.recorder
        recorder.listeners.append(self._threads)
        after: list[OperatorListener] = [self._count] if self._cost else []
        if self._ops:
            self._listing = Listing(recorder, step.tree, self._recomputing)
            recorder.listeners.append(self._listing)
            after.append(self._listing.ran)
        if follower := Follower(step, prepared) if self._follows else None:
            after.append(follower.memory.ran)
        with OperatorWatch(recorder, after=after, only=self._wants):
            held = [self._forward(step, prepared) if self._cost else step.call(prepared)]
            recorder.listeners.append(self._recomputing)
            if follower and follower.reaches_all_of(held[0]):
                self.peak = follower.finish(held)
            else:
                step.backward(held[0])

    def added_to(self, report: ModelReport) -> ModelReport:
        if fqns := list(self._threads.fqns):
            note = f"Operators on other threads are not seen or counted: those of {some(fqns)}."
            report = replace(report, notes=(*report.notes, note))
        if self._listing is not None:
            ops = self._listing.by_call()
            calls = tuple(replace(call, ops=tuple(ops[call.id])) for call in report.calls)
            report = replace(report, calls=calls)
        # Part of a step would pass for the whole.
        return self._with_cost(report) if self._cost and report.error is None else report

    def _forward(self, step: Step, prepared: Inputs) -> Any:
        outputs, saved = Outputs(), Saved(step.recorder)
        hooks = saved.hooks() if self._count_saved else nullcontext()
        with step.recorder.listening(outputs), hooks:
            output = step.call(prepared)
        state = {each for _, _, tensor in step.tree.tensors() for each in storages_of(tensor)}
        self._outputs = outputs.sizes(state)
        self._saved = saved.sizes(state) if self._count_saved else None
        return output

    def _wants(self, operator: Any) -> bool:
        if heavy := self._cost and is_heavy(operator):
            self._counters[id(operator)] = counter_for(operator)
        return heavy or self._ops or self._follows

    def _count(self, ran: OperatorRan) -> None:
        if ran.frame is not None and (counter := self._counters.get(id(ran.operator))):
            flops = counter(ran.args, ran.kwargs, ran.result)
            if flops is None:
                self._uncounted.add(operator_name(ran.operator))
            else:
                whose = self._recomputing.attribute(ran.frame, ran.phase)
                self._flops[ran.phase].append((whose, flops))

    def _with_cost(self, report: ModelReport) -> ModelReport:
        calls, ran_backward = report.calls, bool(report.run and report.run.backward)
        forward, backward = ([(c.frame.id, n) for c, n in each] for each in self._flops.values())
        flops = _records(Flops, calls, forward, backward if ran_backward else None)
        memory = _records(Memory, calls, self._outputs, self._saved)
        measured = [
            replace(call, self_flops=own_flops, flops=all_flops, self_memory=own, memory=total)
            for call, own_flops, all_flops, own, total in zip(calls, *flops, *memory, strict=True)
        ]
        trained = (t for t in report.tensors if t.trainable and t.has_grad is not False)
        gradients = sum(tensor.bytes or 0 for tensor in trained)
        cost = StepCost(
            weights=report.totals.bytes if report.totals else 0,
            gradients=gradients,
            adam_state=2 * gradients,
            activations=None if self._saved is None else sum(size for _, size in self._saved),
            uncounted=tuple(sorted(self._uncounted)),
        )
        return replace(report, calls=tuple(measured), cost=cost)


class _OtherThreads(Listener):
    """A recorder's listener. A dispatch mode holds only on the thread that entered it."""

    def __init__(self) -> None:
        self._home = get_ident()
        self.fqns: dict[str, None] = {}

    def entered(self, frame: Frame, args: Args, kwargs: Kwargs) -> None:
        if get_ident() != self._home:
            self.fqns[frame.fqn] = None


def _records(
    record: Callable[..., Any], calls: Sequence[Call], *fields: Sizes | None
) -> list[list[Any]]:
    """A record for each call by itself, and one for each with the calls inside."""
    columns = [_added_up(calls, sizes) for sizes in fields]
    return [list(map(record, *lists)) for lists in zip(*columns, strict=True)]


def _added_up(calls: Sequence[Call], sizes: Sizes | None) -> tuple[list[Any], list[Any]]:
    if sizes is None:
        return [None] * len(calls), [None] * len(calls)
    own = [0] * len(calls)
    for call_id, size in sizes:
        own[call_id] += size
    total = own.copy()
    for call in reversed(calls):
        if call.parent is not None:
            total[call.parent] += total[call.id]
    return own, total
