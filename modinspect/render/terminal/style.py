"""Colour, and the room that text takes in a terminal."""

import re
from collections.abc import Callable
from typing import Literal

from modinspect.render import Display

Style = Literal["bold", "dim", "red", "green", "yellow", "blue", "magenta", "cyan"]
Paint = Callable[[str, Style | None], str]

_CODES: dict[Style, int] = {
    "bold": 1,
    "dim": 2,
    "red": 31,
    "green": 32,
    "yellow": 33,
    "blue": 34,
    "magenta": 35,
    "cyan": 36,
}
_PAINT = re.compile("\x1b\\[\\d+m")
_MAYBE_NOT_ONE_CELL = re.compile("[^ -\u02ff\u2010-\u2027\u2190-\u22ff\u2500-\u259f✗✓▲▼]")


def painter(display: Display) -> Paint:
    """`paint(text, style)`, for text that has been through `text.printable`."""
    if display.color:
        return lambda text, style: f"\x1b[{_CODES[style]}m{text}\x1b[0m" if text and style else text
    return lambda text, style: text


def cells(text: str) -> int:
    """The columns that text takes: none for its paint, two for a wide character."""
    if "\x1b" in text:
        text = _PAINT.sub("", text)
    if text.isascii() or not _MAYBE_NOT_ONE_CELL.search(text):
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def cut(text: str, width: int) -> str:
    """Text that ends in `…` if it was wider. Its paint is kept."""
    if cells(text) <= width:
        return text
    room, kept = width - 1, []
    for piece in re.findall(f"{_PAINT.pattern}|.", text):
        room -= (size := cells(piece))
        if room >= 0 or not size:
            kept.append(piece)
    return "".join(kept) + "…"


def wrap(text: str, width: int) -> list[str]:
    """Break at spaces only, so that a name stays whole however long it is."""
    lines: list[list[str]] = []
    room = 0
    for word in text.split(" "):
        size = cells(word)
        if not lines or (word and size > room):
            lines.append([])
            room = width
        lines[-1].append(word)
        room -= size + 1
    return [" ".join(words) for words in lines]
