"""One report for each subject, so that a bad one does not hide the others."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from modinspect.errors import InspectError
from modinspect.jobs.isolation import Task, attempt, run_apart
from modinspect.jobs.ranks import launch
from modinspect.report.model import ModelReport
from modinspect.subject import Subject

Result = TypeVar("Result")


def report_each(
    subjects: Sequence[Subject], report: Callable[[Subject], ModelReport], *, apart: bool = True
) -> tuple[ModelReport, ...]:
    results = results_of(subjects, report, apart=apart)
    return tuple(map(as_report, subjects, results))


def results_of(
    subjects: Sequence[Subject], work: Callable[[Subject], Result], *, apart: bool, jobs: int = 1
) -> list[Result | InspectError]:
    """`apart` says that the work may run a model, which then gets a process of its own."""
    tasks = [Task(partial(_on_a_copy, work, each), each.options.timeout) for each in subjects]
    if apart and not launch.is_joined():
        return run_apart(tasks, jobs)
    return [attempt(task.work) for task in tasks]


def as_report(subject: Subject, result: ModelReport | InspectError) -> ModelReport:
    if isinstance(result, InspectError):
        result = ModelReport(target=subject.name, error=str(result))
    error = result.error and _as_text(result.error)
    return replace(result, target=_as_text(result.target), error=error)


def _on_a_copy(work: Callable[[Subject], Result], subject: Subject) -> Result:
    """What a subject has read is then freed as soon as its work is done."""
    return work(subject.with_options())


def _as_text(naming_files: str) -> str:
    """In an ASCII locale a file's name holds raw bytes, which JSON cannot."""
    return naming_files.encode("utf-8", "surrogateescape").decode("utf-8", "replace")
