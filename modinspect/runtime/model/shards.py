"""Where the elements of a tensor lie, rank by rank."""

import logging
from collections.abc import Callable, Iterator
from functools import lru_cache
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import Tensor

from modinspect.patching import attribute_set
from modinspect.report.inventory import Entry, View
from modinspect.report.ranks import Placement
from modinspect.runtime.model import session
from modinspect.runtime.model.storages import is_hollow
from modinspect.runtime.private import distributed as private
from modinspect.runtime.private import outside_dispatch_modes, storage_id
from modinspect.tensors.dtypes import ITEMSIZE


def sharded_entry(entry: Entry, tensor: Any, chunks: Callable[[Tensor], Iterator[Any]]) -> Entry:
    """Complete the entry of a DTensor. To read it is a collective, for every rank to join."""
    local = private.local_part(tensor)
    # Two DTensors over the same local elements, placed alike, are over the same global ones.
    storage = storage_id(local), local.storage_offset(), tensor.placements, entry.shape
    return replace(
        entry,
        view=View(storage, 0, tensor.stride(), tensor.element_size()),
        placement=_placement(tensor),
        layout="meta" if local.is_meta else None,
        read=None if is_hollow(local) else lambda: chunks(_gathered(tensor)),
    )


def placed(entries: list[Entry]) -> list[Entry]:
    """Among ranks, a plain tensor is replicated: every rank has built its own."""
    if session.current is None:
        return entries
    world_size, lockstep = session.current.world_size, session.current.lockstep
    if lockstep is not None:
        lockstep.recorder.listed(entries)

    def replicated(entry: Entry) -> Entry:
        if entry.placement is not None or entry.shape is None:
            return entry
        nbytes = entry.nbytes or prod(entry.shape) * ITEMSIZE.get(entry.dtype or "", 0)
        held = (nbytes,) * world_size
        return replace(
            entry,
            placement=Placement(placements=("Replicate",), mesh=(world_size,), rank_bytes=held),
        )

    return list(map(replicated, entries))


def _placement(tensor: Any) -> Placement:
    """This rank's bytes are measured, and the others' follow from the placements."""
    mesh = tensor.device_mesh
    cuts = [
        (axis, placement.dim)
        for axis, placement in sorted(
            enumerate(tensor.placements), key=lambda each: private.is_strided_shard(each[1])
        )
        if hasattr(placement, "dim")
    ]
    with outside_dispatch_modes():
        members = tuple(mesh.mesh.flatten().tolist())
    layout = _coordinates(members, tuple(mesh.shape), dist.get_world_size())
    held = list(_part_bytes(tuple(tensor.shape), tensor.element_size(), tuple(cuts), layout))
    held[dist.get_rank()] = private.local_part(tensor).numel() * tensor.element_size()
    names = tuple(map(_name, tensor.placements))
    return Placement(placements=names, mesh=tuple(mesh.shape), rank_bytes=tuple(held))


def shard_like(whole: Tensor, model_tensor: Any) -> Tensor:
    """Stored values, in the form that a model's tensor loads. Each rank keeps only its part."""
    if not private.is_dtensor(model_tensor):
        return whole
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = model_tensor.device_mesh, model_tensor.placements
    with torch.no_grad():
        return distribute_tensor(whole, mesh, placements, src_data_rank=None).clone()


def _gathered(tensor: Any) -> Tensor:
    # On a mesh of several axes torch advises how to gather faster, which is not for the user.
    log = logging.getLogger("torch.distributed.tensor._redistribute")
    with attribute_set(log, "disabled", True):
        return tensor.detach().full_tensor()  # type: ignore[no-any-return]


def _name(placement: Any) -> str:
    if hasattr(placement, "dim"):
        return f"Shard({placement.dim})"
    return "Replicate" if placement.is_replicate() else "Partial"


class _Layout:
    """Each rank's place in a mesh. Compared by identity, which makes a cheap key."""

    def __init__(self, shape: tuple[int, ...], places: list[tuple[int, ...]]) -> None:
        self.shape, self.places = shape, places


@lru_cache(maxsize=16)
def _coordinates(members: tuple[int, ...], shape: tuple[int, ...], world_size: int) -> _Layout:
    """A rank outside a slice of a larger mesh has the matching place in a slice of its own."""
    steps = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    gaps = [
        abs(members[step] - members[0]) if size > 1 else 1
        for step, size in zip(steps, shape, strict=True)
    ]
    index = {rank: at for at, rank in enumerate(members)}

    def place(rank: int) -> tuple[int, ...]:
        at, strides = (index[rank], steps) if rank in index else (rank, gaps)
        return tuple(at // stride % size for stride, size in zip(strides, shape, strict=True))

    return _Layout(shape, [place(rank) for rank in range(world_size)])


@lru_cache(maxsize=256)
def _part_bytes(
    shape: tuple[int, ...], itemsize: int, cuts: tuple[tuple[int, int], ...], layout: _Layout
) -> tuple[int, ...]:
    """`cuts` are (axis of the mesh, axis of the tensor). Parts are sized as by `torch.chunk`."""

    def part(place: tuple[int, ...]) -> int:
        sizes = list(shape)
        for axis, dim in cuts:
            full = -(-sizes[dim] // layout.shape[axis])
            sizes[dim] = max(0, min(full, sizes[dim] - full * place[axis]))
        return prod(sizes) * itemsize

    return tuple(map(part, layout.places))
