"""The JSON Schema of every report: python -m modinspect.report.schema > docs/schema.json"""

import msgspec

from modinspect.report.changes import DiffReport
from modinspect.report.graph_report import GraphModel
from modinspect.report.loop import OptimizerInfo
from modinspect.report.printable import Printable


class Report(Printable, frozen=True, kw_only=True):
    """What trace, params, lint, run and graph print."""

    models: tuple[GraphModel, ...]
    steps: int | None = None  # these two from `run` only
    optimizers: tuple[OptimizerInfo, ...] = ()


def schema_text() -> str:
    references, definitions = msgspec.json.schema_components([Report, DiffReport])
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A modinspect report",
        "oneOf": references,
        "$defs": definitions,
    }
    return msgspec.json.format(msgspec.json.encode(schema), indent=1).decode() + "\n"


if __name__ == "__main__":
    print(schema_text(), end="")
