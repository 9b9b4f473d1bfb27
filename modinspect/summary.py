"""An inventory, counted: the part of a report that every command has."""

from modinspect.report.inventory import Inventory
from modinspect.report.model import ModelReport
from modinspect.sharing import Census
from modinspect.wording import some


def summarize(target: str, inventory: Inventory, *, subtrees: bool = False) -> ModelReport:
    census = Census(inventory.entries)
    notes = inventory.notes
    if expanded := census.expanded():
        notes += (f"Elements that a tensor repeats are counted once: {some(expanded)}.",)
    return ModelReport(
        target=target,
        format=inventory.format,
        section=inventory.section,
        sections=inventory.sections,
        totals=census.totals(),
        tensors=census.rows(),
        shared=census.groups(),
        dtypes=census.by_dtype(),
        subtrees=census.by_subtree() if subtrees else (),
        modules=inventory.modules,
        file_bytes=inventory.file_bytes,
        notes=notes,
    )
