"""From a subject to its snapshot. Imports torch only for one that can run."""

from modinspect.compare import Snapshot, snapshot_of
from modinspect.errors import InspectError
from modinspect.jobs.trace import trace_model
from modinspect.subject import Subject
from modinspect.tensors.summary import summarize


def take_snapshot(subject: Subject, *, static: bool = False) -> Snapshot:
    if subject.path is None or subject.options.model:
        if static:
            code = subject.options.model or subject.name
            raise InspectError(f"--static runs nothing, and {code} is code.")
        return run_for_snapshot(subject)
    if not static and subject.code_source in ("file", "folder"):
        return _run_file(subject)
    stored = subject.stored
    if stored is None or not (stored.entries or stored.modules):
        raise InspectError(f"{subject.name} holds no tensors.")
    return snapshot_of(summarize(subject.name, stored))


def _run_file(subject: Subject) -> Snapshot:
    try:
        return run_for_snapshot(subject)
    except InspectError as error:
        hint = "For a snapshot without the call order, which runs nothing, add --static."
        raise InspectError(f"{error}\n{hint}") from error


def run_for_snapshot(subject: Subject) -> Snapshot:
    """A whole step, as lint runs one: without autograd, forward may fail or take another path."""
    report, name = trace_model(subject), subject.name
    if report.error:
        raise InspectError(report.error if name in report.error else f"{name}: {report.error}")
    return snapshot_of(report)
