"""What the page says of one model, and the data that its script draws."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import to_builtins
from msgspec.structs import astuple, replace

from modinspect.render import model_tables
from modinspect.render.call_tree import CallTree
from modinspect.render.folding import Repeats
from modinspect.render.hierarchy import Hierarchy
from modinspect.render.html.metrics import Metric, metrics
from modinspect.render.html.sheets import Figure, Sheet, ShownFinding
from modinspect.render.lint_facts import by_level, skipped_by_reason, source_code
from modinspect.render.measures import Measure, measures, spelled, uncounted
from modinspect.render.memory_facts import memory_table
from modinspect.render.names import facts, root_class
from modinspect.render.numbers import share
from modinspect.render.view import Names, Number, Row, Table, Tag
from modinspect.report.cost import Phase
from modinspect.report.model import ModelReport
from modinspect.text import plural, size_text


def model_sheet(model: ModelReport, sheet: int, *, judged: bool) -> Sheet:
    """`sheet` is its place on the page, and `judged` is whether rules were checked."""
    verdict = model_verdict(model) if judged else None
    found = f"{len(model.findings) or '?'}" if model.error else f"{len(model.findings):,}"
    tree, measured = Hierarchy(model), measures(model)
    times = [measure.total for measure in measured if measure.unit == "time"]
    sized_by = metrics(model, tree, measured)
    return Sheet(
        kind="model" if model.totals or model.calls else "unread",
        title=model.target,
        facts=facts(model),
        figures=_figures(model, measured)
        + ([Figure("Findings", found, *astuple(verdict))] if verdict else []),
        notes=(*model.notes, *(uncounted(model.cost) if model.cost else ())),
        headlines=model.headlines,
        verdict=verdict,
        data=to_builtins(
            {
                "model": model,
                "root": root_class(model),
                "forward": _call_runs(model, "forward", times),
                "backward": _call_runs(model, "backward", times),
                "metrics": sized_by,
                "sections": model_tables.sections(model, "shown here"),
                "summaries": list(_summaries(model, sized_by)),
                "lists": list(_lists(model)),
                **_hierarchy(tree),
            }
        ),
        error=model.error,
        guess=model.run.guess if model.run else None,
        findings=[ShownFinding(f, source_code(f), sheet) for f in model.findings],
        skipped=skipped_by_reason(model),
    )


def _figures(model: ModelReport, measured: Sequence[Measure]) -> list[Figure]:
    figures = []
    if totals := model.totals:
        groups = plural(len(model.shared), "share group")
        held = plural(len(model.tensors), "tensor")
        disk = "" if model.file_bytes is None else f", {size_text(model.file_bytes)} on disk"
        trained = "" if model.trainable is None else f", {model.trainable:,} trainable"
        figures += [
            Figure("Unique parameters", f"{totals.unique:,}", f"{totals.named:,} named{trained}"),
            Figure("Shared parameters", f"{totals.named - totals.unique:,}", groups),
            Figure("Bytes", size_text(totals.bytes), held + disk),
        ]
    if model.unused_elements:
        detail = "stored, but not used by the model"
        figures.append(Figure("Unused elements", f"{model.unused_elements:,}", detail, "warning"))
    if model.calls:
        figures.append(
            Figure("Calls", f"{len(model.calls):,}", f"{len(model.backward):,} in backward")
        )
    for unit in ("FLOPs", "time"):
        if phases := [spelled(each.whole, unit) for each in measured if each.unit == unit]:
            back = "".join(f"{amount} backward" for amount in phases[1:])
            figures.append(Figure(f"Forward {unit}", phases[0], back))
    if (cost := model.cost) and cost.at_peak:
        step = "in a training step" if cost.at_peak.optimizer else "in inference"
        figures.append(Figure("Peak memory", size_text(cost.peak), step))
        if cost.largest_batch is not None:
            batch, within = cost.largest_batch, f"within {size_text(cost.fit)}"
            figures.append(Figure("Largest batch", f"{batch:,}", within, "" if batch else "error"))
    return figures


def model_verdict(model: ModelReport) -> Tag:
    if model.error:
        return Tag("could not finish", "error")
    levels = by_level(model.findings)
    parts = list(levels.values())
    if model.skipped:
        parts.append(f"{len(model.skipped):,} not checked")
    return Tag(", ".join(parts) or "clean", next(iter(levels), "" if parts else "clean"))


def _summaries(model: ModelReport, sized_by: Sequence[Metric]) -> Iterator[Table]:
    """The tables above that of the tensors."""
    yield model_tables.shared(model.shared)
    by_type: dict[str, Row] = {}
    for metric in (metric for metric in sized_by if metric.whole):
        for kind, n in metric.types:
            row = by_type.setdefault(kind, {"Class": kind} | {m.title: None for m in sized_by})
            row[metric.title] = Number(spelled(n, metric.unit), n, share(n, metric.whole))
    yield Table("By type", list(by_type.values()))
    if model.cost:
        memory = memory_table(model, model.cost)
        yield replace(memory, title=f"{memory.title}: memory")


def _lists(model: ModelReport) -> Iterator[Table]:
    """The tables below it."""
    yield Table("Never ran", [{"Module": Names([fqn], in_tree=True)} for fqn in model.uncalled])
    yield Table(model_tables.UNUSED, [{"Tensor": Names([name])} for name in model.unused or ()])
    yield model_tables.dtypes(model)
    if model.ranks:
        yield model_tables.ranks(model.ranks)


def _call_runs(
    model: ModelReport, phase: Phase, times: Sequence[Sequence[float]]
) -> dict[int, list[Repeats]]:
    """Each call's children in runs of identical ones. The roots are under -1."""
    tree = CallTree(model, phase, by_values=("forward", "backward"), by_time=times, by_weights=True)
    parents = [parent for parent, children in tree.children.items() if children]
    return {-1 if parent is None else parent: tree.runs(parent) for parent in parents}


def _hierarchy(tree: Hierarchy) -> dict[str, Any]:
    ids = {name: id for id, name in enumerate(tree.children)}
    runs = {
        ids[name]: [
            Repeats([ids[children[i]] for i in run.ids], run.period) for run in tree.runs(children)
        ]
        for name, children in tree.children.items()
        if children
    }
    return {
        "places": [{"fqn": name, "type": tree.types.get(name, "")} for name in ids],
        "modules": {-1: [Repeats([0])], **runs},
    }
