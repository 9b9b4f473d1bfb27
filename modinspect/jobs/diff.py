"""From two targets to the report of `diff`. Imports torch only for a target that is code."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from modinspect.compare import (
    Snapshot,
    blind_spots,
    compare,
    is_snapshot,
    read_snapshot,
    snapshot_of,
)
from modinspect.compare.comparison import Pairing
from modinspect.errors import InspectError
from modinspect.jobs.snapshot import run_for_snapshot
from modinspect.report.changes import DiffReport
from modinspect.report.inventory import Inventory
from modinspect.report.model import ModelReport
from modinspect.subject import Subject
from modinspect.tensors.summary import summarize
from modinspect.text import some

if TYPE_CHECKING:
    from modinspect.compare.movement import Values


class _Side:
    """A snapshot, a file or code. Nothing is read, built or run until it is needed."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.target, self.file = subject, subject.name, subject.path
        self.saved = read_snapshot(self.file) if self.file and is_snapshot(self.file) else None
        self.has_order = self.file is None or bool(self.saved and self.saved.calls)

    def snapshot(self, other: _Side) -> Snapshot:
        if self.saved:
            return self.saved
        if not (self.has_order and other.has_order):
            return snapshot_of(self._summary)
        snapshot = run_for_snapshot(self.subject)
        mode = self.subject.options.mode or (other.saved and other.saved.mode)
        if mode in ("train", "eval") and snapshot.mode not in (mode, None):
            return run_for_snapshot(self.subject.with_options(mode=mode))
        return snapshot

    def differ(self, first: str, second: str) -> bool:
        return self.saved is None and self.values.differ(first, second)

    @cached_property
    def values(self) -> Values:
        from modinspect.compare.movement import Values

        return Values(self._inventory, self._summary)

    @cached_property
    def _summary(self) -> ModelReport:
        return summarize(self.target, self._inventory)

    @cached_property
    def _inventory(self) -> Inventory:
        inventory = self.subject.stored
        if inventory is None:
            from modinspect.runtime.loading import load

            return load(self.subject).inventory()
        if not inventory.entries and not inventory.modules:
            raise InspectError(f"{self.target} holds no tensors to compare.")
        return inventory


def diff_targets(before: Subject, after: Subject, *, values: bool = False) -> DiffReport:
    old, new = _Side(before), _Side(after)
    for side in (old, new):
        if values and side.saved:
            raise InspectError(
                f"{side.target} is a snapshot, which holds no values: drop --values."
            )
    was, now = old.snapshot(new), new.snapshot(old)
    report = DiffReport(
        before=before.name,
        after=after.name,
        changes=compare(was, now, (old.differ, new.differ)),
        notes=blind_spots(was, now),
    )
    return _with_values(report, old, new, Pairing(was, now)) if values else report


def _with_values(report: DiffReport, old: _Side, new: _Side, pairing: Pairing) -> DiffReport:
    from modinspect.compare.movement import value_changes

    moved, unchanged, unreadable = value_changes(old.values, new.values, pairing.forward)
    if unreadable and not moved and not unchanged:
        raise InspectError("--values needs weights on both sides, and one has only their shapes.")
    notes = (f"No values to compare in {some(unreadable)}.",) if unreadable else ()
    return replace(
        report,
        changes=(*report.changes, *moved),
        unchanged=tuple(unchanged),
        notes=report.notes + notes,
    )
