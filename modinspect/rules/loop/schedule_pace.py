from itertools import pairwise
from typing import NamedTuple

from modinspect.facts.schedules import Schedule, Shape
from modinspect.report.findings import Severity
from modinspect.rules.rule import Fault, Faults, rule
from modinspect.text import figure, plural


class _Verdict(NamedTuple):
    what: str
    fix: str
    severity: Severity | None = None


@rule("warning")
def schedule_pace(schedules: tuple[Schedule, ...]) -> Faults:
    """A schedule that is stepped faster or slower than it was sized for.

    A copy of the scheduler is taken through the whole run, at the pace that was seen. That shows an
    epoch's schedule stepped each batch, a batch's schedule stepped each epoch, a total that forgets
    accumulation, a warm-up as long as the run, and a rate that is next to zero for most of it.

    Count the schedule's length in the unit in which it is stepped.

    Warm-ups, restarts and a decay that ends with the run are fine. A schedule that is only longer
    or shorter than the run is a note. The run's length must be known: from a trainer, or from
    loops over a `range` and a loader.

    Example:

        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=5)
        for epoch in range(5):
            for batch in range(20):
                optimizer.zero_grad()
                model(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()
      -         scheduler.step()
      +     scheduler.step()
    """
    for each in schedules:
        verdict = _misused(each)
        if not verdict and each.rates and each.shape:
            judge = _stepped_each_step if each.per_step else _stepped_each_epoch
            verdict = judge(each, each.shape) or _spent(each, each.shape)
            verdict = verdict or _out_of_step(each, each.shape)
        if verdict:
            message = f"{each.type} {verdict.what}."
            yield Fault(
                message=message,
                fix=verdict.fix,
                place=each.place,
                severity=verdict.severity,
            )


def _each_epoch(each: Schedule) -> str:
    if each.is_lightnings:
        return 'Return it with "interval": "epoch", or size it in steps.'
    return "Step it once after each epoch, or size it in steps."


def _each_step(each: Schedule) -> str:
    if each.is_lightnings:
        return 'Return it as {"scheduler": scheduler, "interval": "step"}.'
    return "Step it after each step of the optimizer, or size it in epochs."


def _misused(each: Schedule) -> _Verdict | None:
    if each.given is not None:
        what = f"is given {figure(each.given)}, which it takes for the number of the epoch"
        return _Verdict(what, "Call step() with no argument. Only ReduceLROnPlateau takes a score.")
    in_epoch, patience = each.steps_in_epoch or 0, each.patience
    if patience is not None and each.per_step and patience <= min(20, in_epoch / 2):
        what = f"is stepped after every batch, so {patience + 1} noisy batches can cut the rate"
        return _Verdict(what, "Step it once after each epoch, with the validation's score.")
    return None


def _calls(each: Schedule) -> int:
    return each.per_step * (each.total_steps or 0) + each.per_epoch * (each.epochs or 0)


def _is_about(count: int | None, expected: int, each: Schedule) -> bool:
    """An epoch's steps may have been rounded either way."""
    slack = 0.02 * expected + min(0.1 * expected, (each.epochs or 1) * each.batches_per_step)
    return count is not None and abs(count - expected) <= slack


def _stepped_each_step(each: Schedule, shape: Shape) -> _Verdict | None:
    end, total, epochs = shape.ends_at, each.total_steps or 0, each.epochs or 0
    if end is None or shape.restarts:
        return None
    if _is_about(shape.peak_at, _calls(each), each) and _calls(each) <= end <= shape.peak_at + 2:
        what = f"warms up for all {total:,} steps of the run, and would fall at once after them"
        return _Verdict(what, "Give the warm-up's length and the total in the right order.")
    is_one_epoch = end == each.steps_in_epoch != epochs
    if epochs > 1 and end <= epochs + 1 and 4 * end <= _calls(each) and not is_one_epoch:
        what = (
            f"is sized for {plural(end, 'epoch')} and stepped after every batch, so its decay is "
            f"over by step {end // each.per_step + 1:,} of {total:,}"
        )
        return _Verdict(what, _each_epoch(each))
    if each.per_step > 1 and _is_about(end, total, each):
        what = (
            f"is sized for the run's {total:,} steps, and stepped {each.per_step} times in each, "
            f"so its decay is over after {1 / each.per_step:.0%} of the run"
        )
        return _Verdict(what, "Step it once, and only when the optimizer steps.")
    batches = each.batches_per_step
    if batches > each.per_step and _is_about(end, total * batches, each):
        what = (
            f"is sized for about {end:,} batches, but {batches} of them make one step, so the run "
            f"ends after {each.per_step / batches:.0%} of the schedule"
        )
        return _Verdict(what, f"Divide its lengths by the accumulation, {batches}.")
    return None


