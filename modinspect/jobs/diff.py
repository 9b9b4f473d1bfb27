"""From two targets to the report of `diff`. Imports torch only for a target that has to run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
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
from modinspect.compare.renames import Renames
from modinspect.errors import InspectError
from modinspect.jobs.diff_sides import DiffRequest, is_onnx
from modinspect.jobs.snapshot import load_fitting, run_for_snapshot
from modinspect.report.changes import DiffReport
from modinspect.report.inventory import Inventory, Role
from modinspect.report.model import ModelReport
from modinspect.settings.targets import Hub
from modinspect.subject import Subject
from modinspect.tensors.summary import summarize
from modinspect.text import some

if TYPE_CHECKING:
    from modinspect.compare.movement import Values
    from modinspect.runtime.loading import Loaded
    from modinspect.runtime.model.inputs import Inputs


class _Side:
    """A snapshot, a file or code. Nothing is built or run until it is needed."""

    def __init__(self, subject: Subject, given: Inputs | None = None) -> None:
        self._given = given
        self.subject, self.target, path = subject, subject.name, subject.path
        self.saved = read_snapshot(path) if path and is_snapshot(path) else None
        self.on_hub, options = isinstance(subject.parsed, Hub), subject.options
        # Of a model on the hub, the headers are enough unless more is asked for.
        listed = path or (self.on_hub and not (options.init or options.fake))
        self.is_built = bool(options.model) or not (listed or isinstance(subject.target, Mapping))
        self.roles: tuple[Role, ...] = ()  # of the other sections that count as models too

    def fetch_values(self) -> None:
        """From the hub. A folder is then built, and a file is compared as one on disk is."""
        if isinstance(hub := self.subject.parsed, Hub):
            from modinspect.runtime.loading.folders import download

            path = download(hub, self.subject.options)
            self.subject = self.subject.at(path)
            self.is_built = bool(self.subject.options.model) or not path.is_file()

    @property
    def has_order(self) -> bool:
        return bool(self.saved.calls) if self.saved else self.is_built

    def snapshot(self, other: _Side) -> Snapshot:
        if self.saved:
            return self.saved
        if not (other.has_order and (self.has_order or (self.on_hub and other.saved))):
            return snapshot_of(self._summary)
        self.is_built = True
        return run_for_snapshot(self.subject, other.saved, self.loaded, self._given)

    def differ(self, first: str, second: str) -> bool:
        return self.saved is None and self.values.differ(first, second)

    def other_models(self, roles: tuple[Role, ...]) -> list[str]:
        stored = None if self.saved or self.is_built else self.subject.listed
        return [other.key for other in stored.companions if other.role in roles] if stored else []

    @property
    def parameters(self) -> int:
        totals = None if self.saved else self._summary.totals
        return totals.unique if totals else self.saved.parameters if self.saved else 0

    @cached_property
    def loaded(self) -> Loaded:
        if self.subject.path and is_onnx(self.subject):
            from modinspect.runtime.equivalence.onnx_model import load_onnx

            return load_onnx(self.subject.path)
        return load_fitting(self.subject)

    @cached_property
    def values(self) -> Values:
        from modinspect.compare.movement import Values

        return Values(self._inventory, self._summary)

    @cached_property
    def _summary(self) -> ModelReport:
        return summarize(self.target, self._inventory)

    @cached_property
    def _inventory(self) -> Inventory:
        if isinstance(self.subject.target, Mapping):
            from modinspect.runtime.loading.state_dicts import state_dict_inventory

            return state_dict_inventory(self.subject.target, self.subject.options.key)
        inventory = None if self.is_built else self.subject.listed
        if inventory is None:
            return self.loaded.inventory()
        if not inventory.entries and not inventory.modules:
            raise InspectError(f"{self.target} holds no tensors to compare.")
        if self.other_models(self.roles):
            return replace(inventory, entries=inventory.all_models(self.roles), modules=())
        return inventory


def diff_targets(request: DiffRequest, given: Inputs | None = None) -> DiffReport:
    """`given` is what a Python caller passed."""
    old, new = _Side(request.before, given), _Side(request.after, given)
    for side in (old, new):
        if side.saved and (request.values or request.outputs):
            flag = "--outputs" if request.outputs else "--values"
            raise InspectError(f"{side.target} is a snapshot, which holds no values: drop {flag}.")
        if is_onnx(side.subject) and (request.values or not request.outputs):
            raise InspectError(f"{side.target} is an ONNX model: only --outputs can compare it.")
    if request.values:
        old.fetch_values()
        new.fetch_values()
    if request.outputs:
        report = _diff_outputs(old, new, request, given)
    else:
        report = _diff_structure(old, new, values=request.values)
    return replace(report, notes=(*request.notes, *report.notes))


def _diff_outputs(old: _Side, new: _Side, request: DiffRequest, given: Inputs | None) -> DiffReport:
    from modinspect.runtime.equivalence.outputs import compare_outputs
    from modinspect.runtime.equivalence.sides import Side

    before, after = request.before, request.after
    old.is_built = new.is_built = True
    same = before.target is after.target if before.is_live else before.target == after.target
    if same and before.options == replace(after.options, dtype=None):
        new.loaded = old.loaded
    first, second = (Side(s.target, s.loaded, s.subject.options) for s in (old, new))
    tolerances, form = (request.atol, request.rtol), request.form
    ran = compare_outputs(first, second, *tolerances, given, form, backward=request.backward)
    if request.values:
        still = _diff_structure(old, new, values=True)
        changes, notes = (*still.changes, *ran.changes), (*still.notes, *ran.notes)
        ran = replace(still, changes=changes, notes=notes, outputs=ran.outputs)
    label = " as ".join(filter(None, (after.name, form or after.options.dtype)))
    counted = not (is_onnx(before) or is_onnx(after))
    return replace(
        ran, after=label, parameters=(old.parameters, new.parameters) if counted else None
    )


def _diff_structure(old: _Side, new: _Side, *, values: bool) -> DiffReport:
    # An average has the structure of its model.
    roles: tuple[Role, ...] = ("model", "average") if values else ("model",)
    if old.other_models(roles) and new.other_models(roles):
        old.roles = new.roles = roles
    was, now = old.snapshot(new), new.snapshot(old)
    known = {}
    if values:
        from modinspect.compare.matching import paired_by_values

        found = paired_by_values(old.values, new.values).items()
        gone, came = was.tensors.keys() - now.tensors, now.tensors.keys() - was.tensors
        known = {name: partner for name, partner in found if name in gone and partner in came}
    renames = Renames(was.shapes, now.shapes, known)
    report = DiffReport(
        before=old.target,
        after=new.target,
        changes=compare(was, now, (old.differ, new.differ), renames),
        notes=(*blind_spots(was, now), *_models_left_out(old, new, roles)),
        parameters=(old.parameters, new.parameters),
    )
    return _with_values(report, old, new, renames.partner) if values else report


def _models_left_out(old: _Side, new: _Side, roles: tuple[Role, ...]) -> Iterator[str]:
    for side in (old, new):
        if not side.roles and (others := side.other_models(roles)):
            yield (
                f"{side.target} also holds {some(others)}, which the other side has no match for. "
                "--key compares another section."
            )


def _with_values(report: DiffReport, old: _Side, new: _Side, partner: dict[str, str]) -> DiffReport:
    from modinspect.compare.extra_state import extra_changes, extra_values
    from modinspect.compare.movement import value_changes

    found = value_changes(old.values, new.values, partner)
    if found.unreadable and not found.moved and not found.unchanged:
        raise InspectError("--values needs weights on both sides, and one has only their shapes.")
    whole = not (old.is_built or new.is_built)
    extras = (extra_values(side.values.inventory, whole=whole) for side in (old, new))
    changes = (*report.changes, *extra_changes(*extras), *found.moved)
    if found.hidden and not changes:
        raise InspectError(
            f"Nothing else differs, but the values of {some(found.hidden)} cannot be read."
        )
    notes = {
        "No values to compare in {}.": found.unreadable,
        "Compared with the other's transpose: {}.": found.transposed,
    }
    return replace(
        report,
        changes=changes,
        unchanged=tuple(found.unchanged),
        notes=(
            *report.notes,
            *(text.format(some(names)) for text, names in notes.items() if names),
        ),
    )
