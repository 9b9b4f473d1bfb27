from modinspect.facts import Place
from modinspect.facts.training import Optimizer, Training, Weight
from modinspect.rules.loop.not_in_optimizer import misdirected, names_of
from modinspect.rules.rule import Facts, Fault, Faults, Unchecked, rule

_Verdict = tuple[str, Place | None]  # a key of _WORDS, or else a doubt, or nothing

_LEAST_SHARE_MOVED = 0.25
_WORDS = {
    "cleared": (
        "This line clears the gradients between backward() and step(), so {about} steps without "
        "any and the model does not learn.",
        "Move it to just after step(), under the same condition.",
    ),
    "last-batch": (
        "This line clears the gradients while they are being accumulated, so each step of {about} "
        "uses only its last batch.",
        "Call zero_grad() once for every step, outside the loop that accumulates.",
    ),
    "never-steps": (
        "These parameters get gradients here, but step() is never called on the {about} that holds "
        "them, so they never train.",
        "Call that optimizer's step() after backward().",
    ),
    "not-reached": (
        "The script ran many backward passes and never got to this line, so {about} took no step.",
        "Check the indentation of this line, and any condition around it.",
    ),
    "no-backward": (
        "{about} steps, but no backward pass runs, so there are no gradients to apply.",
        "Call loss.backward() before step().",
    ),
    "unreached": (
        "{about} steps, but the backward pass reaches none of its parameters.",
        "Compute the loss from the model's output, outside no_grad() and without detaching it.",
    ),
    "frozen": (
        "No parameter that {about} holds is trainable, so its steps change nothing.",
        "Call requires_grad_(True) on what is meant to train, and give that to the optimizer.",
    ),
    "zeros": (
        "Every gradient is exactly zero in every step, so nothing learns{by}.",
        "Look for a factor, a mask or a weight of the loss that is zero.",
    ),
    "step-function": (
        "{about} on this line has a slope of zero, so these get only zero gradients and never "
        "learn.",
        "Pass the gradient straight through, as in x + (x.{about}() - x).detach().",
    ),
    "steps-twice": (
        "{about} steps again with no backward pass between, and applies the same gradients twice.",
        "Step once for each backward pass. A GradScaler's step() calls the optimizer's itself.",
    ),
    "empty-steps": (
        "{about} steps again with no backward pass between, and has no gradients to apply.",
        "Step once for each backward pass.",
    ),
    "zero-rate": (
        "The learning rate of {about} is zero in every step seen, and it has no scheduler.",
        "Give it a rate above zero.",
    ),
    "tiny-rate": (
        "The steps of {about} are too small to change any weight.",
        "Raise the learning rate.",
    ),
    "rounding": (
        "Most updates of {about} are lost in rounding: the weights have 16 bits, and fewer than a "
        "quarter of those with a gradient moved.",
        "Keep the weights in float32 and use autocast, or raise the learning rate.",
    ),
}


@rule("error", yields_to=("detached-parameter", "unused-parameter", "non-finite-loss"))
def no_update(training: Training, facts: Facts) -> Faults:
    """Steps that move nothing.

    The finding names the cause: the gradients are cleared between `backward()` and `step()`; an
    optimizer never steps; no backward pass reaches its parameters; nothing that it holds is
    trainable; every gradient is zero, or a whole model's behind a function such as `round`; or its
    rate is zero. A second step on the same gradients is an error too.

    Call `zero_grad()`, `backward()` and `step()` in this order, for every optimizer.

    It is a warning if most updates are rounded away in 16-bit weights, or if `zero_grad()` inside
    an accumulation loses all batches but the last. SAM, LBFGS, a warm-up from zero and steps that a
    GradScaler skips are fine. An optimizer that steps seldom is waited for, up to 50 steps of
    another. If the script would step it later, the rule is skipped.

    Example:

        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
      +     optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
      -     optimizer.zero_grad()
            optimizer.step()
    """
    is_still = not any(weight.nonzero or weight.moved for weight in training.weights)
    if is_still and not training.optimizers and training.zeroed_by:
        yield _fault("zeros", training.zeroed_by[1], "", training.weights, training)
        return
    training.require_updates()
    if why := facts.seen.hidden.get("gradients"):
        yield Unchecked(f"{why}, so only the order of the calls was seen")
    for flat in () if is_still else training.step_functions:
        if flat.weights and not any(weight.nonzero for weight in flat.weights):
            yield _fault("step-function", flat.place, flat.name, flat.weights, training)
    wrong = misdirected(training)
    for each in training.optimizers:
        if each.steps:
            cause, place = _of_stepping(each, training, holds_wrong_tensors=each in wrong)
        else:
            cause, place = _of_idle(each, training)
        if cause in _WORDS:
            yield _fault(cause, place, each.type, each.weights, training)
        elif cause:
            yield Unchecked(f"{each.type} {cause}", model=names_of(each.weights)[0])


