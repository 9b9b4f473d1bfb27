"""Aligned columns in plain text, in time linear in the rows. No cell is ever cut."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from msgspec import Struct

from modinspect.render import Display
from modinspect.render.style import Style, cells, painter, wrap

_GAP = 2
_LEAST_INDENT = 4


class Column(Struct, frozen=True):
    title: str
    right: bool = False
    style: Style | None = None
    wraps: bool = False  # its cells may be broken at spaces, and so hold no paint
    optional: bool = False  # may give way to a footnote, if all its cells are the same


def table(
    columns: Sequence[Column],
    rows: Sequence[Sequence[str]],
    display: Display,
    guides: Sequence[str] = (),
) -> list[str]:
    """The lines of a table whose first column holds names. Cells are printable, maybe painted.

    A column with nothing in it is left out. A row of one cell is a remark, and sets no width.
    Where the width is short, a long name takes a line of its own, and the rest of its row goes
    below, after that row's entry in `guides`.
    """
    paint = painter(display)
    full = [row for row in rows if len(row) > 1]
    used = [i for i in range(len(columns)) if i == 0 or any(row[i] for row in full)]
    kept = [columns[i] for i in used]
    texts = [[paint(columns[i].title, "bold"), *(row[i] for row in full)] for i in used]
    sizes = [list(map(cells, column)) for column in texts]
    widths = [max(column) for column in sizes]
    same = [i for i in used if columns[i].optional and len({row[i] for row in full}) == 1]
    if same and len(full) > 2 and _span(widths) > display.width:
        others = [i for i in used if i not in same]
        rows = [[row[i] for i in others] if len(row) > 1 else row for row in rows]
        footnote = "All rows: " + ", ".join(f"{columns[i].title} {full[0][i]}" for i in same)
        return [*table([columns[i] for i in others], rows, display, guides), paint(footnote, "dim")]
    if _span(widths) <= display.width:
        padded = [
            _pad_column(*parts, display) for parts in zip(kept, texts, sizes, widths, strict=True)
        ]
        drawn: Iterator[list[str]] = (
            [(" " * _GAP).join(row).rstrip()] for row in zip(*padded, strict=True)
        )
    else:
        narrow = _Narrow(kept, sizes, display)
        below = ["", *(guides[i] if guides else "" for i, row in enumerate(rows) if len(row) > 1)]
        drawn = map(narrow.draw, zip(*texts, strict=True), zip(*sizes, strict=True), below)
    heading = next(drawn)
    lines = heading if any(column.title for column in kept) else []
    for row in rows:
        lines += next(drawn) if len(row) > 1 else row
    return lines


def _span(widths: Sequence[int]) -> int:
    return sum(widths) + _GAP * (len(widths) - 1)


def _pad_column(
    column: Column, texts: list[str], sizes: list[int], width: int, display: Display
) -> list[str]:
    if column.style and display.color:
        paint = painter(display)
        texts = [texts[0], *(paint(text, column.style) for text in texts[1:])]
    if column.right:
        return [" " * (width - size) + text for text, size in zip(texts, sizes, strict=True)]
    return [text + " " * (width - size) for text, size in zip(texts, sizes, strict=True)]


class _Narrow:
    """The layout of a table that does not fit.

    The second column is set flush right, so that a long name can use the room that it leaves.
    """

    def __init__(self, columns: list[Column], sizes: list[list[int]], display: Display) -> None:
        self.columns, self.paint = columns, painter(display)
        self.widths = widths = [max(column) for column in sizes]
        self.right = [c.right or (i == 1 and not c.wraps) for i, c in enumerate(columns)]
        if len(columns) > 1 and self.right[1]:
            widths[0] = max(map(sum, zip(sizes[0], sizes[1], strict=True))) - widths[1]
        for i, column in enumerate(columns):
            if column.wraps:
                usual = sorted(sizes[i])[len(sizes[i]) * 4 // 5]
                least = max(min(usual, display.width // 3), sizes[i][0])
                widths[i] = max(least, widths[i] - max(0, _span(widths) - display.width))
        excess = max(0, _span(widths) - display.width)
        widths[0] = max(_LEAST_INDENT - _GAP, widths[0] - excess)
        self.starts = [0, *accumulate(width + _GAP for width in widths)]

    def draw(self, texts: Sequence[str], sizes: Sequence[int], guide: str) -> list[str]:
        lines, ends = [texts[0]], [sizes[0]]
        top = 0
        for i in range(1, len(texts)):
            if not texts[i]:
                continue
            column, width = self.columns[i], self.widths[i]
            parts = wrap(texts[i], width) if column.wraps and sizes[i] > width else [texts[i]]
            for down, part in enumerate(parts):
                size = cells(part) if len(parts) > 1 else sizes[i]
                start = self.starts[i] + (width - size if self.right[i] else 0)
                if not down and ends[top] and ends[top] + _GAP > start:
                    top += 1
                if top + down == len(lines):
                    lines.append(self.paint(guide[: start - 1], "dim"))
                    ends.append(len(guide[: start - 1]))
                painted = self.paint(part, column.style) if column.style else part
                lines[top + down] += " " * (start - ends[top + down]) + painted
                ends[top + down] = start + size
        return lines
