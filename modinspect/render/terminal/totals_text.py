"""Totals: of the whole model, and by section and rank."""

from modinspect.render import Display, model_tables
from modinspect.render.terminal.page import Block
from modinspect.render.terminal.style import painter
from modinspect.render.terminal.table import Column, drawn, table
from modinspect.report.model import ModelReport
from modinspect.text import size_text


def totals_table(model: ModelReport, display: Display) -> Block:
    totals = model.totals
    if totals is None:
        return []
    bold = painter(display)(f"{totals.unique:,}", "bold")
    rows = [
        ("named", f"{totals.named:,}", "parameters, counted under every name"),
        ("unique", bold, "parameters, each stored element once"),
    ]
    if model.trainable is not None:
        rows.append(("trainable", f"{model.trainable:,}", "of those"))
    if totals.buffers:
        rows.append(("buffers", f"{totals.buffers:,}", "elements, not among the parameters"))
    if unused := model.unused_elements:
        rows.append(("unused", f"{unused:,}", "stored elements that the model does not use"))
    rows.append(("bytes", f"{totals.bytes:,}", f"{size_text(totals.bytes)} in all tensors"))
    if model.file_bytes is not None:
        rows.append(("on disk", f"{model.file_bytes:,}", _on_disk(model, totals.bytes)))
    columns = [Column("Totals"), Column("", right=True), Column("", style="dim", wraps=True)]
    return table(columns, rows, display)


def _on_disk(model: ModelReport, tensor_bytes: int) -> str:
    """Where the file's size comes from."""
    assert model.file_bytes is not None
    text, extra = size_text(model.file_bytes), model.file_bytes - tensor_bytes
    if model.run or model.unused is not None:
        return text  # a built model's tensors need not be the file's, nor of the same dtype
    if extra < 0:
        return f"{text}, less than the tensors take in memory"
    others = sum(section.bytes for section in model.sections if section.key != model.section)
    if model.section and 0 < others <= extra:
        rest = size_text(extra - others)
        return f"{text}, with {size_text(others)} in other sections and {rest} besides"
    return f"{text}, with {size_text(extra)} besides these tensors" if extra else text


def section_table(model: ModelReport, display: Display, taken: str = "shown below") -> Block:
    return drawn(model_tables.sections(model, f"← {taken}"), display, Value=Column("", wraps=True))


def rank_table(model: ModelReport, display: Display) -> Block:
    untitled = {"Bytes": Column("", right=True), "What": Column("", style="dim")}
    return drawn(model_tables.ranks(model.ranks), display, str, **untitled) if model.ranks else []
