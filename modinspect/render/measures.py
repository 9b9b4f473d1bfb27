"""The columns of `--cost` and `--time`: each call's amount, with and without the calls inside."""

from typing import Literal

from msgspec import Struct

from modinspect.render import numbers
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

    def spell(self, amount: float) -> str:
        if self.unit == "time":
            return numbers.seconds(amount)
        return (numbers.flops if self.unit == "FLOPs" else size_text)(round(amount))


def measures(model: ModelReport) -> list[Measure]:
    """Those that the report has."""
    calls, found = model.calls, []

    def recorded(record: str, field: str) -> list[float]:
        return [getattr(getattr(call, record), field, None) or 0 for call in calls]

    for name, title, unit, record, field in _RECORDED:
        if any(getattr(getattr(call, record), field, None) is not None for call in calls):
            total, own = recorded(record, field), recorded(f"self_{record}", field)
            found.append(Measure(name, title, unit, total, own))
    forward = [call.time.forward.duration if call.time else 0 for call in calls]
    backward = [sum(s.duration for s in call.time.backward) if call.time else 0 for call in calls]
    own_forward, own_backward = forward.copy(), backward.copy()
    for call in calls:
        if call.parent is not None:
            # A recomputation runs during its parent's backward.
            begins_rerun = call.recompute and not calls[call.parent].recompute
            (own_backward if begins_rerun else own_forward)[call.parent] -= forward[call.id]
            own_backward[call.parent] -= backward[call.id]
    for name, title, total, own in (
        ("Time", "time", forward, own_forward),
        ("Backward time", "bwd time", backward, own_backward),
    ):
        if any(total):
            found.append(Measure(name, title, "time", total, [max(each, 0) for each in own]))
    return found
