"""`params` in a terminal."""

from collections.abc import Iterator

from modinspect.render import Display
from modinspect.render.model_tables import UNUSED, dtypes
from modinspect.render.terminal.page import Block, notes, page
from modinspect.render.terminal.table import drawn
from modinspect.render.terminal.tensor_text import (
    name_list,
    shared_table,
    stats_table,
    tensor_table,
)
from modinspect.render.terminal.totals_text import rank_table, section_table, totals_table
from modinspect.report.model import ModelReport, Report


def render(report: Report, display: Display) -> str:
    return page(report, display, _blocks)


def _blocks(model: ModelReport, display: Display) -> Iterator[Block]:
    yield section_table(model, display)
    tree = display.tree or display.depth is not None
    if tree:
        from modinspect.render.terminal.subtree_text import subtree_table

        yield subtree_table(model, display)
    if display.dedupe or not tree:
        yield tensor_table(model, display)
    yield stats_table(model, display)
    if display.dedupe or model.shared:
        yield shared_table(model, display)
    if model.unused is not None:
        unused = name_list(UNUSED, model.unused, display)
        yield unused or ["The model uses every stored tensor."]
    yield drawn(dtypes(model), display)
    yield totals_table(model, display)
    yield rank_table(model, display)
    yield notes(model, display)
