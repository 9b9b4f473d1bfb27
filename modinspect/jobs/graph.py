"""From a subject to the report of `graph`."""

from modinspect.errors import InspectError
from modinspect.report.graph_report import GraphModel
from modinspect.settings.targets import Code, parse_target
from modinspect.subject import Subject


def graph_model(subject: Subject, transform: Code | None, *, source: bool) -> GraphModel:
    subject.parsed  # noqa: B018 (a typing mistake is reported before the wait for torch)
    from modinspect.runtime.graphs.reporting import graph_report

    return graph_report(subject, transform, source=source)


def pass_named(typed: str) -> Code:
    try:
        code = parse_target(typed)
    except InspectError:
        code = None
    if not isinstance(code, Code):
        raise InspectError(f"--pass takes file.py:name or package.module:name, but got {typed!r}.")
    return code
