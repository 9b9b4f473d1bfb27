"""From a target to the report on it. Imports torch only when something has to run."""

import logging
from collections.abc import Callable, Iterable

from modinspect.errors import InspectError, describe
from modinspect.options import Options
from modinspect.report.model import ModelReport

log = logging.getLogger("modinspect")


def report_each(
    targets: Iterable[tuple[str, Options]], report: Callable[[str, Options], ModelReport]
) -> tuple[ModelReport, ...]:
    """One report for each target, so that a bad one does not hide the others."""
    reports = []
    for target, options in targets:
        try:
            reports.append(report(target, options))
        except Exception as error:
            log.debug("", exc_info=True)
            hint = "" if isinstance(error, InspectError) else "\nAdd --verbose for the traceback."
            reports.append(ModelReport(target=target, error=describe(error) + hint))
    return tuple(reports)
