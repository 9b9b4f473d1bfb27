"""From a subject to the report of `trace`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from modinspect.jobs.ranks import launch
from modinspect.report.model import ModelReport
from modinspect.subject import Subject
from modinspect.tensors.summary import summarize

if TYPE_CHECKING:
    from modinspect.runtime.model.inputs import Inputs


@launch.across_ranks
def trace_model(
    subject: Subject, given: Inputs | None = None, *, subtrees: bool = False
) -> ModelReport:
    """An error inside the model is part of the report."""
    subject.parsed  # noqa: B018 (a typing mistake is reported before the wait for torch)
    from modinspect.runtime.loading import WeightsOnly, misfit
    from modinspect.runtime.recognising import load_or_recognise
    from modinspect.runtime.tracing import trace_loaded

    try:
        loaded, recognised = load_or_recognise(subject)
    except WeightsOnly as error:
        return replace(summarize(subject.name, error.inventory, subtrees=True), error=str(error))
    if problem := misfit(loaded):
        return ModelReport(target=subject.name, format=loaded.format, error=problem)
    report = trace_loaded(subject.name, loaded, given, subject.options, subtrees=subtrees)
    return replace(report, recognised=recognised)
