"""What every format says of a comparison, in the same words."""

from collections.abc import Sequence

from modinspect.render import outputs_facts, runs_facts
from modinspect.render.view import Number, Row, number
from modinspect.report.changes import Change, DiffReport, Movement
from modinspect.text import plural

SHOWN_NAMES = 4
SHOWN_ROWS = 40


def verdict(report: DiffReport) -> str:
    """The closing sentences."""
    if report.runs:
        return runs_facts.verdict(report.runs)
    ran = [outputs_facts.verdict(report.outputs)] if report.outputs else []
    return " ".join([_structure_verdict(report)] * report.compared_structure + ran)


def _structure_verdict(report: DiffReport) -> str:
    structure, moved = split_changes(report)
    count = plural(len(structure), "change") if structure else "No differences"
    if report.unchanged is None:
        return f"{count} in structure. Values were not compared."
    still = len(report.unchanged)
    if not structure and not moved:
        return f"No differences in structure, or in the values of {plural(still, 'tensor')}."
    names = sum(len(change.names) for change in moved)
    return f"{count} in structure. {plural(names, 'tensor')} moved, and {still:,} did not."


def split_changes(report: DiffReport) -> tuple[list[Change], list[Change]]:
    """Those of structure, and those of values."""
    structure = [
        c for c in report.changes if not c.movement and c.kind not in ("outputs", "gradients")
    ]
    return structure, [change for change in report.changes if change.movement]


def worst_first(changes: Sequence[Change]) -> list[Change]:
    """What became NaN goes first, and then what left zero, which has no ratio."""

    def size(change: Change) -> tuple[bool, float]:
        moved = change.movement
        return bool(moved and moved.non_finite), (moved and moved.relative) or float("inf")

    return sorted(changes, key=size, reverse=True)


def names_in(change: Change) -> list[str]:
    if change.kind == "renamed":
        return [f"{old} → {new}" for old, new in change.pairs]
    return [name or "(root)" for name in change.names]


def amounts(moved: Movement, digits: int) -> Row:
    """How far a tensor moved."""
    spell = f"{{:.{digits}g}}".format
    sizes = {"Largest step": moved.max_abs, "Relative": moved.relative}
    return {
        "Elements": Number(f"{moved.changed:,} of {moved.elements:,}", moved.changed),
        **{title: number(size, spell) or Number("?", None) for title, size in sizes.items()},
    }
