"""What the terminal and the page say of a training, in the same words."""

from collections.abc import Iterable, Sequence
from math import isfinite

from msgspec import Struct

from modinspect.names import grouped, join
from modinspect.render import effects
from modinspect.render.folding import starred
from modinspect.render.lint_facts import source_line
from modinspect.render.numbers import percent
from modinspect.render.view import Row, Table
from modinspect.report.loop import OptimizerInfo, RunReport
from modinspect.report.training import DataSource, Feed, Forecast, Update
from modinspect.text import figure, plural, shape_text, some

ROUTINE = ("Reached", "Files", "Resumed", "Checkpoint")  # the headings that warn of nothing
_SPIKE = 2  # times the larger of the first value and the last


class Point(Struct, frozen=True):
    step: int
    value: float | None  # None where it is not finite
    epoch: int | None = None


class Series(Struct, frozen=True, kw_only=True):
    """A number through the steps. `summary` gives its course in words."""

    title: str
    points: list[Point]
    summary: str
    chance: float | None = None
    from_zero: bool = False


class Group(Struct, frozen=True, kw_only=True):
    """An optimizer's parameter group. `folded` has the same names in fewer words."""

    lr: str | None
    weight_decay: str | None
    names: Sequence[str]
    folded: list[str]


class Training(Struct, frozen=True, kw_only=True):
    """The steps of one optimizer, or of a loop that has none."""

    title: str
    facts: list[str]
    series: list[Series]
    optimizer: OptimizerInfo | None = None
    groups: list[Group] = []


def reach(report: RunReport) -> list[tuple[str, str]]:
    """What the script got to and what it did not, each under its heading."""

    def listed(stages: Iterable[str]) -> str:
        return ", ".join(stages).replace("-", " ")

    found = [("Reached", listed(report.reached))] if report.reached else []
    for stages in grouped(report.not_reached, report.not_reached.get):
        found.append(("Not reached", f"{listed(stages)}: {report.not_reached[stages[0]]}"))
    found += [("Stopped", report.stopped)] if report.stopped else []
    if resume := report.resume:
        how = f", with {' '.join(resume.arguments)}" * bool(resume.arguments)
        lost = f"lost {', '.join(resume.lost)}" if resume.lost else "no state was lost"
        steps = plural(resume.steps, "step")
        found.append(("Resumed", f"from {resume.checkpoint}{how}: {lost} ({steps} compared)"))
    elif "checkpoint" in report.reached and not any(model.error for model in report.models):
        found.append(("Checkpoint", "--resume checks that the training goes on from it unchanged"))
    return found + effects.rows(report.files, report.not_sent, report.ended)


def trainings(report: RunReport) -> list[Training]:
    found = [_training(report, at, optimizer) for at, optimizer in enumerate(report.optimizers)]
    if by_hand := [update for update in report.history if update.optimizer is None]:
        facts = [plural(len(by_hand), "step")]
        found.append(Training(title="No optimizer", facts=facts, series=_history(by_hand)))
    return found


def _training(report: RunReport, at: int, optimizer: OptimizerInfo) -> Training:
    series = _history([update for update in report.history if update.optimizer == at])
    series += [_forecast(each) for each in report.forecast if each.optimizer == at and each.lr]
    facts = [some(optimizer.models, 3), plural(optimizer.steps, "step"), source_line(optimizer)]
    return Training(
        title=optimizer.type,
        facts=list(filter(None, facts)),
        series=series,
        optimizer=optimizer,
        groups=_groups(report, optimizer),
    )


def _history(updates: Sequence[Update]) -> list[Series]:
    found = []
    for title, field in (("loss", "loss"), ("rate", "lr"), ("gradient norm", "grad_norm")):
        values = {step: getattr(update, field) for step, update in enumerate(updates, start=1)}
        if seen := {step: value for step, value in values.items() if value is not None}:
            points = [Point(at, _finite(n), updates[at - 1].epoch) for at, n in seen.items()]
            chance = _finite(updates[points[0].step - 1].chance) if field == "loss" else None
            summary, is_rate = _course(seen, chance), field == "lr"
            found.append(
                Series(
                    title=title, points=points, summary=summary, chance=chance, from_zero=is_rate
                )
            )
    return found


