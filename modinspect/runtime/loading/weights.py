"""Stored weights, put into a model that was built from code."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.parameter import is_lazy

from modinspect.errors import InspectError, describe
from modinspect.fitting import likely_renames, without_wrappers
from modinspect.options import Options
from modinspect.report.inventory import Entry, Inventory, Mismatch
from modinspect.runtime import distributed, private
from modinspect.runtime.loading.loaded import Loaded
from modinspect.runtime.loading.pickles import load_data
from modinspect.runtime.tree import Tree, join, unwrap


def load_weights(loaded: Loaded, path: Path, stored: Inventory, options: Options) -> Loaded:
    """Copy into the model's own tensors, which keeps its ties. A bad fit is data, not an error.

    The values come from our own reader, so nothing in the file is unpickled.
    """
    model = unwrap(loaded.module)
    tree = Tree(model)
    unsaved = {join(fqn, n) for fqn, module in tree.named for n in private.unsaved_buffers(module)}
    wanted = {name: tensor for name, _, tensor in tree.tensors() if name not in unsaved}
    keys, stripped = without_wrappers([e.name for e in stored.entries], wanted)
    entries = {keys[e.name]: e for e in stored.entries if e.kind != "constant"}

    misshapen = tuple(
        (name, entry.shape, tuple(wanted[name].shape))
        for name, entry in entries.items()
        if name in wanted and entry.shape is not None and _misfits(entry.shape, wanted[name])
    )
    refused = {name for name, _, _ in misshapen}
    fitting = {name: entry for name, entry in entries.items() if name not in refused}
    if options.fake or tree.cycles or any(t.is_meta for t in wanted.values()):
        values: dict[str, Any] = {}
        missing = [name for name in wanted if name not in entries]
        unexpected = [name for name in entries if name not in wanted]
    else:
        whole = _values(fitting, path, stored, options)
        values = {name: distributed.shard_like(t, wanted.get(name)) for name, t in whole.items()}
        missing, unexpected = _copy_into(model, values)

    filled = {id(wanted[name]) for name in entries if name in wanted}
    missing = [
        name
        for name in missing
        if name in wanted and id(wanted[name]) not in filled and "num_batches_tracked" not in name
    ]
    unexpected = [name for name in unexpected if name in entries and not entries[name].alias_of]
    mismatch = Mismatch(
        missing=tuple(missing),
        unexpected=tuple(name for name in unexpected if name not in unsaved),
        ignored=tuple(name for name in unexpected if name in unsaved),
        misshapen=misshapen,
        renames=likely_renames(unexpected, missing),
        conflicts=_conflicts(wanted, values),
        stripped=stripped,
    )
    notes = (*loaded.notes, *(note for note in stored.notes if "--key" in note))
    return replace(loaded, format=stored.format, stored=stored, mismatch=mismatch, notes=notes)


def _misfits(shape: tuple[int, ...], tensor: Tensor) -> bool:
    # Observers and lazy modules take their size from the file.
    if is_lazy(tensor) or (tensor.numel() == 0 and not tensor.requires_grad):
        return False
    return shape != tuple(tensor.shape) and not (tensor.dim() == 0 and shape == (1,))


def _values(
    entries: dict[str, Entry], path: Path, stored: Inventory, options: Options
) -> dict[str, Any]:
    unusual = any(
        e.layout and e.layout.startswith(("quantized", "sparse")) for e in entries.values()
    )
    if unusual and not stored.modules:
        section = load_data(path, str(path), trust=options.trust)
        for key in stored.section_path:
            section = section[key]
        renamed, _ = without_wrappers(list(section), entries)
        return {renamed[name]: value for name, value in section.items()}
    return {
        name: _tensor(entry) for name, entry in entries.items() if entry.read and not entry.alias_of
    }


def _tensor(entry: Entry) -> Tensor:
    assert entry.read is not None and entry.shape is not None
    dtype = torch.float32 if entry.layout == "quantized" else getattr(torch, str(entry.dtype))
    tensor = torch.empty(entry.shape, dtype=dtype)
    flat, start = tensor.view(-1), 0
    for chunk in entry.read():
        flat[start : start + chunk.size] = torch.from_numpy(chunk.copy())
        start += chunk.size
    return tensor


def _copy_into(model: torch.nn.Module, values: dict[str, Any]) -> tuple[list[str], list[str]]:
    state = OrderedDict(values)
    private.copy_state_versions(model, state)
    try:
        result = model.load_state_dict(state, strict=False)
    except Exception as error:
        raise InspectError(f"The weights do not load into the model: {describe(error)}") from error
    return result.missing_keys, result.unexpected_keys


def _conflicts(wanted: dict[str, Tensor], values: dict[str, Any]) -> tuple[tuple[str, ...], ...]:
    ties: dict[int, list[str]] = {}
    for name, tensor in wanted.items():
        if name in values:
            ties.setdefault(id(tensor), []).append(name)
    return tuple(
        (first, *others)
        for first, *others in ties.values()
        if not all(_same(values[first], values[other]) for other in others)
    )


def _same(first: Tensor, second: Tensor) -> bool:
    first, second = distributed.local_part(first), distributed.local_part(second)
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
