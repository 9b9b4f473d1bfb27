"""What the page says of one model or one comparison, and the data that its script draws."""

from collections import Counter
from typing import Any

from msgspec import Struct, to_builtins

from modinspect.render import numbers
from modinspect.render.call_tree import CallTree
from modinspect.render.folding import Run
from modinspect.render.hierarchy import Hierarchy
from modinspect.render.measures import measures
from modinspect.render.names import root_class
from modinspect.render.terminal.page import facts
from modinspect.report.changes import DiffReport
from modinspect.report.cost import Phase
from modinspect.report.findings import Finding, Skipped
from modinspect.report.model import ModelReport
from modinspect.text import plural, size_text


class Figure(Struct, frozen=True):
    """One number of the headline. `tone` is a CSS class."""

    label: str
    value: str
    detail: str = ""
    tone: str = ""


class Sheet(Struct, frozen=True, kw_only=True):
    title: str
    facts: list[str]
    figures: list[Figure]
    notes: tuple[str, ...]
    data: dict[str, Any]
    explorer: bool = False
    error: str | None = None
    guess: str | None = None
    findings: tuple[Finding, ...] = ()
    skipped: tuple[Skipped, ...] = ()


def change_sheet(report: DiffReport) -> Sheet:
    kinds = Counter(change.kind for change in report.changes)
    total = len(report.changes)
    figures = [Figure("Changes", f"{total:,}", *(("", "warning") if total else ("none", "clean")))]
    return Sheet(
        title=f"{report.before} → {report.after}",
        facts=[],
        figures=figures + [Figure(kind, f"{count:,}") for kind, count in kinds.items()],
        notes=report.notes,
        data=to_builtins(report),
    )


def model_sheet(model: ModelReport, command: str) -> Sheet:
    notes = model.notes
    if model.cost and model.cost.uncounted:
        notes += ("Not counted, for want of a FLOP formula: " + ", ".join(model.cost.uncounted),)
    return Sheet(
        title=model.target,
        facts=facts(model),
        figures=_figures(model) + ([_verdict(model)] if command == "lint" else []),
        notes=notes,
        data=to_builtins(
            {
                "model": model,
                "root": root_class(model),
                "forward": _call_runs(model, "forward"),
                "backward": _call_runs(model, "backward"),
                "measures": measures(model),
                **_hierarchy(model),
            }
        ),
        explorer=bool(model.totals or model.calls),
        error=model.error,
        guess=model.run.guess if model.run else None,
        findings=model.findings,
        skipped=model.skipped,
    )


def _figures(model: ModelReport) -> list[Figure]:
    figures = []
    if totals := model.totals:
        groups = plural(len(model.shared), "share group")
        held = plural(len(model.tensors), "tensor")
        disk = "" if model.file_bytes is None else f", {size_text(model.file_bytes)} on disk"
        figures += [
            Figure("Unique parameters", f"{totals.unique:,}", f"{totals.named:,} named"),
            Figure("Shared parameters", f"{totals.named - totals.unique:,}", groups),
            Figure("Bytes", size_text(totals.bytes), held + disk),
        ]
    if model.calls:
        root = model.calls[0]
        figures.append(
            Figure("Calls", f"{len(model.calls):,}", f"{len(model.backward):,} in backward")
        )
        if flops := root.flops:
            back = "" if flops.backward is None else f"{numbers.flops(flops.backward)} backward"
            figures.append(Figure("Forward FLOPs", numbers.flops(flops.forward), back))
        if time := root.time:
            spent = sum(span.duration for span in time.backward)
            back = f"{numbers.seconds(spent)} backward" if time.backward else ""
            figures.append(Figure("Forward time", numbers.seconds(time.forward.duration), back))
    return figures


def _verdict(model: ModelReport) -> Figure:
    counts: Counter[str] = Counter(finding.severity for finding in model.findings)
    levels = [level for level in ("error", "warning", "note") if counts[level]]
    parts = [plural(counts[level], level) for level in levels]
    if model.error:
        return Figure("Findings", f"{len(model.findings) or '?'}", "could not finish", "error")
    if model.skipped:
        parts.append(f"{len(model.skipped):,} not checked")
    tone = levels[0] if levels else "" if model.skipped else "clean"
    return Figure("Findings", f"{len(model.findings):,}", ", ".join(parts) or "clean", tone)


def _call_runs(model: ModelReport, phase: Phase) -> dict[int, list[Run]]:
    """Each call's children in runs of identical ones. The roots are under -1."""
    tree = CallTree(model, phase)
    parents = [parent for parent, children in tree.children.items() if children]
    return {-1 if parent is None else parent: tree.runs(parent) for parent in parents}


def _hierarchy(model: ModelReport) -> dict[str, Any]:
    tree = Hierarchy(model)
    ids = {name: id for id, name in enumerate(tree.children)}
    runs = {
        ids[name]: [
            Run([ids[children[i]] for i in run.ids], run.period) for run in tree.runs(children)
        ]
        for name, children in tree.children.items()
        if children
    }
    return {
        "places": [{"fqn": name, "type": tree.types.get(name, "")} for name in ids],
        "modules": {-1: [Run([0])], **runs},
    }
