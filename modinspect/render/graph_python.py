"""A graph as a Python file, with the notes as comments."""

from modinspect.render import Display
from modinspect.render.graph_facts import remarks
from modinspect.report.graph_report import GraphModel
from modinspect.report.model import Report
from modinspect.text import printable


def render(report: Report, display: Display) -> str:
    return "".join(
        "".join(
            f"# {printable(line)}\n" for line in (f"The graph of {model.target}", *remarks(model))
        )
        + model.code
        for model in report.models
        if isinstance(model, GraphModel) and model.code is not None
    )
