"""`diff` in a terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeVar

from modinspect.names import all_ancestors, ancestors
from modinspect.render import Display
from modinspect.render.numbers import plural
from modinspect.render.terminal.page import Block, sentence
from modinspect.render.terminal.style import Style, painter
from modinspect.render.terminal.table import Column, table
from modinspect.report.changes import Change, DiffReport
from modinspect.text import printable

_Row = TypeVar("_Row")

_SHOWN_NAMES = 4
_SHOWN_ROWS = 40
_COLORS: dict[str, Style] = {"added": "green", "removed": "red", "untied": "red"}


def render(report: DiffReport, display: Display) -> str:
    paint = painter(display)
    moved = [change for change in report.changes if change.movement]
    structure = [change for change in report.changes if not change.movement]
    blocks = [
        [paint(printable(f"{report.before} → {report.after}"), "bold")],
        [line for change in _first(structure, display) for line in _change(change, display)]
        + _left_out(structure, "change", display),
        _moved(moved, display),
        _unmoved(report, display) if moved else [],
        [line for note in report.notes for line in sentence(f"note: {note}", display, "yellow")],
        sentence(_verdict(report, structure, moved), display, "bold"),
    ]
    return "\n".join("\n".join(block) + "\n" for block in blocks if block)


def _first(rows: Sequence[_Row], display: Display) -> Sequence[_Row]:
    return rows if display.all else rows[:_SHOWN_ROWS]


def _left_out(rows: Sequence[object], noun: str, display: Display) -> Block:
    if display.all or len(rows) <= _SHOWN_ROWS:
        return []
    return sentence(
        f"… and {plural(len(rows) - _SHOWN_ROWS, f'more {noun}')}: add --all", display, "dim"
    )


def _change(change: Change, display: Display) -> Iterator[str]:
    paint = painter(display)
    kind = paint(f"{change.kind:<11}", _COLORS.get(change.kind, "yellow"))
    yield f"{kind} {printable(change.message)}"
    names = [name or "(root)" for name in change.names]
    if change.kind == "renamed":  # its message has the names, unless all are asked for
        half = len(names) // 2
        pairs = zip(names[:half], names[half:], strict=True)
        names = [f"{old} → {new}" for old, new in pairs] if display.all and half > 1 else []
    if not display.all and len(names) > _SHOWN_NAMES + 1:
        names[_SHOWN_NAMES:] = [f"… and {len(names) - _SHOWN_NAMES:,} more"]
    yield from (" " * 14 + printable(name) for name in names)


def _moved(changes: list[Change], display: Display) -> Block:
    if not changes:
        return []
    rows = [
        (
            printable(" = ".join(change.names)),
            f"{movement.changed:,} of {movement.elements:,}",
            "?" if movement.max_abs is None else f"{movement.max_abs:.3g}",
            "?" if movement.relative is None else f"{movement.relative:.3g}",
        )
        for change in _first(sorted(changes, key=_relative, reverse=True), display)
        if (movement := change.movement)
    ]
    columns = [Column("Values that moved")]
    columns += [Column(title, right=True) for title in ("Elements", "Largest step", "Relative")]
    return table(columns, rows, display) + _left_out(changes, "tensor", display)


def _relative(change: Change) -> float:
    """What left zero or became NaN has no ratio, and goes first."""
    return (change.movement and change.movement.relative) or float("inf")


def _unmoved(report: DiffReport, display: Display) -> Block:
    rows = list(report.unchanged or ())
    if not rows:
        return []
    if not display.all and len(rows) > _SHOWN_ROWS:
        touched = all_ancestors(
            name for change in report.changes if change.kind != "renamed" for name in change.names
        )
        still = Counter(
            next((f"{a}.*" for a in ancestors(name) if a not in touched), name) for name in rows
        )
        rows = [
            f"{name} ({count:,} tensors)" if count > 1 else name for name, count in still.items()
        ]
    title = painter(display)("Did not move at all", "bold")
    return [title, *map(printable, _first(rows, display)), *_left_out(rows, "row", display)]


def _verdict(report: DiffReport, structure: list[Change], moved: list[Change]) -> str:
    count = plural(len(structure), "change") if structure else "No differences"
    if report.unchanged is None:
        return f"{count} in structure. Values were not compared."
    still = len(report.unchanged)
    if not report.changes:
        return f"No differences in structure, or in the values of {plural(still, 'tensor')}."
    names = sum(len(change.names) for change in moved)
    return f"{count} in structure. {plural(names, 'tensor')} moved, and {still:,} did not."