def _fault(
    cause: str, place: Place | None, about: str, weights: tuple[Weight, ...], training: Training
) -> Fault:
    (model, names), (message, fix) = names_of(weights), _WORDS[cause]
    zeroed_by = training.zeroed_by
    by = f": {zeroed_by[0]} on this line passes on only zeros" if zeroed_by else ""
    return Fault(
        subjects=names,
        message=message.format(about=about, by=by),
        fix=fix.format(about=about),
        place=place or training.backward_at,
        model=model,
        severity="warning" if cause in ("last-batch", "rounding", "empty-steps") else None,
    )


def _of_stepping(each: Optimizer, training: Training, *, holds_wrong_tensors: bool) -> _Verdict:
    others_train = any("gradients" in other.outcomes for other in training.stepping)
    if len(each.lost_at) >= max(2, each.steps - 1):
        return "last-batch", each.lost_at[-1] or each.stepped_at
    if "gradients" in each.outcomes:
        if again := [place for outcome, place in each.repeats if outcome == "gradients"]:
            return "steps-twice", again[0]
        if len(each.repeats) >= max(2, each.steps // 2):
            return "empty-steps", each.repeats[0][1]
        return _of_unmoved(each), each.place
    if "cleared" in each.outcomes:
        return "cleared", each.cleared_at or each.stepped_at
    if holds_wrong_tensors:
        return "", None
    if "zeros" in each.outcomes and not any(weight.nonzero for weight in training.weights):
        return "zeros", training.zeroed_by and training.zeroed_by[1]
    if others_train or "zeros" in each.outcomes or (each.steps == 1 and training.passes):
        return "had no gradient to apply in these steps", None
    if "frozen" in each.outcomes:
        return "frozen", each.place
    if training.passes:
        return "unreached", training.backward_at
    return "no-backward", each.stepped_at


def _of_unmoved(each: Optimizer) -> str:
    """It had gradients."""
    first, last = (each.rates or [1.0])[0], (each.rates or [1.0])[-1]
    may_warm_up, share = last > first or each.steps == 1, each.share_moved
    if share is not None and share < _LEAST_SHARE_MOVED and last and each.is_torchs:
        return "" if may_warm_up else "rounding"
    if any(weight.moved for weight in each.weights):
        return ""
    if may_warm_up or each.is_scheduled or not each.is_torchs:
        return "moved nothing in these steps, which may be a warm-up"
    return "tiny-rate" if last else "zero-rate"


def _of_idle(each: Optimizer, training: Training) -> _Verdict:
    reached = [weight for weight in each.weights if weight.nonzero]
    weights = each.weights if training.watched else training.weights
    if not (training.stepping or training.passes or any(weight.trainable for weight in weights)):
        return "frozen", each.place
    if not each.awaited or any(weight.moved for weight in reached):
        return "", None
    if not reached or training.overflows or training.cut_short:
        return "was not seen to step", None
    if not each.has_step_line:
        return "never-steps", reached[0].reached_at
    if each.next_step_line and not training.stepping:
        return "not-reached", each.next_step_line
    # It may start later, as a discriminator often does, or after a long attack.
    return "had not yet stepped when the script was stopped", None
