"""`run` in a terminal: each model as `trace` shows it, the optimizers, and then the findings."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from modinspect.names import pattern
from modinspect.render import Display
from modinspect.render.lint_facts import verdict
from modinspect.render.terminal import lint_text, trace_text
from modinspect.render.terminal.page import Block, joined, sentence, title
from modinspect.render.terminal.style import painter
from modinspect.render.terminal.table import Column, table
from modinspect.report.loop import OptimizerInfo, RunReport
from modinspect.text import plural, printable, some

_NAMES_SHOWN = 24
_COLUMNS = (
    Column("group"),
    Column("lr", right=True),
    Column("weight decay", right=True),
    Column("tensors", right=True),
    Column("names", wraps=True),
)


def render(report: RunReport, display: Display) -> str:
    return joined(list(_blocks(report, replace(display, dedupe=True))))


def _blocks(report: RunReport, display: Display) -> Iterator[Block]:
    models = [model for model in report.models if model.totals]
    for model in models:
        yield title(model, display)
        yield from trace_text.blocks(model, display)
    yield from (_optimizer(optimizer, display) for optimizer in report.optimizers)
    for model in models:
        if len(models) > 1 and (model.findings or model.skipped):
            yield sentence(f"In {model.target}", display, "bold")
        yield from lint_text.finding_blocks(model, display)
    if models:
        watched = f"Watched {plural(report.steps, 'step')}."
        yield sentence(f"{watched} {verdict(report)}", display, "bold")


def _optimizer(optimizer: OptimizerInfo, display: Display) -> Block:
    paint = painter(display)
    about = [
        some(optimizer.models),
        plural(optimizer.steps, "step"),
        optimizer.file and f"{optimizer.file}:{optimizer.line}",
    ]
    heading = paint(printable(optimizer.type), "bold")
    rows = [
        (
            str(number),
            _number(group.lr),
            _number(group.weight_decay),
            f"{len(group.names):,}",
            printable(", ".join(group.names) if display.all else _folded(group.names)),
        )
        for number, group in enumerate(optimizer.groups)
    ]
    facts = paint(printable(" · ".join(filter(None, about))), "dim")
    return [f"{heading}  {facts}", *table(_COLUMNS, rows, display)]


def _folded(names: Sequence[str]) -> str:
    """`layers.*.fc.weight ×12` for the same name in every layer."""
    counts = Counter(map(pattern, names))
    folded = (f"{pattern(n)} ×{counts[pattern(n)]}" if counts[pattern(n)] > 2 else n for n in names)
    return some(list(dict.fromkeys(folded)), _NAMES_SHOWN)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"
