"""`diff --outputs` in a terminal."""

from collections.abc import Iterator, Sequence
from math import log10

from modinspect.names import grouped
from modinspect.render import Display
from modinspect.render.terminal.page import Block, sentence
from modinspect.render.terminal.style import Style, painter, wrap
from modinspect.render.terminal.table import Column, table
from modinspect.report.changes import Outputs, Pair
from modinspect.text import plural, printable

_BEFORE_THE_FIRST = 3  # rows that agree, shown above the first that does not
_SHOWN_CAUSES = 5
_GROWTH_ROWS = 12
_EXACT = ("float32", "float64")
_MARKS: dict[str, tuple[str, Style]] = {
    "agrees": ("✓", "green"),
    "differs": ("✗", "red"),
    "inherits": ("↓", "yellow"),
    "harmless": ("~", "dim"),
    "unpaired": ("·", "dim"),
}


def blocks(outputs: Outputs, display: Display) -> Iterator[Block]:
    yield sentence(conditions(outputs), display, "dim")
    yield _calls(outputs, display)
    if outputs.precision not in _EXACT and not display.all:
        yield _growth(outputs, display)
    if len(outputs.returned) > 1:
        title = painter(display)("Returned", "bold")
        yield [title, *_rows(outputs.returned, display)]


def conditions(outputs: Outputs) -> str:
    atol = "" if outputs.atol is None else f"atol {outputs.atol:g}, "
    inputs = f" · guessed {outputs.guess}" if outputs.guess else ""
    return f"{outputs.mode} mode · {outputs.precision} · {atol}rtol {outputs.rtol:g}{inputs}"


def verdict(outputs: Outputs) -> str:
    sizes = [pair.max_abs for pair in outputs.returned if pair.verdict != "unpaired"]
    largest = None if None in sizes else max(filter(None, sizes), default=0)
    if outputs.agree:
        return (
            f"The outputs agree to within {largest:.2g}." if largest else "The outputs are equal."
        )
    size = f" by up to {largest:.2g}" if largest else ""
    first = outputs.first_difference
    return f"The outputs differ{size}. The models first part at {first.label}."


def shown_calls(outputs: Outputs) -> list[Pair]:
    """The calls that make a difference, and the few that lead up to the first of them."""
    makers = [pair for pair in outputs.calls if pair.verdict == "differs"]
    makers = [calls[0] for calls in grouped(makers, lambda pair: pair.label)]
    if not makers:
        return []
    earlier = [p for p in outputs.calls[: outputs.calls.index(makers[0])] if p.verdict == "agrees"]
    return [*earlier[-_BEFORE_THE_FIRST:], *makers[:_SHOWN_CAUSES]]


def tally(outputs: Outputs) -> str:
    calls = outputs.calls
    counts = {
        "agree": sum(pair.verdict == "agrees" for pair in calls),
        "make a difference": sum(pair.verdict == "differs" for pair in calls),
        "inherit one": sum(pair.verdict == "inherits" for pair in calls),
        "differ harmlessly": sum(pair.verdict == "harmless" for pair in calls),
    }
    alone = {"A": sum(p.after is None for p in calls), "B": sum(p.before is None for p in calls)}
    parts = [f"{count:,} {_agreeing(what, count)}" for what, count in counts.items() if count]
    text = f"{plural(sum(counts.values()), 'pair')} of calls: {', '.join(parts)}."
    return text + "".join(f" {plural(n, 'call')} only in {side}." for side, n in alone.items() if n)


def size(pair: Pair) -> str:
    if pair.verdict == "unpaired":
        return f"only in {'A' if pair.after is None else 'B'}"
    amount = "" if pair.max_abs is None else f" by {pair.max_abs:.2g}"
    if pair.verdict == "agrees":
        return f"within {pair.max_abs:.2g}" if pair.max_abs else ""
    remark = {"inherits": ", inherited", "harmless": ", to no effect"}.get(pair.verdict, "")
    return f"differs{amount}{remark}"


def _agreeing(phrase: str, count: int) -> str:
    verb, space, rest = phrase.partition(" ")
    return f"{verb}s{space}{rest}" if count == 1 else phrase


def _calls(outputs: Outputs, display: Display) -> Block:
    shown = outputs.calls if display.all else shown_calls(outputs)
    hint = " --all lists them." * (len(shown) < len(outputs.calls))
    return [*_rows(shown, display), *sentence(tally(outputs) + hint, display, "dim")]


def _rows(pairs: Sequence[Pair], display: Display) -> Iterator[str]:
    paint, explained = painter(display), None
    for pair in pairs:
        mark, style = _MARKS[pair.verdict]
        amount = size(pair) if display.all or pair.verdict != "agrees" else ""
        yield f"{paint(mark, style)} {printable(pair.label)}   {paint(amount, style)}".rstrip()
        if pair.cause:
            cause = "The same cause." if pair.cause == explained else printable(pair.cause)
            yield from (f"  {line}" for line in wrap(cause, display.width - 2))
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
