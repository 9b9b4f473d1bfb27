"""Aligned columns in plain text, in time linear in the rows. No cell is ever cut."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, zip_longest

from msgspec import Struct

from modinspect.render import Display
from modinspect.render.terminal.page import sentence
from modinspect.render.terminal.style import Style, cells, painter, wrap
from modinspect.render.view import Cell, Names, Table
from modinspect.text import printable

GAP = 2
_LEAST_INDENT = 4


class Column(Struct, frozen=True):
    title: str
    right: bool = False
    style: Style | None = None
    wraps: bool = False  # its cells may be broken at spaces, and so hold no paint
    optional: bool = False  # gives way where room is short: to a footnote, or to a long name


def drawn(
    view: Table, display: Display, heading: Callable[[str], str] = str.lower, **special: Column
) -> list[str]:
    """`special` has the columns that need more than a heading, by their titles in the view."""
    if not view.rows:
        return []
    columns = [
        special.get(title) or Column(heading(title), right=view.numeric(title))
        for title in list(view.rows[0])[1:]
    ]
    paint, rows = painter(display), []
    for row in view.rows:
        rows.append(tuple(map(_text, row.values())))
        if isinstance(first := next(iter(row.values())), Names):
            sign, rest = paint(f"  {first.sign} ", "dim"), ("",) * len(columns)
            rows += [(sign + printable(name), *rest) for name in first.names[1:]]
    caption = (line for text, by in view.caption.items() for line in sentence(text, display, by))
    return [*table([Column(view.title), *columns], rows, display), *caption]


def _text(cell: Cell) -> str:
    if cell is None or isinstance(cell, str):
        return printable(cell or "")
    return printable(cell.names[0] if isinstance(cell, Names) else cell.text)


def table(
    columns: Sequence[Column],
    rows: Sequence[tuple[str, ...]],
    display: Display,
    guides: Sequence[str] = (),
) -> list[str]:
    """The lines of a table whose first column holds names. Cells are printable, maybe painted.

    A column with nothing in it is left out. A row of one cell is a remark, and sets no width.
    Where the width is short, a long name takes a line of its own, and the rest of its row goes
    below, after that row's entry in `guides`.
    """
    paint = painter(display)
    # Long tables repeat themselves after the name, so each distinct rest is laid out once.
    numbering: dict[tuple[str, ...], int] = {}
    numbers = [numbering.setdefault(row[1:], len(numbering)) for row in rows]
    rests = numbering.keys() - {()}
    values = [{rest[i] for rest in rests} for i in range(len(columns) - 1)]
    used = [i for i, found in enumerate(values, start=1) if any(found)]
    heading = tuple(paint(column.title, "bold") for column in columns)
    names = [row[0] if len(row) > 1 else "" for row in rows]
    joined = "".join(names)
    name_sizes = list(map(len if joined.isascii() and joined.isprintable() else cells, names))
    widths = {i: max(map(cells, (heading[i], *values[i - 1]))) for i in used}
    name_width = max(cells(heading[0]), max(name_sizes, default=0))

    if _span([name_width, *widths.values()]) > display.width:
        same = [i for i in used if columns[i].optional and len(values[i - 1]) == 1 < len(rows) - 1]
        kept = [0, *(i for i in used if i not in same)]
        if len(kept) < len(columns):
            rows = [tuple(row[i] for i in kept) if len(row) > 1 else row for row in rows]
            facts = ", ".join(f"{columns[i].title} {min(values[i - 1])}" for i in same)
            footnote = [paint(line, "dim") for line in wrap(f"All rows: {facts}", display.width)]
            return table([columns[i] for i in kept], rows, display, guides) + footnote * bool(same)
        return _Narrow(columns, [heading, *rows], display).lines(["", *guides])

    def lay_out(rest: tuple[str, ...], styled: bool = True) -> str:
        line = ""
        for i, width in widths.items():
            column, text = columns[i], rest[i - 1]
            room = " " * (width - cells(text))
            text = paint(text, column.style if styled else None)
            line += " " * GAP + (room + text if column.right else text + room)
        return line.rstrip()

    laid_out = [lay_out(rest) if rest else "" for rest in numbering]
    lines = [
        row[0] + " " * (name_width - size) + rest if (rest := laid_out[number]) else row[0]
        for row, size, number in zip(rows, name_sizes, numbers, strict=True)
    ]
    top = heading[0] + " " * (name_width - cells(heading[0])) + lay_out(heading[1:], styled=False)
    return [top.rstrip(), *lines] if top.strip() else lines


def _span(widths: Sequence[int]) -> int:
    return sum(widths) + GAP * (len(widths) - 1)


class _Narrow:
    """The layout of a table that does not fit.

    The second column is set flush right, so that a long name can use the room that it leaves.
    """

    def __init__(
        self, columns: Sequence[Column], rows: list[tuple[str, ...]], display: Display
    ) -> None:
        self.columns, self.rows, self.paint = columns, rows, painter(display)
        self.cells = cache(cells)
        full = (row for row in rows if len(row) == len(columns))
        sizes = [list(map(self.cells, column)) for column in zip(*full, strict=True)]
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
        widths[0] = max(_LEAST_INDENT - GAP, widths[0] - excess)
        self.starts = [0, *accumulate(width + GAP for width in widths)]

    def lines(self, guides: Sequence[str]) -> list[str]:
        rows = enumerate(zip_longest(self.rows, guides[: len(self.rows)]))
        lines = [line for i, (row, guide) in rows for line in self._draw(row, guide or "", i > 0)]
        return lines if lines[0] else lines[1:]

    def _draw(self, texts: Sequence[str], guide: str, styled: bool) -> list[str]:
        sizes = list(map(self.cells, texts))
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
                if not down and ends[top] and ends[top] + GAP > start:
                    top += 1
                if top + down == len(lines):
                    lines.append(self.paint(guide[: start - 1], "dim"))
                    ends.append(len(guide[: start - 1]))
                painted = self.paint(part, column.style if styled else None)
                lines[top + down] += " " * (start - ends[top + down]) + painted
                ends[top + down] = start + size
        return lines
