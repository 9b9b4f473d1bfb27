"""`lint` as GitHub Actions workflow commands, which become annotations."""

from collections.abc import Iterator

from modinspect.names import grouped
from modinspect.render import Display
from modinspect.render.ci.locations import Repository
from modinspect.render.lint_facts import faults, skipped_by_reason, verdict, was_read, whole_text
from modinspect.report.model import ModelReport, Report
from modinspect.text import printable_lines, some

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
_IN_MESSAGE = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_IN_PROPERTY = _IN_MESSAGE | {":": "%3A", ",": "%2C"}


def render(report: Report, display: Display) -> str:
    repository = Repository()
    lines = (*_annotations(report, repository), verdict(report))
    return "".join(f"{line}\n" for line in lines)


def _annotations(report: Report, repository: Repository) -> Iterator[str]:
    for fault in faults(report):
        finding = fault.finding
        file, line = repository.locate(fault.models[0].target, finding)
        message, title = whole_text(fault.targets, finding), f"modinspect {finding.rule}"
        yield _command(_COMMANDS[finding.severity], message, file=file, line=line, title=title)
    for model in report.models:
        if model.error:
            file = repository.target_file(model.target)
            title = "modinspect could not check this model"
            yield _command("error", f"{model.target}: {model.error}", file=file, title=title)
    # Models that skip alike share one: GitHub shows only ten annotations of a level for a step.
    skipping = (model for model in report.models if model.skipped)
    for models in grouped(skipping, lambda model: (model.skipped, _skip_level(model))):
        first, targets = models[0], some([model.target for model in models])
        reasons = (f"{', '.join(rules)}: {why}" for why, rules in skipped_by_reason(first).items())
        message = "\n".join((f"{targets}: these rules were skipped.", *reasons))
        file = repository.target_file(first.target)
        yield _command(_skip_level(first), message, file=file, title="modinspect skipped rules")


def _skip_level(model: ModelReport) -> str:
    return "notice" if was_read(model) or model.error else "warning"


def _command(name: str, message: str, **properties: object) -> str:
    given = (f"{key}={_escape(str(v), _IN_PROPERTY)}" for key, v in properties.items() if v)
    return f"::{name} {','.join(given)}::{_escape(message, _IN_MESSAGE)}"


def _escape(text: str, escapes: dict[str, str]) -> str:
    lines = ("\n".join(printable_lines(line)) for line in text.split("\r"))
    return "\r".join(lines).translate(str.maketrans(escapes))
