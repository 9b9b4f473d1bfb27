from msgspec.structs import replace

from modinspect.facts.gradients import Cause, Cut, Gradients
from modinspect.facts.training import Training
from modinspect.names import grouped, parent, pattern
from modinspect.rules.model.idle import idle_notes, meant_to_train
from modinspect.rules.rule import Facts, Fault, Faults, Unchecked, rule

_FREEZE = "If it is not meant to train, freeze it with requires_grad_(False)."
_DISCARDED = "is discarded: no tensor that the model returns is computed from it"
_OFTEN_MEANT = ("side-loss", "not-in-loss", "spare-output", "decision", "library")
_WORDS: dict[Cause, tuple[str, str]] = {
    "discarded": (
        "the output of {call} " + _DISCARDED,
        "Assign the result and use it, as a tensor: numpy, tolist() and a new Parameter drop it.",
    ),
    "spare-output": (
        "it feeds only an output of {call} that the caller leaves aside for another result",
        "Use that output, or remove the layers that only it needs.",
    ),
    "decision": (
        "the model returns a choice or a sample, which {call} makes with {operator}",
        "If training goes through another method, check that one with --method.",
    ),
    "detach": (
        "{call} cuts the graph with .detach(), .data or a copy such as torch.tensor(x)",
        "Remove the detach; requires_grad_() after it does not mend the graph.",
    ),
    "no_grad": (
        "{call} runs under torch.no_grad()",
        "Move the call out of the no_grad block.",
    ),
    "sample": (
        "{call} draws with a distribution's sample(), which passes no gradient back",
        "Use rsample() where the distribution has one, or add its log_prob() to the loss.",
    ),
    "library": (
        "the library's own code for {call} runs it under torch.no_grad(), probably on purpose",
        "See how that library means it to be trained.",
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


@rule("error", reads=("parameters",))
def detached_parameter(
    facts: Facts, gradients: Gradients, training: Training | None = None
) -> Faults:
    """A trainable parameter that forward reads, and that gets no gradient.

    The loss falls, but this part keeps its first values. The finding names the cause: a discarded
    output, `.detach()`, `no_grad`, `sample()`, a reentrant checkpoint whose inputs need no
    gradient, or something like `argmax` or `.item()`.

    Remove the cut, or freeze what is not meant to train with `requires_grad_(False)`.

    A gradient of exactly zero counts, as LoRA's A has at first. A loss that is cut off is an error,
    even if the logits beside it have gradients. It is a note where the loop [may use the result
    after all](how-lint-works.md#errors-need-proof), as with an auxiliary loss.

    Example:

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

            def forward(self, x):
      -         return self.head(self.body(x).detach())
      +         return self.head(self.body(x))
    """
    seen, idle = facts.seen, gradients.idle
    every = [
        replace(c, names=tuple(meant_to_train(facts, c.names, training))) for c in gradients.cuts
    ]
    yield from idle_notes(facts, gradients, (name for cut in every for name in cut.names))
    left = (replace(cut, names=tuple(n for n in cut.names if n not in idle)) for cut in every)
    for cuts in grouped((cut for cut in left if cut.names), _fault_behind):
        cut = cuts[0]
        cause, fix = _words(facts, cut)
        fqn, is_proved = cut.fqn or "", seen.watched and cut.cause == "not-in-loss"
        unsure = (cut.cause in _OFTEN_MEANT and not is_proved) or seen.saved_in_eval
        yield Fault(
            subjects=tuple(name for cut in cuts for name in cut.names),
            message=f"Read in forward, but given no gradient: {cause}.",
            fix=f"{fix} {_FREEZE}",
            owner=fqn if cut.cause in ("detach", "number", "other") else parent(fqn),
            place=cut.place if seen.watched else None,
            also_at=cut.place,
            severity="note" if unsure else None,
        )
    if loss := gradients.cut_off_loss:
        cause, fix = _words(facts, loss.cut)
        doubt = "" if loss.sure else " That is fine if the number is a metric, and not the loss."
        yield Fault(
            subjects=loss.cut.names,
            message=f"The loss that forward returns gives no gradient: {cause}.{doubt}",
            fix=fix,
            owner=loss.cut.fqn or "",
            severity=None if loss.sure else "warning",
        )
    if seen.loss_left_out:
        yield Unchecked("the loss never ran, as the guess had no targets for it; give the inputs")


def _words(facts: Facts, cut: Cut) -> tuple[str, str]:
    cause, fix = _WORDS[cut.cause]
    if cut.cause == "discarded" and not cut.fqn:
        cause = "the result of {operator} in {call} " + _DISCARDED
    if cut.cause == "not-in-loss" and facts.seen.watched:
        cause, fix = (
            "its result is returned, and the script's loss does not depend on it",
            "Add it to the loss.",
        )
    call = "this line" if cut.fqn is None else facts.call_name(cut.fqn)
    operator = cut.operator.replace("aten._local_scalar_dense", ".item()")
    return cause.format(call=call, operator=operator), fix


def _fault_behind(cut: Cut) -> tuple[Cause, str]:
    """Where the place of a cut is not known, every layer ahead of it has its own name."""
    return cut.cause, "" if cut.cause == "other" else pattern(cut.fqn or "")
