"""`lint` as a job summary."""

from collections.abc import Iterator

from modinspect.render import Display
from modinspect.render.lint_facts import Fault, faults, skips, source_line, subjects, verdict
from modinspect.render.markdown import code, joined, table, text
from modinspect.report.model import ModelReport, Report

_TITLES = ("Level", "Rule", "Names", "Cause", "Fix")


def render(report: Report, display: Display) -> str:
    blocks = [f"## modinspect {report.command}", f"**{verdict(report)}**"]
    found = faults(report)
    for model in report.models:
        blocks += _blocks(model, [fault for fault in found if fault.models[0] is model], display)
    skipped = [
        f"- {', '.join(code(model.target) for model in models)} skipped "
        f"{', '.join(map(code, rules))}: {_lines(reason)}"
        for (reason, rules), models in skips(report).items()
    ]
    blocks += ["### Skipped", "\n".join(skipped)] if skipped else []
    return joined(blocks)


def _blocks(model: ModelReport, found: list[Fault], display: Display) -> Iterator[str]:
    if not (found or model.error or model.notes):
        return
    yield f"### {code(model.target)}"
    if model.error:
        yield f"**Could not be checked:** {_lines(model.error)}"
    if found:
        yield table(_TITLES, (_row(fault, display) for fault in found), len(_TITLES))
    yield "\n".join(f"- Note: {_lines(note)}" for note in model.notes)


def _row(fault: Fault, display: Display) -> tuple[str, ...]:
    finding = fault.finding
    also = "".join(f" Also in {code(model.target)}." for model in fault.models[1:])
    names, more = subjects(finding, display.all)
    place = f" ({code(source_line(finding))})" if finding.file else ""
    return (
        finding.severity,
        code(finding.rule),
        ", ".join(map(code, names)) + more + place,
        _lines(finding.message) + also,
        _lines(finding.fix),
    )


def _lines(words: str) -> str:
    return text(words.replace("\n", " "))
