"""`lint` in a terminal."""

from collections import defaultdict
from collections.abc import Sequence

from modinspect.names import grouped
from modinspect.render import Display
from modinspect.render.lint_facts import (
    Fault,
    faults,
    remarks,
    skips,
    source_code,
    source_line,
    subject_line,
    verdict,
)
from modinspect.render.terminal.page import (
    Block,
    hanging,
    headlines,
    joined,
    notes,
    sentence,
    sentences,
    title,
)
from modinspect.render.terminal.style import Style, cut, painter, wrap
from modinspect.report.findings import Severity
from modinspect.report.model import ModelReport, Report
from modinspect.text import plural, printable, printable_lines, some

_NAMED = 3
_COLORS: dict[Severity, Style] = {"error": "red", "warning": "yellow", "note": "cyan"}


def render(report: Report, display: Display) -> str:
    """One model gets its title in any case. Of several, only those with something to say do."""
    if len(report.models) == 1 or display.all:
        blocks = [block for model in report.models for block in _alone(model, display)]
        return joined([*blocks, sentence(verdict(report), display, "bold")])
    found = faults(report)
    blocks = []
    for model in report.models:
        own = [fault for fault in found if fault.models[0] is model]
        if own or model.error:
            blocks += [_title(model, display), *(finding_block(fault, display) for fault in own)]
            blocks.append(notes(model, display))
    ending = [*_shared_skips(report, display), *sentence(verdict(report), display, "bold")]
    return joined([*blocks, _shared_notes(report, found, display), ending])


def _alone(model: ModelReport, display: Display) -> list[Block]:
    findings = [finding_block(Fault(finding, [model]), display) for finding in model.findings]
    skipped = remarks(Report(models=(model,)))[1]
    ending = sentences(skipped, display, "dim") + notes(model, display)
    title = _title(model, display)
    return [title, *findings, ending] if findings else [title + ending]


def _title(model: ModelReport, display: Display) -> Block:
    lines = title(model, display) + next(iter(headlines(model, display)), [])
    if model.error:
        cause = model.error.partition("\n")[0]
        lines += sentence(f"could not be checked: {cause}", display, "red")
    return lines


def _shared_skips(report: Report, display: Display) -> Block:
    """A line for each reason, whatever the number of models."""
    lines = []
    for group in grouped(skips(report).items(), lambda skip: skip[0][0]):
        reason = group[0][0][0].rstrip(".")
        rules = list(dict.fromkeys(rule for (_, names), _ in group for rule in names))
        targets = [model.target for _, models in group for model in models]
        which = ", ".join(rules) if len(rules) <= _NAMED else plural(len(rules), "rule")
        where = some(targets, _NAMED) if len(targets) < len(report.models) else "every model"
        hint = " (see --all)" * (len(rules) > _NAMED)
        lines += sentence(f"skipped {which}{hint} in {where}: {reason}", display, "dim")
    return lines


def _shared_notes(report: Report, found: Sequence[Fault], display: Display) -> Block:
    """The notes of the models that have no title, each once."""
    titled = {id(fault.models[0]) for fault in found}
    targets = defaultdict(list)
    for model in report.models:
        for note in () if model.error or id(model) in titled else model.notes:
            targets[note].append(model.target)
    texts = (f"note on {some(names, _NAMED)}: {note}" for note, names in targets.items())
    return sentences(texts, display, "yellow")


def finding_block(fault: Fault, display: Display, *, name_model: bool = False) -> Block:
    paint, finding = painter(display), fault.finding
    label = f"{finding.severity}[{printable(finding.rule)}]"
    lines = sentence(f"{label} {subject_line(finding, display.all)}".rstrip(), display)
    lines[0] = paint(paint(label, _COLORS[finding.severity]), "bold") + lines[0].removeprefix(label)
    where = [f"at {source_line(finding)}"] if finding.file else []
    if where := where + [f"in {fault.models[0].target}"] * name_model:
        lines += hanging("  ", ", ".join(where), display, "dim")
    if code := source_code(finding):
        gutter = paint(f"  {finding.line} │ ", "dim")
        lines.append(cut(gutter + printable(code), display.width))
    others = some([model.target for model in fault.models[1:]])
    parts = (("", finding.message), ("fix: ", finding.fix), ("also in: ", others))
    for lead, text in (part for part in parts if part[1]):
        room = display.width - 2 - len(lead)
        first, *rest = (part for line in printable_lines(text) for part in wrap(line, room))
        lines.append(f"  {paint(lead, 'green')}{first}")
        lines += [f"  {' ' * len(lead)}{line}" for line in rest]
    return lines
