"""One report for each subject, so that a bad one does not hide the others."""

import logging
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from modinspect.errors import InspectError, describe
from modinspect.report.model import ModelReport
from modinspect.subject import Subject

log = logging.getLogger("modinspect")


def report_each(
    subjects: Iterable[Subject], report: Callable[[Subject], ModelReport]
) -> tuple[ModelReport, ...]:
    return tuple(_report_or_error(subject, report) for subject in subjects)


def _report_or_error(subject: Subject, report: Callable[[Subject], ModelReport]) -> ModelReport:
    try:
        made = report(subject.with_options())  # a copy, so that what it reads is freed with it
    except Exception as error:
        log.debug("", exc_info=True)
        hint = "" if isinstance(error, InspectError) else "\nAdd --verbose for the traceback."
        made = ModelReport(target=subject.name, error=describe(error) + hint)
    return replace(made, target=_as_text(made.target), error=made.error and _as_text(made.error))


def _as_text(naming_files: str) -> str:
    """In an ASCII locale a file's name holds raw bytes, which JSON cannot."""
    return naming_files.encode("utf-8", "surrogateescape").decode("utf-8", "replace")
