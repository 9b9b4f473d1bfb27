"""`params` for a spreadsheet: one row for each name, or with --dedupe each distinct tensor."""

import csv
import io

from msgspec.structs import astuple

from modinspect.render import Display
from modinspect.render.tensor_rows import listed
from modinspect.report.model import Report
from modinspect.report.tensors import Stats
from modinspect.text import printable

_FIELDS = ("target", "name", "aliases", "kind", "shape", "dtype", "numel", "bytes", "trainable")


def render(report: Report, display: Display) -> str:
    with_stats = any(tensor.stats for model in report.models for tensor in model.tensors)
    stats_fields = Stats.__struct_fields__ if with_stats else ()
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_FIELDS + stats_fields)
    for model in report.models:
        for row in listed(model, display)[0]:
            tensor = row.tensor
            cells = (
                model.target,
                row.name,
                " ".join(name for name in (tensor.name, *tensor.aliases) if name != row.name),
                tensor.kind,
                None if tensor.shape is None else "x".join(map(str, tensor.shape)) or "scalar",
                tensor.dtype,
                tensor.numel,
                tensor.bytes,
                tensor.trainable,
                *(astuple(tensor.stats) if tensor.stats else [None] * len(stats_fields)),
            )
            writer.writerow([_text(cell) if isinstance(cell, str) else cell for cell in cells])
    return text.getvalue()


def _text(cell: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    cell = printable(cell)
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
