"""From a subject to its snapshot. Imports torch only for one that can run."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from modinspect.compare import Snapshot, snapshot_of
from modinspect.errors import InspectError
from modinspect.jobs.isolation import result_apart
from modinspect.report.model import ModelReport
from modinspect.report.trace import Trace
from modinspect.settings.options import Options
from modinspect.subject import Subject
from modinspect.tensors.summary import summarize

if TYPE_CHECKING:
    from modinspect.runtime.loading import Loaded
    from modinspect.runtime.model.inputs import Inputs


def take_snapshot(subject: Subject, *, static: bool = False) -> Snapshot:
    is_code = subject.path is None or subject.options.model
    if is_code and static:
        code = subject.options.model or subject.name
        raise InspectError(f"--static runs nothing, and {code} is code.")
    if is_code or (not static and subject.code_source in ("file", "folder")):
        try:
            return result_apart(partial(run_for_snapshot, subject.with_options()))
        except InspectError as error:
            if is_code:
                raise
            hint = "For a snapshot without the call order, which runs nothing, add --static."
            raise InspectError(f"{error}\n{hint}") from error
    stored = subject.stored
    if stored is None or not (stored.entries or stored.modules):
        raise InspectError(f"{subject.name} holds no tensors.")
    return snapshot_of(summarize(subject.name, stored))


def load_fitting(subject: Subject) -> Loaded:
    """The model, unless the weights that were named for it do not fit."""
    from modinspect.runtime.loading import load, misfit

    loaded = load(subject)
    if problem := misfit(loaded):
        raise InspectError(f"{subject.name}: {problem}")
    return loaded


def run_for_snapshot(
    subject: Subject,
    like: Snapshot | None = None,
    loaded: Loaded | None = None,
    given: Inputs | None = None,
) -> Snapshot:
    """`like` is a snapshot that this one will be compared with."""
    name, options = subject.name, subject.options
    if like is not None and options.mode is None:
        options = _in_mode_of(like, options)
    snapshot, report = _run(name, loaded or load_fitting(subject), options, given, like)
    if report.error:
        raise InspectError(report.error if name in report.error else f"{name}: {report.error}")
    return snapshot


def run_for_baseline(
    baseline: Snapshot | None, subject: Subject, loaded: Loaded, given: Inputs | None, ran: Trace
) -> tuple[Snapshot | None, Trace]:
    """For lint: the model as `snapshot` would write it, and lint's trace with this run's calls."""
    from modinspect.compare.architecture import unseen_architecture

    if baseline is None or baseline.calls is None:
        return None, ran
    try:
        options = _in_mode_of(baseline, subject.options)
        snapshot, report = _run(subject.name, loaded, options, given, baseline)
    except InspectError as error:
        return None, replace(ran, error=ran.error or str(error))
    return snapshot, Trace(
        calls=report.calls,
        backward=report.backward,
        uncalled=report.uncalled,
        run=report.run,
        error=ran.error or report.error,
        notes=(*ran.notes, *unseen_architecture(baseline, snapshot)),
    )


def _in_mode_of(snapshot: Snapshot, options: Options) -> Options:
    return replace(options, mode=snapshot.mode) if snapshot.mode in ("train", "eval") else options


def _run(
    name: str, loaded: Loaded, options: Options, given: Inputs | None, like: Snapshot | None
) -> tuple[Snapshot, ModelReport]:
    """A whole step comes first: it shows a failure, and gives a lazy module its shapes."""
    from modinspect.runtime.architecture.describing import with_architecture
    from modinspect.runtime.inputs.resolve import resolve_inputs
    from modinspect.runtime.tracing import trace_loaded

    inputs = resolve_inputs(loaded, options, given)
    report = trace_loaded(name, loaded, inputs, replace(options, dtype=None))
    snapshot = snapshot_of(report)
    # A snapshot of schema 1 has the calls of just such a step.
    if report.error or (like is not None and like.schema == 1):
        return snapshot, report
    return with_architecture(snapshot, loaded, _in_mode_of(snapshot, options), inputs), report