def _stepped_each_epoch(each: Schedule, shape: Shape) -> _Verdict | None:
    end, calls, total = shape.ends_at or 0, _calls(each), each.total_steps or 0
    sizes = (total, total * each.batches_per_step)
    is_in_steps = any(_is_about(end, size, each) for size in sizes) or end == each.steps_in_epoch
    is_in_steps |= each.type in ("OneCycleLR", "CyclicLR") or end >= 50 * calls >= 250
    pace = f"and stepped once an epoch, {plural(calls, 'time')} in the whole run"
    if is_in_steps and end >= 4 * calls:
        end = next((size for size in sizes if _is_about(end, size, each)), end)
        return _Verdict(f"is sized for about {end:,} steps {pace}", _each_step(each))
    if calls >= 3 and shape.peak_at >= max(15, 3 * calls):
        return _Verdict(f"warms up for {shape.peak_at:,} steps or more {pace}", _each_step(each))
    return None


def _spent(each: Schedule, shape: Shape) -> _Verdict | None:
    total, peak = each.total_steps or 0, max(each.rates.values())
    fix = "Size it for the whole run, in the unit in which it is stepped."
    if max(each.rates) < 0.9 * total:
        return _Verdict(f"raises an error near step {max(each.rates):,} of {total:,}", fix)
    points = list(each.rates.items())
    spans = [(step, rate, later - step) for (step, rate), (later, _) in pairwise(points)]
    if sum(length for _, rate, length in spans if rate < 0) > 0.05 * total:
        first = next(step for step, rate in points if rate < 0)
        return _Verdict(f"makes the rate negative by step {first:,} of {total:,}", fix)
    # Three or four stairs of a tenth are usual where a schedule counts epochs.
    least = peak * (0.9e-3 if each.per_step else 0.9e-4)
    peak_step = max(each.rates, key=each.rates.__getitem__)
    dead = [(step, length) for step, rate, length in spans if rate <= least and step >= peak_step]
    share = sum(length for _, length in dead) / total
    if share < 0.48:
        return None
    what = (
        f"takes the rate from {figure(peak)} to {figure(each.rates[dead[0][0]])} by step "
        f"{dead[0][0]:,} of {total:,}, and it is next to zero for {share:.0%} of the run"
    )
    is_soon = each.per_step and dead[0][0] <= 5 * (each.steps_in_epoch or 0)
    if each.per_step and (each.epochs or 0) > 1 and shape.ends_at is None:
        fix = _each_epoch(each)
    return _Verdict(what, fix, "note" if each.may_stop_early and not is_soon else None)


def _out_of_step(each: Schedule, shape: Shape) -> _Verdict | None:
    """A trial run is short on purpose, and some let a cosine swing."""
    calls, end = _calls(each), shape.ends_at
    fix = f"If that is not meant, size it for the {calls:,} times that it is stepped."
    if shape.rebounds and end and calls >= 1.5 * end and not each.may_stop_early:
        return _Verdict(f"reaches bottom after {end:,} steps, and then climbs again", fix, "note")
    if each.per_step and shape.peak_at >= 2 * calls and max(each.rates.values()) < 0.6 * shape.peak:
        return _Verdict("is still warming up when the run ends", fix, "note")
    if each.per_step and end and end >= 1.8 * calls and not shape.restarts:
        return _Verdict(f"has about {end:,} steps, and the run ends after {calls:,}", fix, "note")
    return None
