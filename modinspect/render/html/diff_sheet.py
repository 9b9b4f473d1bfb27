"""What the page says of a comparison."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec import to_builtins

from modinspect.render import outputs_facts, runs_facts
from modinspect.render.diff_facts import amounts, names_in, split_changes, verdict, worst_first
from modinspect.render.html.sheets import Figure, Sheet
from modinspect.render.numbers import percent, precise
from modinspect.render.run_facts import Training
from modinspect.render.view import Names, Row, Table, Tag, Tone, number
from modinspect.report.changes import DiffReport, Movement, Outputs, Pair
from modinspect.report.runs import Runs
from modinspect.text import plural

_TONES: dict[str, Tone] = {
    "differs": "error",
    "fails": "error",
    "inherits": "warning",
    "agrees": "clean",
}


def diff_sheet(report: DiffReport) -> Sheet:
    if report.runs:
        return _runs_sheet(report, report.runs)
    structure, changes = split_changes(report)
    # A row for each name, as the rest of the report counts a tied tensor under each.
    moved = [_moved(n, c.movement) for c in worst_first(changes) if c.movement for n in c.names]
    rows: list[Row] = [
        {"Kind": Tag(c.kind), "Names": Names(names_in(c)), "Change": c.message} for c in structure
    ]
    tables = [
        *(_output_tables(report.outputs) if report.outputs else ()),
        Table("Changes", rows),
        Table("Values that moved", moved),
        Table("Values that did not move", [{"Tensor": Names([n])} for n in report.unchanged or ()]),
    ]
    figures = []
    if outputs := report.outputs:
        places = sum(pair.verdict == "differs" for pair in outputs.calls)
        detail = f"{plural(places, 'call')} of {len(outputs.calls):,} at fault" if places else ""
        figures.append(_agreement("Outputs", detail, agree=outputs.agree_forward))
        if outputs.gradients:
            detail = outputs_facts.gradient_tally(outputs)
            figures.append(_agreement("Gradients", detail, agree=not outputs.gradients.first))
    if report.compared_structure:
        kinds = Counter(change.kind for change in structure)
        detail = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
        tone: Tone = "warning" if structure else ""
        figures.append(Figure("Changes in structure", f"{len(structure):,}", detail, tone))
    if report.unchanged is not None:
        detail = f"{len(report.unchanged):,} did not"
        figures.append(
            Figure("Tensors that moved", f"{len(moved):,}", detail, "warning" if moved else "")
        )
    elif not outputs:
        figures.append(Figure("Values", "not compared", "add --values"))
    if report.parameters:
        before, after = report.parameters
        detail = "as before" if before == after else f"{after - before:+,} from {before:,}"
        figures.append(Figure("Parameters", f"{after:,}", detail))
    return Sheet(
        kind="diff",
        title=f"{report.before} → {report.after}",
        facts=[f"{outputs.mode} mode", outputs.precision, outputs_facts.tolerance(outputs)]
        if outputs
        else [],
        guess=outputs.guess if outputs else None,
        figures=figures,
        notes=report.notes,
        data=to_builtins({"tables": tables, "points": _points(outputs.calls if outputs else ())}),
    )


def _moved(name: str, moved: Movement) -> Row:
    return {
        "Tensor": Names([name]),
        "Not finite": Tag(f"{moved.non_finite:,}", "error") if moved.non_finite else None,
        **amounts(moved, 4),
        "How": Tag("transposed") if moved.transposed else None,
    }


def _output_tables(outputs: Outputs) -> Iterator[Table]:
    yield _pairs("Where they part", (pair for pair in outputs.calls if pair.verdict == "differs"))
    yield _pairs("Returned tensors", outputs.returned)
    first = outputs_facts.shown_gradients(outputs, everything=False)
    yield _pairs("Where the gradients part", first)
    trials: list[Row] = [
        {"Verdict": _tag(t.verdict), "Purpose": t.purpose, "Shapes": Names([t.inputs])}
        for t in outputs.trials
    ]
    yield Table("Inputs that were tried", trials)
    yield outputs_facts.graph_breaks(outputs, every_name=True)
    yield _pairs("Gradients", outputs.gradients.tensors if outputs.gradients else ())
    yield _pairs("Calls, in the order in which they end", outputs.calls)


def _pairs(title: str, pairs: Iterable[Pair]) -> Table:
    rows: list[Row] = [
        {
            "Verdict": _tag(pair.verdict),
            "A": None if pair.before is None else Names([pair.before or "(root)"]),
            "B": None if pair.after is None else Names([pair.after or "(root)"]),
            "Largest difference": number(pair.max_abs, precise),
            "Relative": number(pair.relative, precise),
            "Top-1 the same": number(used.top1, percent) if (used := pair.fidelity) else None,
            "KL divergence": number(used.divergence, precise) if used else None,
            "Cosine": number(used.cosine, str) if used else None,
            "Cause": pair.cause,
        }
        for pair in pairs
    ]
    return Table(title, rows)


def _tag(verdict: str) -> Tag:
    return Tag(verdict, _TONES.get(verdict, ""))


def _points(calls: Iterable[Pair]) -> list[dict[str, object]]:
    """For the plot. A pair that cannot be measured has no value."""
    return [
        {
            "name": f"{pair.before or '(root)'} ↔ {pair.after or '(root)'}",
            "value": 0 if pair.relative is None and pair.verdict == "agrees" else pair.relative,
            "marked": pair.verdict == "differs",
            "query": pair.before,
        }
        for pair in calls
        if pair.verdict != "unpaired"
    ]


def _runs_sheet(report: DiffReport, runs: Runs) -> Sheet:
    both = Training(title="", facts=[], series=runs_facts.losses(runs))
    return Sheet(
        kind="run",
        title=f"{report.before} → {report.after}",
        figures=[],
        notes=report.notes,
        reach=runs_facts.details(runs),
        data=to_builtins({"trainings": [both], "sources": []}),
    )


def _agreement(label: str, detail: str, *, agree: bool) -> Figure:
    return Figure(label, "agree" if agree else "differ", detail, "clean" if agree else "error")


def diff_verdict(report: DiffReport) -> Tag:
    if report.runs:
        return Tag(verdict(report), "error" if report.differs else "clean")
    if report.outputs and not report.outputs.agree:
        return Tag(verdict(report), "error")
    if report.differs:
        return Tag(verdict(report), "warning")
    return Tag(verdict(report), "clean" if report.compared_values or report.outputs else "")
