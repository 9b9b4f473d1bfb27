from math import inf

from msgspec.structs import replace

from modinspect.facts.losses import LossInput, LossSite, LossValues
from modinspect.names import grouped
from modinspect.rules.rule import Facts, Fault, Faults, rule
from modinspect.text import figure

_BCE, _BCE_OF_LOGITS = "binary_cross_entropy", "binary_cross_entropy_with_logits"
_OF_SIGNS = (
    "soft_margin_loss",
    "hinge_embedding_loss",
    "cosine_embedding_loss",
    "margin_ranking_loss",
)
_NOISY = 0.35  # a GAN's labels may be drawn from 0.7 to 1.3
_REACHES = {"Sigmoid": (0, 1), "Tanh": (-1, 1), "Relu": (0, inf)}


@rule("warning")
def loss_input(
    facts: Facts, found: tuple[LossInput, ...], values: tuple[LossValues, ...] = ()
) -> Faults:
    """A loss is given another kind of prediction or target than it takes.

    `cross_entropy` and `binary_cross_entropy_with_logits` take raw logits: after a softmax, a
    sigmoid or a ReLU the loss has a high floor. `nll_loss` and `kl_div` take a `log_softmax` over
    the classes' axis. The prediction comes first. Targets must lie in the loss's range, and where
    the model's last activation can reach them.

    Soft labels are fine, and so is a target that is meant to learn. `lint` sees a loss that the
    model computes, and `run` also sees one in the script.

    Example:

        class Net(nn.Linear):
            def forward(self, x, labels):
      -         return F.cross_entropy(super().forward(x).softmax(-1), labels)
      +         return F.cross_entropy(super().forward(x), labels)

        model, x = Net(8, 3), (torch.randn(4, 8), torch.tensor([0, 1, 2, 0]))
    """
    for first, *_ in grouped(found, lambda each: (each.site.function, each.site.place, each.given)):
        site = first.site
        given = "raw scores" if first.given == "logits" else f"the result of a {first.given}"
        source = f" from {facts.call_name(site.producer)}" if site.producer else ""
        if first.takes == "logits":
            fix = f"Remove the {first.given}, or apply it only to what the model predicts."
        elif first.given == "logits":
            fix = "Apply log_softmax first" + ", or use cross_entropy." * (
                site.function != "kl_div"
            )
        else:
            fix = f"Use F.{'log_softmax' if first.given == 'softmax' else 'logsigmoid'} instead"
        takes = f"takes {first.takes}, and is given {given}{source}."
        yield _fault(site, takes, f"{fix.rstrip('.')}.")
    told = {(each.site.function, each.site.place) for each in found}
    for each in values:
        # Made-up inputs say nothing of the user's targets.
        words = _of_prediction(each) or (None if facts.seen.synthetic else _of_target(each))
        if words and (each.site.function, each.site.place) not in told:
            fault = _fault(each.site, *words)
            if each.wrong_sum is not None and each.softmax_at:
                fault = replace(fault, place=each.softmax_at, also_at=fault.place)
            yield fault


def _fault(site: LossSite, what: str, fix: str) -> Fault:
    return Fault(
        subjects=(site.producer or site.fqn or "",),
        message=f"{site.function} {what}",
        fix=fix,
        owner=site.fqn or site.producer or "",
        place=site.place,
    )


def _of_prediction(each: LossValues) -> tuple[str, str] | None:
    if each.wrong_sum is not None:
        return (
            f"is given probabilities that sum to {figure(each.wrong_sum)} over the classes, and "
            "not to 1: the softmax ran over another axis.",
            "Give the softmax the classes' axis as its dim.",
        )
    if each.first is None or each.target is None or each.log_target:
        return None
    (low, high), function = each.first, each.site.function
    are_labels = low >= 0 and high <= 1 and (function != _BCE or low == 0 or high == 1)
    are_scores = each.target[0] < -_NOISY or each.target[1] > 1 + _NOISY
    if function == "log_softmax" and (low, high) == (0, 1) and are_scores:
        return (
            "is given labels from 0 to 1 that have no gradient, and is then multiplied by the "
            f"model's scores, {_span(each.target)}: the two are swapped.",
            "Take the log_softmax of the scores, and multiply it by the labels.",
        )
    if function in (_BCE, _BCE_OF_LOGITS, "cross_entropy", "kl_div") and (are_labels or are_scores):
        return (
            f"has its arguments swapped: the first, {_span(each.first)}, has no gradient, and "
            f"the target, {_span(each.target)}, is the model's output.",
            "Pass the prediction first, and the target second.",
        )
    return None


def _of_target(each: LossValues) -> tuple[str, str] | None:
    if each.target is None or each.is_masked:
        return None
    (low, high), function = each.target, each.site.function
    given = f"is given targets {_span(each.target)}"
    if function in _OF_SIGNS:
        fix = "Use -1 and 1, as in 2 * target - 1."
        return (f"takes targets of -1 and 1, and {given}.", fix) if (low, high) == (0, 1) else None
    if function == "kl_div" and each.log_target:
        fix = "Give it the log_softmax of the target."
        return (f"takes log-probabilities, and {given}.", fix) if high > 0.01 else None
    if function in (_BCE_OF_LOGITS, "cross_entropy", "kl_div"):
        slack = _NOISY if function == _BCE_OF_LOGITS else 0.01
        fix = {
            "kl_div": "Give it the softmax of the target, or log_target=True for a log_softmax.",
            "cross_entropy": "Give it class numbers as integers, or probabilities.",
        }.get(function, "Bring the targets into that range, and do not normalise them.")
        is_outside = low < -slack or high > 1 + slack
        return (f"takes targets from 0 to 1, and {given}.", fix) if is_outside else None
    least, most = _REACHES.get(each.activation, (-inf, inf))
    if function != _BCE and (low < least - _NOISY or high > most + _NOISY):
        what = f"{given}, which the {each.activation.lower()} that ends the model cannot reach."
        return what, "Remove that activation, or scale the targets to its range."
    return None


def _span(ends: tuple[float, float]) -> str:
    return f"from {figure(ends[0])} to {figure(ends[1])}"
