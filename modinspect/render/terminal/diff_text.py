"""`diff` in a terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeVar

from modinspect.names import all_ancestors, ancestors
from modinspect.render import Display
from modinspect.render.diff_facts import (
    SHOWN_NAMES,
    SHOWN_ROWS,
    amounts,
    names_in,
    split_changes,
    verdict,
    worst_first,
)
from modinspect.render.terminal import outputs_text, runs_text
from modinspect.render.terminal.page import Block, joined, sentence, sentences
from modinspect.render.terminal.style import Style, painter
from modinspect.render.terminal.table import drawn
from modinspect.render.view import Row, Table
from modinspect.report.changes import Change, DiffReport, Movement
from modinspect.text import plural, printable

_Row = TypeVar("_Row")

_COLORS: dict[str, Style] = {"added": "green", "removed": "red", "untied": "red"}


def render(report: DiffReport, display: Display) -> str:
    paint = painter(display)
    structure, moved = split_changes(report)
    blocks = [
        [paint(printable(f"{report.before} → {report.after}"), "bold")],
        [line for change in _first(structure, display) for line in _change(change, display)]
        + _left_out(structure, "change", display),
        _moved(moved, display),
        _unmoved(report, display) if moved else [],
        *(outputs_text.blocks(report.outputs, display) if report.outputs else ()),
        *(runs_text.blocks(report.runs, display) if report.runs else ()),
        sentences((f"note: {note}" for note in report.notes), display, "yellow"),
        sentence(verdict(report), display, "bold"),
    ]
    return joined(blocks)


def _first(rows: Sequence[_Row], display: Display) -> Sequence[_Row]:
    return rows if display.all else rows[:SHOWN_ROWS]


def _left_out(rows: Sequence[object], noun: str, display: Display) -> Block:
    if display.all or len(rows) <= SHOWN_ROWS:
        return []
    return sentence(
        f"… and {plural(len(rows) - SHOWN_ROWS, f'more {noun}')}: add --all", display, "dim"
    )


def _change(change: Change, display: Display) -> Iterator[str]:
    paint = painter(display)
    kind = paint(f"{change.kind:<12}", _COLORS.get(change.kind, "yellow"))
    yield f"{kind}{' ' * (len(change.kind) >= 12)}{printable(change.message)}"
    names = names_in(change)
    if change.kind == "renamed" and not (display.all and len(names) > 1):
        return  # its message has the names
    if not display.all and len(names) > SHOWN_NAMES + 1:
        names[SHOWN_NAMES:] = [f"… and {len(names) - SHOWN_NAMES:,} more"]
    yield from (" " * 14 + printable(name) for name in names)


def _moved(changes: list[Change], display: Display) -> Block:
    rows: list[Row] = [
        {"Tensor": " = ".join(c.names) + _remark(c.movement), **amounts(c.movement, 3)}
        for c in _first(worst_first(changes), display)
        if c.movement
    ]
    lines = drawn(Table("Values that moved", rows), display, str)
    return lines + _left_out(changes, "tensor", display)


def _remark(moved: Movement) -> str:
    if moved.non_finite:
        return f" ({moved.non_finite:,} not finite on one side)"
    return " (transposed)" * moved.transposed


def _unmoved(report: DiffReport, display: Display) -> Block:
    rows = list(report.unchanged or ())
    if not rows:
        return []
    if not display.all and len(rows) > SHOWN_ROWS:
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
