"""From a target to the report on it. Imports torch only when something has to run."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from modinspect import launch
from modinspect.errors import InspectError, describe
from modinspect.options import Options
from modinspect.report.model import ModelReport
from modinspect.targets import parse_target

if TYPE_CHECKING:
    from modinspect.runtime.inputs import Inputs

log = logging.getLogger("modinspect")


def report_each(
    targets: Iterable[tuple[str, Options]], report: Callable[[str, Options], ModelReport]
) -> tuple[ModelReport, ...]:
    """One report for each target, so that a bad one does not hide the others."""
    reports = []
    for target, options in targets:
        try:
            made = report(target, options)
        except Exception as error:
            log.debug("", exc_info=True)
            hint = "" if isinstance(error, InspectError) else "\nAdd --verbose for the traceback."
            made = ModelReport(target=target, error=describe(error) + hint)
        reports.append(
            replace(made, target=_as_text(made.target), error=made.error and _as_text(made.error))
        )
    return tuple(reports)


def _as_text(naming_files: str) -> str:
    """In an ASCII locale a file's name holds raw bytes, which JSON cannot."""
    return naming_files.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def target_name(target: Any) -> str:
    """What a report calls a target: its text, or a live model's class."""
    return os.fspath(target) if isinstance(target, str | os.PathLike) else type(target).__name__


@launch.across_ranks
def trace_model(
    target: Any, options: Options, inputs: Inputs | None = None, *, subtrees: bool = False
) -> ModelReport:
    """An error inside the model is part of the report."""
    if isinstance(target, str):
        parse_target(target)  # a typing mistake is reported before the wait for torch
    from modinspect.runtime.tracing import trace_target

    return trace_target(target_name(target), target, options, inputs, subtrees=subtrees)
