"""Stored weights, put into a model that was built from code."""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.parameter import is_lazy

from modinspect import formats
from modinspect.compare.mismatch import enclosing_prefix, likely_renames, without_wrappers
from modinspect.names import lineage
from modinspect.report.inventory import Entry, Inventory, Mismatch
from modinspect.runtime import libraries, private
from modinspect.runtime.libraries.library import failing_as
from modinspect.runtime.loading.loaded import Loaded
from modinspect.runtime.loading.pickles import load_data
from modinspect.runtime.loading.values import cannot_hold, made
from modinspect.runtime.model.equality import identical
from modinspect.runtime.model.extra_state import extra_state_holders
from modinspect.runtime.model.nested import dtype_name, shape_of
from modinspect.runtime.model.shards import shard_like
from modinspect.runtime.model.tree import Tree, unwrap
from modinspect.settings.options import Options
from modinspect.text import plural, some

_OPTIONAL = "num_batches_tracked"  # older files lack it, and BatchNorm accepts that


def load_weights(loaded: Loaded, path: Path, stored: Inventory, options: Options) -> Loaded:
    """Copy into the model's own tensors, which keeps its ties. A bad fit is data, not an error.

    The values come from our own reader, so nothing in the file is unpickled.
    """
    slots = _Slots(unwrap(loaded.module))
    notes = [stored.choice] if stored.choice else []
    # Only where the weights are plainly elsewhere: a whole EMA must not hide a damaged model.
    if options.key is None and slots.share_in(stored) < 0.5:
        others = (section.key for section in stored.sections if section.tensors)
        sections = (formats.read_inventory(path, key) for key in others if key != stored.section)
        if fitting := next((each for each in sections if slots.share_in(each) == 1), None):
            stored, notes = fitting, [f"Took the section {fitting.section}, which fits the model."]

    keys, stripped = without_wrappers([entry.name for entry in stored.entries], slots.saved)
    entries = {keys[entry.name]: entry for entry in stored.entries if entry.kind != "constant"}
    as_stored, prefix = None, ""
    if slots.share_in(stored) < 0.5 and (prefix := enclosing_prefix(entries, slots.required)):
        as_stored = slots.fit(entries, {}, *slots.compare(entries))
        entries = {name.removeprefix(prefix): entry for name, entry in entries.items()}
        notes.append(f"The model's weights were found under {prefix}* in the file.")

    extra = _extra_state(stored, slots.model, prefix)
    entries = {n: e for n, e in entries.items() if extra.keys().isdisjoint(lineage(n))}
    if unmade := [name for name, value in extra.items() if cannot_hold(value)]:
        notes.append(f"Not loaded, since only the file's own code could make it: {some(unmade)}.")

    strangers = [name for name in entries if name not in slots.saved]
    current = slots.library.current_names(slots.model, strangers) if strangers else {}
    slots.unsaved |= {name for name, new in current.items() if new is None}
    if renamed := {old: new for old, new in current.items() if new and new in slots.saved}:
        entries = {renamed.get(name, name): entry for name, entry in entries.items()}
        notes.append(f"{plural(len(renamed), 'key')} renamed, as {slots.library.name} does.")

    values: dict[str, Any] = {}
    if options.fake or slots.unloadable:
        missing, unexpected = slots.compare(entries)
        if not options.fake:
            notes.append("The weights were not loaded: the model has a cycle, or is on meta.")
    else:
        usable = {name: entry for name, entry in entries.items() if not slots.misfits(name, entry)}
        with failing_as("The weights do not load into the model"):
            whole = _values(usable, prefix, path, stored, options)
            values = {name: shard_like(t, slots.saved.get(name)) for name, t in whole}
            values |= {name: made(value) for name, value in extra.items() if name not in unmade}
            state = OrderedDict(values)
            private.copy_state_versions(slots.model, state)
            missing, unexpected = slots.model.load_state_dict(state, strict=False)
        if hollow := [name for name in missing if name in usable and name not in values]:
            entries = {name: entry for name, entry in entries.items() if name not in hollow}
            notes.append(f"The file has no values for {some(hollow)}.")
    mismatch = slots.fit(entries, values, missing, unexpected)
    casts = (
        (e.dtype, dtype_name(slots.saved[n].dtype)) for n, e in entries.items() if n in slots.saved
    )
    notes += [
        f"Weights stored as {a} are {b} in the model." for a, b in dict.fromkeys(casts) if a != b
    ]
    return replace(
        loaded,
        format=stored.format,
        stored=stored,
        mismatch=replace(mismatch, stripped=stripped, prefix=prefix, as_stored=as_stored),
        notes=(*loaded.notes, *notes),
    )


