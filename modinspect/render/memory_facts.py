"""What the terminal and the page say of a step's memory, in the same words."""

from msgspec import Struct

from modinspect.names import join
from modinspect.render.names import root_class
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


class MemoryFacts(Struct, frozen=True, kw_only=True):
    """The last of `parts` is the sum of the others."""

    title: str
    parts: dict[str, int | None]
    moment: str | None = None
    fit: str | None = None
    remarks: tuple[str, ...] = ()


def memory_facts(model: ModelReport, cost: StepCost) -> MemoryFacts:
    if (at := cost.at_peak) is None:
        return _kept(cost)
    state = {"adam": "Adam state", "sgd": "SGD momentum"}.get(at.optimizer or "", "")
    names = {"optimizer_state": state, "weight_copies": "copies of weights"}
    where = "" if at.fqn is None else f", in {join(root_class(model), at.fqn)}"
    fit = None
    if cost.largest_batch:
        fit = f"The largest batch within {size_text(cost.fit)} is {cost.largest_batch:,}."
    elif cost.largest_batch == 0:
        fit = f"No batch fits within {size_text(cost.fit)}."
    return MemoryFacts(
        title="Training step" if at.optimizer else "Inference",
        parts={**{names.get(part, part): n for part, n in at.parts.items()}, "peak": cost.peak},
        moment=f"The peak comes in {_PHASES[at.phase]}{where}.",
        fit=fit,
        remarks=(*at.remarks, _LEFT_OUT),
    )


def _kept(cost: StepCost) -> MemoryFacts:
    """Without a measured peak, what a step keeps from forward to backward is a lower bound."""
    parts = {
        "weights": cost.weights,
        "gradients": cost.gradients,
        "Adam state": cost.adam_state,
        "saved activations": cost.activations,
    }
    parts["at least" if cost.activations is None else "total"] = sum(filter(None, parts.values()))
    return MemoryFacts(title="Training step", parts=parts)
