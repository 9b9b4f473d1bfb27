"""What every format says of a lint report in the same words."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from msgspec import Struct

from modinspect.masking import masked
from modinspect.report.findings import LEVELS, Finding, Severity
from modinspect.report.loop import OptimizerInfo
from modinspect.report.model import ModelReport, Report
from modinspect.report.training import DataSource
from modinspect.source import text_at
from modinspect.text import plural, some

SHOWN_SUBJECTS = 6


class Fault(Struct, frozen=True):
    """A finding, and the models that have it: the same code may be checked with several weights."""

    finding: Finding
    models: list[ModelReport]

    @property
    def targets(self) -> str:
        return some(list(dict.fromkeys(model.target for model in self.models)))


def faults(report: Report) -> list[Fault]:
    """Each fault once. Findings are one if they say the same of one line of one class of model."""
    found: dict[Hashable, Fault] = {}
    for at, model in enumerate(report.models):
        root = next((module for module in model.modules if not module.fqn), None)
        for place, finding in enumerate(model.findings):
            key = (finding, root) if finding.line and root else (at, place)
            found.setdefault(key, Fault(finding, [])).models.append(model)
    return list(found.values())


def skips(report: Report) -> dict[tuple[str, tuple[str, ...]], list[ModelReport]]:
    """For each reason and the rules that it kept from running, the models where it did."""
    found = defaultdict(list)
    for model in report.models:
        for reason, rules in skipped_by_reason(model).items():
            found[reason, tuple(rules)].append(model)
    return found


def remarks(report: Report) -> tuple[list[str], list[str]]:
    """The notes and the skipped rules, each said once, with its models unless it holds for all."""

    def where(models: list[ModelReport]) -> str:
        targets = [model.target for model in models]
        return f" in {some(targets, 3)}" if len(models) < len(report.models) else ""

    noted = defaultdict(list)
    for model in report.models:
        for note in model.notes:
            noted[note].append(model)
    skipped = [
        f"skipped{where(models)} ({reason.rstrip('.')}): {', '.join(rules)}"
        for (reason, rules), models in skips(report).items()
    ]
    return [f"note{where(models)}: {note}" for note, models in noted.items()], skipped


def subjects(finding: Finding, everything: bool = False) -> tuple[list[str], str]:
    """The names to show, and the words for those left out."""
    names = [name or "(root)" for name in finding.subjects]
    if everything or len(names) <= SHOWN_SUBJECTS + 1:
        return names, ""
    return names[:SHOWN_SUBJECTS], f" and {len(names) - SHOWN_SUBJECTS:,} more"


def subject_line(finding: Finding, everything: bool = False) -> str:
    names, more = subjects(finding, everything)
    return ", ".join(names) + more


def whole_text(targets: str, finding: Finding) -> str:
    """A finding that stands alone, away from its model's heading."""
    where = ": ".join(filter(None, (targets, subject_line(finding))))
    return "\n".join(filter(None, (where, finding.message, finding.fix and f"Fix: {finding.fix}")))


def source_line(placed: Finding | OptimizerInfo | DataSource) -> str:
    return ":".join(str(part) for part in (placed.file, placed.line) if placed.file and part)


def source_code(finding: Finding) -> str:
    """The line's text. A library's file is named from its package on, and so is not found."""
    line = text_at(finding.file, finding.line) if finding.file and finding.line else ""
    return masked(line.strip().expandtabs(1))


def skipped_by_reason(model: ModelReport) -> dict[str, list[str]]:
    rules = defaultdict(list)
    for skipped in model.skipped:
        rules[skipped.reason].append(skipped.rule)
    return rules


def was_read(model: ModelReport) -> bool:
    """False where nothing could be checked, such as code under `--static`."""
    return model.totals is not None or bool(model.findings)


def by_level(findings: Iterable[Finding]) -> dict[Severity, str]:
    """Such as `2 errors`, with the gravest first."""
    counts = Counter(finding.severity for finding in findings)
    return {level: plural(counts[level], level) for level in LEVELS if counts[level]}


def verdict(report: Report) -> str:
    """One line that never says "no findings" without saying what was not checked."""
    models = report.models
    found = by_level(fault.finding for fault in faults(report)).values()
    checked = sum(bool(m.findings) or (was_read(m) and not m.error) for m in models)
    sentences = []
    if checked:
        faulty = sum(bool(model.findings) for model in models)
        among = f"{faulty:,} of " * (0 < faulty < checked) + plural(checked, "model")
        sentences.append(f"{', '.join(found) or 'No findings'} in {among}.")
    if failed := sum(bool(model.error) for model in models):
        sentences.append(f"{plural(failed, 'model')} could not be checked.")
    if unread := sum(not was_read(model) and not model.error for model in models):
        sentences.append(f"{plural(unread, 'model')} not checked at all.")
    if rules := {skipped.rule for model in models for skipped in model.skipped}:
        sentences.append(f"{plural(len(rules), 'rule')} skipped.")
    return " ".join(sentences)
