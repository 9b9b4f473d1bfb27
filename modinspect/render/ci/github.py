"""`lint` as GitHub Actions workflow commands, which become annotations."""

from collections.abc import Iterator

from modinspect.render import Display
from modinspect.render.ci.locations import Repository
from modinspect.render.lint_facts import skipped_by_reason, verdict, was_read, whole_text
from modinspect.report.model import ModelReport, Report
from modinspect.text import printable_lines

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
_IN_MESSAGE = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_IN_PROPERTY = _IN_MESSAGE | {":": "%3A", ",": "%2C"}


def render(report: Report, display: Display) -> str:
    repository = Repository()
    lines = [line for model in report.models for line in _annotations(model, repository)]
    return "".join(f"{line}\n" for line in (*lines, verdict(report)))


def _annotations(model: ModelReport, repository: Repository) -> Iterator[str]:
    target = repository.target_file(model.target)
    if model.error:
        message = f"{model.target}: {model.error}"
        yield _command("error", message, file=target, title="modinspect could not check this model")
    for finding in model.findings:
        file, line = repository.locate(model.target, finding)
        message, title = whole_text(model, finding), f"modinspect {finding.rule}"
        yield _command(_COMMANDS[finding.severity], message, file=file, line=line, title=title)
    if model.skipped:
        # One for each model: GitHub shows only ten annotations of a level for a step.
        reasons = (f"{', '.join(rules)}: {why}" for why, rules in skipped_by_reason(model).items())
        level = "notice" if was_read(model) or model.error else "warning"
        message = "\n".join((f"{model.target}: these rules were skipped.", *reasons))
        yield _command(level, message, file=target, title="modinspect skipped rules")


def _command(name: str, message: str, **properties: object) -> str:
    given = (f"{key}={_escape(str(v), _IN_PROPERTY)}" for key, v in properties.items() if v)
    return f"::{name} {','.join(given)}::{_escape(message, _IN_MESSAGE)}"


def _escape(text: str, escapes: dict[str, str]) -> str:
    lines = ("\n".join(printable_lines(line)) for line in text.split("\r"))
    return "\r".join(lines).translate(str.maketrans(escapes))
