"""`diff --outputs` in a terminal."""

from collections.abc import Iterator, Sequence
from math import log10

from modinspect.render import Display
from modinspect.render import outputs_facts as facts
from modinspect.render.terminal.page import Block, sentence, sentences
from modinspect.render.terminal.style import Style, painter, wrap
from modinspect.render.terminal.table import Column, drawn, table
from modinspect.report.changes import Outputs, Pair
from modinspect.text import printable, printable_lines

_GROWTH_ROWS = 12
_MARKS: dict[str, tuple[str, Style]] = {
    "agrees": ("✓", "green"),
    "differs": ("✗", "red"),
    "inherits": ("↓", "yellow"),
    "harmless": ("~", "dim"),
    "unpaired": ("·", "dim"),
}


def blocks(outputs: Outputs, display: Display) -> Iterator[Block]:
    paint = painter(display)
    yield sentences((facts.conditions(outputs), *facts.tried(outputs)), display, "dim")
    yield _calls(outputs, display)
    if outputs.precision not in facts.EXACT and not display.all and len(outputs.calls) > 1:
        yield _growth(outputs, display)
    if returned := facts.shown_returned(outputs):
        yield [paint("Returned", "bold"), *_rows(returned, display, sizes=True)]
    if outputs.gradients:
        rows = _rows(facts.shown_gradients(outputs, everything=display.all), display)
        count = sentence(facts.gradient_tally(outputs), display, "dim")
        yield [paint("Gradients", "bold"), *rows, *count]
    if outputs.graph_breaks is not None:
        yield drawn(facts.graph_breaks(outputs), display, str) or ["No graph breaks."]


def _calls(outputs: Outputs, display: Display) -> Block:
    shown = outputs.calls if display.all else facts.shown_calls(outputs)
    hint = " --all lists them." * (len(shown) < len(outputs.calls))
    count = sentence(facts.tally(outputs) + hint, display, "dim") if len(outputs.calls) > 1 else []
    return [*_rows(shown, display), *count]


def _rows(pairs: Sequence[Pair], display: Display, *, sizes: bool = False) -> Iterator[str]:
    paint, explained = painter(display), None
    for pair in pairs:
        mark, style = _MARKS[pair.verdict]
        amount = facts.size(pair) if sizes or display.all or pair.verdict != "agrees" else ""
        yield f"{paint(mark, style)} {printable(pair.label)}   {paint(amount, style)}".rstrip()
        if pair.cause:
            lines = ["The same cause."] if pair.cause == explained else printable_lines(pair.cause)
            yield from (f"  {part}" for line in lines for part in wrap(line, display.width - 2))
            explained = pair.cause


def _growth(outputs: Outputs, display: Display) -> Block:
    """The worst call of each stretch of the run. Four cells of a bar are a factor of ten."""
    *inner, last = outputs.calls
    inner = [pair for pair in inner if pair.relative and pair.relative < 1]
    count = min(len(inner), _GROWTH_ROWS - 1)
    stretches = [
        inner[len(inner) * n // count : len(inner) * (n + 1) // count] for n in range(count)
    ]
    worst = [max(stretch, key=lambda pair: pair.relative or 0) for stretch in stretches]
    rows = [
        (printable(pair.label), f"{pair.relative:.1e}", "█" * _bar(pair.relative))
        for pair in (*worst, last)
        if pair.relative
    ]
    columns = [Column("Error by depth"), Column("Relative", right=True), Column("", style="dim")]
    return table(columns, rows, display) if rows else []


def _bar(relative: float) -> int:
    return min(20, max(1, round(4 * (log10(relative) + 4))))
