"""A tree with columns beside it, in which every row is one line."""

from collections.abc import Sequence
from math import inf
from typing import cast

from msgspec import Struct

from modinspect.render import Display
from modinspect.render.terminal.style import cells, cut, painter
from modinspect.render.terminal.table import GAP, Column

_USUAL_NAME = 28


class Label(Struct, frozen=True, gc=False):
    """A row's guide and name: in full, and without the part that the row above shows."""

    full: str
    short: str
    indent: int


# A label, or a name with only one spelling, and the other cells. A lone string is a remark.
TreeRow = tuple[Label | str, ...]


def tree_table(columns: Sequence[Column], rows: Sequence[TreeRow], display: Display) -> list[str]:
    """Cells are printable, and may be painted. A column with nothing in it is left out.

    A name that is far longer than the others covers its row's optional cells. Beside numbers it is
    cut, and beside text it pushes that to the right.
    """
    paint = painter(display)
    beside = cast("list[tuple[str, ...]]", [row[1:] for row in rows])
    rests = set(beside) - {()}
    heading = tuple(paint(column.title, "bold") for column in columns)
    widths = {
        i: max(map(cells, (heading[i], *found)))
        for i in range(1, len(columns))
        if any(found := {rest[i - 1] for rest in rests})
    }
    room = display.width - sum(width + GAP for width in widths.values())
    names = _spellings([row[0] for row in rows], room, display)
    sizes = [cells(name) for name, row in zip(names, rows, strict=True) if len(row) > 1]
    name_width = max(cells(heading[0]), name_column(sizes, room))
    if columns[1].right and not display.all and display.names != "full":
        names = [
            cut(n, name_width) if len(row) > 1 else n for n, row in zip(names, rows, strict=True)
        ]

    def draw(name: str, rest: Sequence[str], styled: bool = True) -> str:
        line, end, edge = name, cells(name), name_width
        for i, width in widths.items() if rest else ():
            edge += GAP + width
            if text := rest[i - 1]:
                column, size = columns[i], cells(text)
                start = edge - (size if column.right else width)
                if start < end + GAP and column.optional and not display.all:
                    continue
                start = max(start, end + GAP)
                line += " " * (start - end)
                line += paint(text, column.style if styled else None)
                end = start + size
        return line

    drawn = map(draw, names, beside)
    return [draw(heading[0], heading[1:], styled=False), *drawn]


def name_column(sizes: Sequence[int], room: int) -> int:
    """The width of a column of names. Where room is short, the longest tenth may stick out."""
    if not sizes:
        return 0
    ordered = sorted(sizes)
    limit = max(room, ordered[(len(ordered) - 1) * 9 // 10])
    fitting = max(size for size in ordered if size <= limit)
    return fitting if fitting == ordered[-1] else max(fitting, min(limit, _USUAL_NAME))


def least_size(label: Label | str, display: Display) -> int:
    if isinstance(label, str):
        return cells(label)
    return cells(label.full if display.names == "full" else label.short)


def _spellings(labels: Sequence[Label | str], room: int, display: Display) -> list[str]:
    """Names are in full down to the first level at which one would not fit."""
    too_long = (
        label.indent
        for label in labels
        if isinstance(label, Label) and label.full != label.short and cells(label.full) > room
    )
    start = (
        {"short": 0, "full": inf}[display.names] if display.names else min(too_long, default=inf)
    )
    return [
        (label.short if label.indent >= start else label.full)
        if isinstance(label, Label)
        else label
        for label in labels
    ]
