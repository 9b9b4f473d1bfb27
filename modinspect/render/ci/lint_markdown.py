"""`lint` as a job summary."""

from collections.abc import Iterator

from modinspect.render import Display
from modinspect.render.lint_facts import skipped_by_reason, source_line, subjects, verdict
from modinspect.render.markdown import code, table, text
from modinspect.report.findings import Finding
from modinspect.report.model import ModelReport, Report

_TITLES = ("Level", "Rule", "Names", "Cause", "Fix")


def render(report: Report, display: Display) -> str:
    blocks = ["## modinspect lint", f"**{verdict(report)}**"]
    blocks += [block for model in report.models for block in _blocks(model, display)]
    return "\n".join(block + "\n" for block in blocks if block)


def _blocks(model: ModelReport, display: Display) -> Iterator[str]:
    yield f"### {code(model.target)}"
    if model.error:
        yield f"**Could not be checked:** {_lines(model.error)}"
    if model.findings:
        yield table(_TITLES, (_row(finding, display) for finding in model.findings), len(_TITLES))
    elif not model.error and not model.skipped:
        yield "No findings."
    remarks = [
        f"- Skipped {', '.join(map(code, rules))}: {_lines(reason)}"
        for reason, rules in skipped_by_reason(model).items()
    ]
    yield "\n".join(remarks + [f"- Note: {_lines(note)}" for note in model.notes])


def _row(finding: Finding, display: Display) -> tuple[str, ...]:
    names, more = subjects(finding, display.all)
    place = f" ({code(source_line(finding))})" if finding.file else ""
    return (
        finding.severity,
        code(finding.rule),
        ", ".join(map(code, names)) + more + place,
        _lines(finding.message),
        _lines(finding.fix),
    )


def _lines(words: str) -> str:
    return text(words.replace("\n", " "))