class _Slots:
    """The places that a model has for stored tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        tree = Tree(model)
        self.model, self.library = model, libraries.owner(model)
        self.unsaved = set(tree.unsaved)
        self.saved = {name: t for name, _, t in tree.tensors() if name not in self.unsaved}
        self.unloadable = bool(tree.cycles) or any(t.is_meta for t in self.saved.values())
        first_names = {id(tensor): name for name, tensor in reversed(self.saved.items())}
        self.required = [name for name in first_names.values() if not name.endswith(_OPTIONAL)]

    def share_in(self, stored: Inventory) -> float:
        """How much of the model, by its names, is stored."""
        keys, _ = without_wrappers([entry.name for entry in stored.entries], self.saved)
        absent = set(self.required).difference(keys.values())
        return 1 - len(absent) / max(len(self.required), 1)

    def compare(self, entries: dict[str, Entry]) -> tuple[list[str], list[str]]:
        """The missing names and the unexpected ones."""
        missing = [name for name in self.saved if name not in entries]
        return missing, [name for name in entries if name not in self.saved]

    def misfits(self, name: str, entry: Entry) -> bool:
        tensor = self.saved.get(name)
        if tensor is None or entry.shape is None:
            return False
        # Observers and lazy modules take their size from the file.
        if is_lazy(tensor) or (tensor.numel() == 0 and not tensor.requires_grad):
            return False
        return entry.shape != tuple(tensor.shape) and (tensor.dim(), entry.shape) != (0, (1,))

    def fit(
        self,
        entries: dict[str, Entry],
        values: dict[str, Any],
        missing: list[str],
        unexpected: list[str],
    ) -> Mismatch:
        filled = {id(self.saved[name]) for name in entries if name in self.saved}
        empty = {
            name: shape_of(self.saved[name])
            for name in missing
            if name in self.saved
            and id(self.saved[name]) not in filled
            and not name.endswith(_OPTIONAL)
        }
        spare = {
            n: entries[n].shape for n in unexpected if n in entries and not entries[n].alias_of
        }
        return Mismatch(
            missing=tuple(empty),
            unexpected=tuple(name for name in spare if name not in self.unsaved),
            ignored=tuple(name for name in spare if name in self.unsaved),
            misshapen=tuple(
                (name, entry.shape or (), tuple(self.saved[name].shape))
                for name, entry in entries.items()
                if self.misfits(name, entry)
            ),
            renames=likely_renames(
                {n: s for n, s in spare.items() if not n.endswith(_OPTIONAL)}, empty
            ),
            conflicts=_conflicts(self.saved, values),
        )


def _extra_state(stored: Inventory, model: torch.nn.Module, prefix: str) -> dict[str, Any]:
    """What the file has for the modules that take `set_extra_state`, under the model's names."""
    wanted = extra_state_holders(Tree(model))
    values = stored.extras().values if wanted and stored.extras else {}
    return {n: value for n, value in _renamed(values, prefix, wanted).items() if n in wanted}


def _renamed(values: dict[str, Any], prefix: str, wanted: Collection[str]) -> dict[str, Any]:
    """Stored values under the model's names."""
    keys, _ = without_wrappers(list(values), wanted)
    return {keys[name].removeprefix(prefix): value for name, value in values.items()}


def _values(
    entries: dict[str, Entry], prefix: str, path: Path, stored: Inventory, options: Options
) -> Iterable[tuple[str, Any]]:
    """One at a time, so that a rank need not hold more than its shards."""
    if any(entry.layout == "quantized" for entry in entries.values()) and not stored.modules:
        # Quantized layers take their weights packed with values that are no tensors.
        section = load_data(formats.weights_file(path), str(path), trust=options.trust)
        for key in stored.section_path:
            section = section[key]
        return _renamed(section, prefix, entries).items()
    tensors = ((name, made(entry)) for name, entry in entries.items() if entry.read)
    return ((name, t.dequantize() if t.is_quantized else t) for name, t in tensors)


def _conflicts(wanted: dict[str, Tensor], values: dict[str, Any]) -> tuple[tuple[str, ...], ...]:
    ties: dict[int, list[str]] = {}
    for name, tensor in wanted.items():
        if name in values:
            ties.setdefault(id(tensor), []).append(name)
    return tuple(
        (first, *others)
        for first, *others in ties.values()
        if not all(identical(values[first], values[other]) for other in others)
    )
