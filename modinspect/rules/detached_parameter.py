from collections.abc import Iterator

from modinspect.names import grouped, parent, pattern
from modinspect.report.observations import Cause, Cut
from modinspect.rules.facts import Facts
from modinspect.rules.rule import Fault, rule

_FREEZE = "If it is not meant to train, freeze it with requires_grad_(False)."
_WORDS: dict[Cause, tuple[str, str]] = {
    "discarded": (
        "the output of {call} is discarded: no tensor that the model returns is computed from it",
        "Assign the result and use it, as a tensor: numpy, tolist() and a new Parameter drop it.",
    ),
    "detach": (
        "{call} cuts the graph with .detach(), .data or a copy such as torch.tensor(x)",
        "Remove the detach; requires_grad_() after it does not mend the graph.",
    ),
    "no_grad": (
        "{call} runs under torch.no_grad()",
        "Move the call out of the no_grad block.",
    ),
    "checkpoint": (
        "{call} is inside a reentrant checkpoint, none of whose inputs requires grad",
        "Pass use_reentrant=False to checkpoint.",
    ),
    "number": (
        "{call} passes the result through {operator}, which is not differentiable",
        "Keep the value a floating-point tensor, or use a differentiable stand-in.",
    ),
    "not-in-loss": (
        "its result is returned, and the `loss` in the output does not depend on it",
        "Add it to that loss, unless the training loop makes another of it.",
    ),
    "side-loss": (
        "it feeds only a loss that is kept on a module, or returned beside `loss`",
        "Make sure that the training loop adds that to the loss.",
    ),
    "other": (
        "none flows back to {call}, though the output depends on it",
        "Look for detach_(), or for an autograd.Function whose backward returns None.",
    ),
}


@rule("error", needs="gradients")
def detached_parameter(facts: Facts) -> Iterator[Fault]:
    """A trainable parameter that forward reads, and that gets no gradient.

    The layer runs and the loss falls, so nothing looks wrong, but this part keeps its first values.
    The finding names the cause: its output is discarded; `.detach()` cuts the graph, also where
    `requires_grad_()` follows; it runs under `no_grad`; it is in a reentrant checkpoint whose
    inputs need no gradient; or its result passes through something like `argmax` or `.item()`.

    Remove the cut, or freeze what is not meant to train with `requires_grad_(False)`.

    A gradient of exactly zero is still a gradient, as LoRA's A has on the first step. A frozen
    teacher is fine, and so is a probe on detached features whose backbone is frozen or gets its
    gradient elsewhere. It is a note for what feeds only an auxiliary loss, or is returned beside a
    `loss` that leaves it out, since the training loop may use either. So it is in a graph that was
    traced or exported in eval mode.

    Wrong:

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

            def forward(self, x):
                return self.head(self.body(x).detach())

    Right:

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

            def forward(self, x):
                return self.head(self.body(x))
    """
    for cuts in grouped(facts.seen.gradients.cuts, _fault_behind):
        cut = cuts[0]
        cause, fix = _WORDS[cut.cause]
        if cut.cause == "discarded" and not cut.fqn:
            cause = cause.replace("the output of", "the result of {operator} in")
        cause = cause.format(call=facts.call_name(cut.fqn), operator=cut.operator)
        # With its optional arguments, forward may well have used the result.
        unsure = cut.cause == "discarded" and bool(facts.seen.left_out)
        unsure = unsure or cut.cause in ("side-loss", "not-in-loss") or facts.seen.saved_in_eval
        yield Fault(
            subjects=tuple(name for cut in cuts for name in cut.names),
            message=f"Read in forward, but given no gradient: {cause}.",
            fix=f"{fix} {_FREEZE}",
            owner=cut.fqn if cut.cause in ("detach", "number", "other") else parent(cut.fqn),
            severity="note" if unsure else None,
        )


def _fault_behind(cut: Cut) -> tuple[Cause, str]:
    """Where the place of a cut is not known, every layer ahead of it has its own name."""
    return cut.cause, "" if cut.cause == "other" else pattern(cut.fqn)
