"""`lint` in a terminal."""

from collections.abc import Iterator

from modinspect.render import Display
from modinspect.render.lint_facts import skipped_by_reason, source_line, subject_line, verdict
from modinspect.render.terminal.page import Block, facts, notes, sentence
from modinspect.render.terminal.style import Style, painter, wrap
from modinspect.report.findings import Finding, Severity
from modinspect.report.model import ModelReport, Report
from modinspect.text import printable, printable_lines

_COLORS: dict[Severity, Style] = {"error": "red", "warning": "yellow", "note": "cyan"}


def render(report: Report, display: Display) -> str:
    blocks = [block for model in report.models for block in _blocks(model, display)]
    blocks.append(sentence(verdict(report), display, "bold"))
    return "\n".join("\n".join(block) + "\n" for block in blocks if block)


def _blocks(model: ModelReport, display: Display) -> Iterator[Block]:
    paint = painter(display)
    about = paint(printable(" · ".join(facts(model))), "dim")
    title = [f"{paint(printable(model.target), 'bold')}  {about}".rstrip()]
    if model.error:
        cause = model.error.partition("\n")[0]
        title += sentence(f"could not be checked: {cause}", display, "red")
    remarks = [
        line
        for reason, rules in skipped_by_reason(model).items()
        for line in sentence(f"skipped ({reason.rstrip('.')}): {', '.join(rules)}", display, "dim")
    ] + notes(model, display)
    if not model.findings:
        yield title + remarks
        return
    yield title
    yield from (_finding(finding, display) for finding in model.findings)
    yield remarks


def _finding(finding: Finding, display: Display) -> Block:
    paint = painter(display)
    label = f"{finding.severity}[{printable(finding.rule)}]"
    lines = sentence(f"{label} {subject_line(finding, display.all)}".rstrip(), display)
    lines[0] = paint(label, _COLORS[finding.severity]) + lines[0].removeprefix(label)
    if finding.file:
        lines.append(paint(f"  at {printable(source_line(finding))}", "dim"))
    for text in filter(None, (finding.message, finding.fix and f"fix: {finding.fix}")):
        lines += [
            f"  {part}" for line in printable_lines(text) for part in wrap(line, display.width - 2)
        ]
    return lines
