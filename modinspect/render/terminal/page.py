"""The parts that every text report is made of: a title, blocks of lines, and sentences."""

import re
from collections.abc import Callable, Iterable
from itertools import chain

from modinspect.render import Display
from modinspect.render.names import facts
from modinspect.render.terminal.style import Style, cells, painter, wrap
from modinspect.report.model import ModelReport, Report
from modinspect.text import plural, printable

Block = list[str]

_LEAST_ROOM = 24
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")


def page(
    report: Report, display: Display, draw: Callable[[ModelReport, Display], Iterable[Block]]
) -> str:
    """Each model's title and blocks. One that could not be read has only an error, not shown."""
    blocks = (
        block
        for model in report.models
        if model.totals or model.calls
        for block in (
            title(model, display),
            [*chain(*headlines(model, display))],
            *draw(model, display),
        )
    )
    return joined(blocks)


def joined(blocks: Iterable[Block]) -> str:
    return "\n".join("\n".join(block) + "\n" for block in blocks if block)


def sentence(text: str, display: Display, style: Style | None = None) -> Block:
    paint = painter(display)
    first, *rest = wrap(printable(text), display.width)
    lines = [first, *("  " + line for line in wrap(" ".join(rest), display.width - 2) if rest)]
    return [paint(line, style) for line in lines]


def sentences(texts: Iterable[str], display: Display, style: Style | None = None) -> Block:
    return [line for text in texts for line in sentence(text, display, style)]


def hanging(lead: str, text: str, display: Display, style: Style | None = None) -> Block:
    """Text that wraps beside `lead`, which is printable and may be painted."""
    indent = cells(lead)
    if display.width - indent < min(_LEAST_ROOM, len(text)):
        return [lead.rstrip(), *(f"    {line}" for line in _wrapped(text, display, 4, style))]
    first, *rest = _wrapped(text, display, indent, style)
    return [(lead + first).rstrip(), *(" " * indent + line for line in rest)]


def _wrapped(text: str, display: Display, indent: int, style: Style | None) -> Block:
    lines = [line.removesuffix(" ·") for line in wrap(printable(text), display.width - indent)]
    return [painter(display)(line, style) for line in lines]


def hidden(shown: int, total: int, noun: str, display: Display, *, depth: bool = True) -> Block:
    """Says what is left out, and why. `depth` is whether --depth applies to these rows."""
    if shown == total:
        return []
    flags = ["--depth"] * (depth and display.depth is not None) + ["--filter"] * bool(
        display.filter
    )
    text = f"{total - shown:,} of {plural(total, noun)} hidden by {' and '.join(flags)}"
    return sentence(text, display, "dim")


def notes(model: ModelReport, display: Display) -> Block:
    return sentences((f"note: {note}" for note in model.notes), display, "yellow")


def with_command(text: str, display: Display, style: Style | None = None) -> Block:
    """A sentence that ends in options to copy: it breaks only before one, as a shell allows."""
    parts: Block = []
    for word in _SHELL_WORD.findall(printable(text)):
        if word.startswith("--") or not parts:
            parts.append(word)
        else:
            parts[-1] += f" {word}"
    lines = parts[:1]
    for part in parts[1:]:
        if cells(f"{lines[-1]} {part}") + 2 * (part is not parts[-1]) <= display.width:
            lines[-1] += f" {part}"
        else:
            lines[-1:] = [f"{lines[-1]} \\", f"  {part}"]
    return [painter(display)(line, style) for line in lines]


def headlines(model: ModelReport, display: Display) -> list[Block]:
    return [
        (with_command if ": modinspect " in text else sentence)(
            text, display, "dim" if i else "green"
        )
        for i, text in enumerate(model.headlines)
    ]


def title(model: ModelReport, display: Display) -> Block:
    paint = painter(display)
    target, about = printable(model.target), " · ".join(facts(model))
    if len(wrap(f"{target}  {about}", display.width)) > 1:
        return [paint(target, "bold"), *sentence(about, display, "dim")]
    return [f"{paint(target, 'bold')}  {paint(printable(about), 'dim')}".rstrip()]
