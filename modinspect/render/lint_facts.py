"""What every format says of a lint report in the same words."""

from collections import Counter, defaultdict

from modinspect.report.findings import Finding
from modinspect.report.model import ModelReport, Report
from modinspect.text import plural

SHOWN_SUBJECTS = 6


def subjects(finding: Finding, everything: bool = False) -> tuple[list[str], str]:
    """The names to show, and the words for those left out."""
    names = [name or "(root)" for name in finding.subjects]
    if everything or len(names) <= SHOWN_SUBJECTS + 1:
        return names, ""
    return names[:SHOWN_SUBJECTS], f" and {len(names) - SHOWN_SUBJECTS:,} more"


def subject_line(finding: Finding, everything: bool = False) -> str:
    names, more = subjects(finding, everything)
    return ", ".join(names) + more


def whole_text(model: ModelReport, finding: Finding) -> str:
    """A finding that stands alone, away from its model's heading."""
    where = ": ".join(filter(None, (model.target, subject_line(finding))))
    return "\n".join(filter(None, (where, finding.message, finding.fix and f"Fix: {finding.fix}")))


def source_line(finding: Finding) -> str:
    return ":".join(str(part) for part in (finding.file, finding.line) if finding.file and part)


def skipped_by_reason(model: ModelReport) -> dict[str, list[str]]:
    rules = defaultdict(list)
    for skipped in model.skipped:
        rules[skipped.reason].append(skipped.rule)
    return rules


def was_read(model: ModelReport) -> bool:
    """False where nothing could be checked, such as code under `--static`."""
    return model.totals is not None or bool(model.findings)


def verdict(report: Report) -> str:
    """One line that never says "no findings" without saying what was not checked."""
    models = report.models
    counts = Counter(finding.severity for model in models for finding in model.findings)
    found = [
        plural(counts[level], level) for level in ("error", "warning", "note") if counts[level]
    ]
    checked = sum(bool(m.findings) or (was_read(m) and not m.error) for m in models)
    sentences = []
    if checked:
        sentences.append(f"{', '.join(found) or 'No findings'} in {plural(checked, 'model')}.")
    if failed := sum(bool(model.error) for model in models):
        sentences.append(f"{plural(failed, 'model')} could not be checked.")
    if unread := sum(not was_read(model) and not model.error for model in models):
        sentences.append(f"{plural(unread, 'model')} not checked at all.")
    if rules := {skipped.rule for model in models for skipped in model.skipped}:
        sentences.append(f"{plural(len(rules), 'rule')} skipped.")
    return " ".join(sentences)
