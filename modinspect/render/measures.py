"""The columns of `--cost` and `--time`: each call's amount, with and without the calls inside."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from modinspect.render import numbers
from modinspect.report.calls import Call
from modinspect.report.cost import StepCost
from modinspect.report.model import ModelReport
from modinspect.text import size_text

Unit = Literal["FLOPs", "bytes", "time"]

_RECORDED: tuple[tuple[str, str, Unit, str, str], ...] = (
    ("FLOPs", "FLOPs", "FLOPs", "flops", "forward"),
    ("Backward FLOPs", "bwd FLOPs", "FLOPs", "flops", "backward"),
    ("Outputs", "output", "bytes", "memory", "output"),
    ("Saved activations", "saved", "bytes", "memory", "saved"),
)


class Measure(Struct, frozen=True):
    """`total` and `own` are indexed by call id. `title` is the name, short enough for a column."""

    name: str
    title: str
    unit: Unit
    total: list[float]
    own: list[float]
    whole: float  # of all the calls


def spelled(amount: float, unit: str) -> str:
    if unit == "time":
        return numbers.seconds(amount)
    return (size_text if unit == "bytes" else numbers.rough)(round(amount))


def measures(model: ModelReport) -> list[Measure]:
    """Those that the report has."""
    calls, found = model.calls, []

    def recorded(record: str, field: str) -> list[float]:
        return [getattr(getattr(call, record), field, None) or 0 for call in calls]

    for name, title, unit, record, field in _RECORDED:
        if any(getattr(getattr(call, record), field, None) is not None for call in calls):
            total, own = recorded(record, field), recorded(f"self_{record}", field)
            found.append(Measure(name, title, unit, total, own, _whole(calls, total)))
    return found + _times(calls)


def uncounted(cost: StepCost) -> list[str]:
    names = ", ".join(cost.uncounted)
    return [f"Not counted, for want of a FLOP formula: {names}"] if names else []


def _times(calls: Sequence[Call]) -> list[Measure]:
    """A recomputation runs during its parent's backward, so all of it is backward time."""
    forward, backward = [0.0] * len(calls), [0.0] * len(calls)
    for call in calls:
        if call.time:
            (backward if call.recompute else forward)[call.id] = call.time.forward.duration
            backward[call.id] += sum(span.duration for span in call.time.backward)
    found = []
    for name, title, total in (("Time", "time", forward), ("Backward time", "bwd time", backward)):
        own = total.copy()
        for call in calls:
            if call.parent is not None:
                own[call.parent] -= total[call.id]
        if any(total):
            own = [max(each, 0) for each in own]
            found.append(Measure(name, title, "time", total, own, _whole(calls, total)))
    return found


def _whole(calls: Sequence[Call], total: Sequence[float]) -> float:
    return sum(total[call.id] for call in calls if call.parent is None)
