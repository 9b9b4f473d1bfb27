"""`run` in a terminal: the verdict and the findings, and then how the training went."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from modinspect.render import Display
from modinspect.render.lint_facts import faults, remarks, verdict
from modinspect.render.run_facts import ROUTINE, Group, Training, reach, sources, trainings
from modinspect.render.terminal import trace_text
from modinspect.render.terminal.call_text import failing_calls
from modinspect.render.terminal.lint_text import finding_block
from modinspect.render.terminal.page import Block, hanging, joined, sentence, sentences, title
from modinspect.render.terminal.sparklines import step_bars
from modinspect.render.terminal.style import cells, painter
from modinspect.render.terminal.table import GAP
from modinspect.render.trends import has_stats
from modinspect.report.loop import RunReport
from modinspect.report.model import ModelReport
from modinspect.text import plural, printable

_NAMES_SHOWN = 24
_FEEDS_SHOWN = 4


def render(report: RunReport, display: Display) -> str:
    return joined(_blocks(report, display))


def _blocks(report: RunReport, display: Display) -> Iterator[Block]:
    models = [model for model in report.models if model.totals]
    if not models:
        yield _reach(report, display)
        return
    # An option that only a tree or a table can obey asks for them.
    in_full = display.all or display.depth is not None or bool(display.filter or display.names)
    yield sentence(f"Watched {plural(report.steps, 'step')}. {verdict(report)}", display, "bold")
    for fault in faults(report):
        yield finding_block(fault, display, name_model=len(models) > 1)
    notes, skips = remarks(report)
    yield sentences(notes, display, "yellow") + sentences(skips, display, "dim")
    yield _reach(report, display)
    yield from (_training(each, display, in_full) for each in trainings(report))
    yield _data(report, display)
    yield _model_lines(models, display)
    for model in models:
        if in_full or has_stats(model):
            yield title(model, display)
            yield from trace_text.blocks(replace(model, notes=()), display)
        elif any(call.error for call in model.calls):
            yield failing_calls(model, display)


def _reach(report: RunReport, display: Display) -> Block:
    paint, found = painter(display), reach(report)
    width = max((len(name) for name, _ in found), default=0) + GAP
    lines = []
    for name, text in found:
        lead = paint(name, "bold") + " " * (width - len(name))
        lines += hanging(lead, text, display, None if name in ROUTINE else "yellow")
    return lines


def _heading(name: str, facts: Sequence[str], display: Display) -> Block:
    lead = painter(display)(printable(name), "bold") + " " * GAP
    return hanging(lead, " · ".join(facts), display, "dim")


def _rows(rows: Sequence[Sequence[str]], display: Display) -> Block:
    """Two aligned cells, which may be painted, and words that wrap beside them."""
    first, second = (max((cells(row[i]) for row in rows), default=0) + GAP for i in (0, 1))
    lines = []
    for name, cell, words in rows:
        lead = "  " + name + " " * (first - cells(name)) + cell + " " * (second - cells(cell))
        lines += hanging(lead, words, display)
    return lines


def _training(training: Training, display: Display, in_full: bool) -> Block:
    paint = painter(display)
    rows = [(each.title, step_bars(each, paint), each.summary) for each in training.series]
    lines = _heading(training.title, training.facts, display) + _rows(rows, display)
    # Without a step there is no history, and only the groups have the rate.
    for number, group in enumerate(training.groups if in_full or not rows else ()):
        lines += _group(number, group, display, in_full)
    return lines


def _group(number: int, group: Group, display: Display, in_full: bool) -> Block:
    settings = [
        group.lr and f"lr {group.lr}",
        group.weight_decay and f"weight decay {group.weight_decay}",
        plural(len(group.names), "tensor"),
    ]
    lines = hanging(f"  group {number}  ", " · ".join(filter(None, settings)), display, "cyan")
    names = group.names if display.all else group.folded
    if not display.all and (more := len(names) - _NAMES_SHOWN) > 0:
        names = [*names[:_NAMES_SHOWN], f"and {more:,} more"]
    return lines + _listed(list(map(printable, names)), display.width) * in_full


def _listed(items: Sequence[str], width: int) -> Block:
    """Indented lines that break only between items."""
    lines: Block = []
    for item in (*(f"{item}," for item in items[:-1]), *items[-1:]):
        if lines and cells(f"{lines[-1]} {item}") <= width:
            lines[-1] += f" {item}"
        else:
            lines.append(f"    {item}")
    return lines


def _data(report: RunReport, display: Display) -> Block:
    lines = []
    for source in sources(report):
        feeds = [[printable(str(cell)) for cell in row.values()] for row in source.rows]
        if len(feeds) > _FEEDS_SHOWN + 1 and not display.all:
            feeds = [*feeds[: _FEEDS_SHOWN - 1], feeds[-1]]  # the last is the label, if any is
        lines += _heading(source.title, list(source.caption), display)
        lines += _rows(feeds, display)
        if more := len(source.rows) - len(feeds):
            lines += hanging("  ", f"and {more:,} more (see --all)", display, "dim")
    return lines


def _model_lines(models: Sequence[ModelReport], display: Display) -> Block:
    lines, longest = [], max(cells(printable(model.target)) for model in models)
    for model in models:
        assert model.totals
        unique, trainable = model.totals.unique, model.trainable
        trained = {unique: "all", 0: "none"}.get(trainable or 0, f"{trainable or 0:,}")
        facts = [
            plural(unique, "parameter") + f", {trained} trainable" * (trainable is not None),
            f"{model.run.mode} mode" if model.run and model.run.mode else "",
        ]
        name = model.target + " " * (longest - cells(printable(model.target)))
        lines += _heading(name, list(filter(None, facts)), display)
    return lines
