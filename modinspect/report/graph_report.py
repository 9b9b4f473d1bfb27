"""The report of `graph`."""

from typing import ClassVar

from modinspect.report.graph import Check
from modinspect.report.model import ModelReport, Report


class GraphModel(ModelReport, frozen=True, kw_only=True):
    check: Check | None = None  # with --pass
    code: str | None = None  # the graph as Python source


class GraphReport(Report, frozen=True):
    command: ClassVar[str] = "graph"
