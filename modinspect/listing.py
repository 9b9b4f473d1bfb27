"""From a target to the report of `params`. Imports torch only when a model has to be built."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from modinspect import formats
from modinspect.options import Options
from modinspect.progress import progress
from modinspect.report.inventory import Inventory
from modinspect.report.model import ModelReport
from modinspect.summary import summarize
from modinspect.targets import parse_target
from modinspect.wording import some


def list_model(
    target: Any,
    options: Options,
    *,
    load: bool = False,
    stats: bool = False,
    subtrees: bool = False,
) -> ModelReport:
    """`target` is a TARGET or a live module."""
    named = isinstance(target, str)
    parsed = parse_target(target) if named else None
    file = parsed if isinstance(parsed, Path) else None
    name = target if named else type(target).__name__
    if file and not (load or options.model or options.fake):
        inventory = formats.read_inventory(file, options.key)
        report = summarize(name, inventory, subtrees=subtrees)
    else:
        from modinspect.runtime import loading

        loaded = loading.load(target, options)
        inventory = loaded.inventory()
        report = summarize(name, inventory, subtrees=subtrees)
        if loaded.mismatch is not None:
            report = replace(report, unused=loaded.mismatch.unexpected + loaded.mismatch.ignored)
    return _with_stats(report, inventory) if stats else report


def _with_stats(report: ModelReport, inventory: Inventory) -> ModelReport:
    from modinspect import values

    entries = {entry.name: entry for entry in reversed(inventory.entries)}
    total = sum(row.numel or 0 for row in report.tensors if entries[row.name].read)
    with progress(f"Reading {report.target}", total) as advance:
        rows = tuple(
            replace(row, stats=values.stats(entries[row.name], advance)) for row in report.tensors
        )
    unread = [row.name for row in rows if row.stats is None]
    notes = (f"No values to read in {some(unread)}.",) if unread else ()
    return replace(report, tensors=rows, notes=report.notes + notes)
