"""What the terminal and the page say of a step's memory, in the same words."""

from collections.abc import Mapping

from modinspect.names import join
from modinspect.render.names import root_class
from modinspect.render.numbers import bar
from modinspect.render.view import Caption, Number, Row, Table
from modinspect.report.cost import StepCost
from modinspect.report.model import ModelReport
from modinspect.text import size_text

_PHASES = {
    "forward": "forward",
    "loss": "the loss",
    "backward": "backward",
    "update": "the optimizer's update",
}
_LEFT_OUT = "Left out: the CUDA context, the allocator's slack and most kernels' workspaces."


def memory_table(model: ModelReport, cost: StepCost) -> Table:
    if (at := cost.at_peak) is None:
        return _kept(cost)
    state = {"adam": "Adam state", "sgd": "SGD momentum"}.get(at.optimizer or "", "")
    names = {"optimizer_state": state, "weight_copies": "copies of weights"}
    parts = {names.get(part, part): nbytes for part, nbytes in at.parts.items()}
    where = "" if at.fqn is None else f", in {join(root_class(model), at.fqn)}"
    caption: Caption = {f"The peak comes in {_PHASES[at.phase]}{where}.": None}
    within = f"within {size_text(cost.fit)}"
    if cost.largest_batch:
        caption[f"The largest batch {within} is {cost.largest_batch:,}."] = "bold"
    elif cost.largest_batch == 0:
        caption[f"No batch fits {within}."] = "bold"
    caption |= dict.fromkeys((*at.remarks, _LEFT_OUT), "dim")
    title = "Training step" if at.optimizer else "Inference"
    return Table(title, _rows(parts, "peak", cost.peak or 0), caption)


def _kept(cost: StepCost) -> Table:
    """Without a measured peak, what a step keeps from forward to backward is a lower bound."""
    parts = {
        "weights": cost.weights,
        "gradients": cost.gradients,
        "Adam state": cost.adam_state,
        "saved activations": cost.activations,
    }
    last = "at least" if cost.activations is None else "total"
    return Table("Training step", _rows(parts, last, sum(filter(None, parts.values()))))


def _rows(parts: Mapping[str, int | None], last: str, total: int) -> list[Row]:
    bars = {name: bar(nbytes or 0, total) for name, nbytes in parts.items()}
    return [
        {"Part": name, "Memory": Number(size_text(nbytes), nbytes), "Share": bars.get(name)}
        for name, nbytes in {**parts, last: total}.items()
    ]
