"""`diff` as the summary of a pull request."""

from collections.abc import Iterator, Sequence

from modinspect.render import Display, outputs_facts, runs_facts
from modinspect.render.diff_facts import (
    SHOWN_NAMES,
    SHOWN_ROWS,
    split_changes,
    verdict,
    worst_first,
)
from modinspect.render.markdown import code, drawn, joined, table, text
from modinspect.report.changes import Change, DiffReport, Outputs, Pair
from modinspect.report.runs import Runs


def render(report: DiffReport, display: Display) -> str:
    structure, moved = split_changes(report)
    blocks = [
        "## modinspect diff",
        f"{code(report.before)} → {code(report.after)}",
        f"**{text(verdict(report))}**",
        _parameters(*report.parameters) if report.parameters else "",
        *_changes([*structure, *worst_first(moved)], display),
        *(_outputs(report.outputs, display) if report.outputs else ()),
        *(_runs(report.runs) if report.runs else ()),
        "\n".join(f"- Note: {text(note)}" for note in report.notes),
    ]
    return joined(blocks)


def _parameters(before: int, after: int) -> str:
    if before == after:
        return f"Parameters: {after:,}, unchanged."
    share = f", {(after - before) / before:+.1%}" if before else ""
    return f"Parameters: {before:,} → {after:,} ({after - before:+,}{share})."


def _changes(changes: Sequence[Change], display: Display) -> Iterator[str]:
    shown = changes if display.all else changes[:SHOWN_ROWS]
    rows = [(change.kind, _names(change, display), text(change.message)) for change in shown]
    if rows:
        yield table(("Change", "Names", "What"), rows, 3)
    if len(shown) < len(changes):
        yield f"… and {len(changes) - len(shown):,} more."


def _names(change: Change, display: Display) -> str:
    names = [code(name) if name else "(root)" for name in change.names]
    if change.kind == "renamed":
        names = [f"{code(old)} → {code(new)}" for old, new in change.pairs]
    more = 0 if display.all else max(0, len(names) - SHOWN_NAMES)
    return ", ".join(names[: len(names) - more]) + f" and {more:,} more" * bool(more)


def _outputs(outputs: Outputs, display: Display) -> Iterator[str]:
    shown = outputs.calls if display.all else outputs_facts.shown_calls(outputs)
    yield from _pairs("Calls", shown)
    yield from _pairs("Returned", outputs_facts.shown_returned(outputs))
    yield from _pairs("Gradients", outputs_facts.shown_gradients(outputs, everything=display.all))
    yield drawn(outputs_facts.graph_breaks(outputs), "At", "Why")
    yield text(f"{outputs_facts.tally(outputs)} ({outputs_facts.conditions(outputs)})")
    yield text(" ".join(outputs_facts.tried(outputs)))


def _runs(runs: Runs) -> Iterator[str]:
    yield "\n".join(f"- {heading}: {text(told)}" for heading, told in runs_facts.details(runs))
    pairs = enumerate(zip(*runs.losses, strict=False), start=1)
    rows = [(str(step), f"{a:.6g}", f"{b:.6g}") for step, (a, b) in pairs]
    start = max(0, runs.first.step - SHOWN_ROWS // 2) if runs.first else 0
    yield table(("Step", "Loss of A", "Loss of B"), rows[start : start + SHOWN_ROWS], 0)


def _pairs(title: str, pairs: Sequence[Pair]) -> Iterator[str]:
    rows = [
        (code(p.label), text(outputs_facts.size(p)) or "equal", text(p.cause or "")) for p in pairs
    ]
    if rows:
        yield table((title, "Outputs" if title == "Calls" else "Values", "Cause"), rows, 3)