def _course(values: dict[int, float], chance: float | None) -> str:
    """The first value and the last, and anything between them that those two would hide."""
    numbers = list(values.values())
    text = figure(numbers[0]) + ("" if chance is None else f" (chance {figure(chance)})")
    if len(set(map(figure, numbers))) > 1:
        text += f" → {figure(numbers[-1])}"
    elif len(numbers) > 1:
        text += " throughout"
    if broken := [step for step, value in values.items() if not isfinite(value)]:
        return f"{text}, first not finite in step {broken[0]:,}"
    peak = max(values, key=lambda step: abs(values[step]))
    if abs(values[peak]) > _SPIKE * max(abs(numbers[0]), abs(numbers[-1])):
        text += f", peak {figure(values[peak])} in step {peak:,}"
    return text


def _forecast(forecast: Forecast) -> Series:
    points = [Point(*each) for each in zip(forecast.steps, map(_finite, forecast.lr), strict=True)]
    peak = max(points, key=lambda point: point.value or 0)
    course = [figure(forecast.lr[0]), figure(forecast.lr[-1])]
    if peak.value and figure(peak.value) not in course:
        course.insert(1, f"{figure(peak.value)} (step {peak.step:,})")
    length = plural(forecast.total_steps, "step")
    length += f" in {plural(forecast.epochs, 'epoch')}" if forecast.epochs else ""
    summary = f"{' → '.join(course)} over {length}, by {forecast.scheduler}"
    return Series(title="rate forecast", points=points, summary=summary, from_zero=True)


def _finite(number: float | None) -> float | None:
    return number if number is not None and isfinite(number) else None


def _groups(report: RunReport, optimizer: OptimizerInfo) -> list[Group]:
    """A norm has its class beside it, so that weight decay on norms shows."""
    norms = {
        join(model.target if optimizer.models[1:] else "", call.fqn): f" ({call.type})"
        for model in report.models
        for call in model.calls
        if model.target in optimizer.models and "Norm" in call.type
    }
    found = []
    for group in optimizer.groups:
        marks = [norms.get(name.rpartition(".")[0], "") for name in group.names]
        lr, decay = (None if n is None else figure(n) for n in (group.lr, group.weight_decay))
        folded = [label + marks[at] for at, label in starred(group.names, marks)]
        found.append(Group(lr=lr, weight_decay=decay, names=group.names, folded=folded))
    return found


def sources(report: RunReport) -> list[Table]:
    """A table for each loader, of its batches as they reach the model and the loss."""
    return [_source(source) for source in report.data]


def _source(source: DataSource) -> Table:
    length = source.length
    facts = [
        None if length is None else f"{length:,} batch{'es' * (length != 1)}",
        None if source.samples is None else plural(source.samples, "sample"),
        source.order,
        source_line(source),
    ]
    # A scalar beside a batch, such as the number of its tokens, is a setting and not data.
    inputs = [feed for feed in source.inputs if feed.shape] or source.inputs
    feeds = [_feed("input", feed) for feed in inputs]
    feeds += [_feed("label", feed) for feed in dict.fromkeys(source.labels)]
    about = " · ".join(filter(None, facts))
    return Table(f"{source.role.capitalize()} data", feeds, {about: "dim"})


def _feed(kind: str, feed: Feed) -> Row:
    is_float, values = "float" in feed.dtype, []
    if feed.min is not None and feed.max is not None:
        least, most = (figure(n) if is_float else f"{n:,.0f}" for n in (feed.min, feed.max))
        values.append(f"all {least}" if feed.min == feed.max else f"{least} to {most}")
    if is_float and feed.mean is not None and feed.std:
        values.append(f"mean {figure(feed.mean)}, std {figure(feed.std)}")
    if feed.counted is not None:
        values.append(f"{percent(feed.counted)} in the loss")
    name = feed.name or kind
    name += " (label)" * (kind == "label" and "label" not in name)
    shape = shape_text(feed.shape) + f":{feed.dtype}" * (feed.dtype != "float32")
    return {"Tensor": name, "Shape": shape, "Values": ", ".join(values)}
