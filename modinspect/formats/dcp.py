"""`torch.distributed.checkpoint`: a pickled `.metadata`, and shards of `torch.save` files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from modinspect.formats import torch_zip
from modinspect.formats.inert import Global, Object
from modinspect.formats.limits import MAX_NESTING, damaged, truncated
from modinspect.formats.rebuild import Rebuilder, is_tensor, size_of
from modinspect.formats.references import find_nothing
from modinspect.formats.sections import inventory_of
from modinspect.formats.source import Source
from modinspect.formats.spans import Span
from modinspect.formats.storages import Dense, checked_shape
from modinspect.formats.walk import Walker
from modinspect.report.inventory import Entry, Inventory
from modinspect.tensors.dtypes import itemsize
from modinspect.text import some

if TYPE_CHECKING:
    from numpy.typing import NDArray

Shape = tuple[int, ...]
_MALFORMED = (LookupError, ValueError, TypeError, AttributeError)


class _Piece(Struct, frozen=True):
    """One part of one value. `origin` is the index of a tensor part's first element."""

    origin: Shape | None
    shard: Source
    span: Span
    transformed: bool  # compressed or encrypted by an extension

    def open(self) -> tuple[Any, Rebuilder]:
        with self.shard.blamed():
            return torch_zip.saved_inside(self.shard.inner(self.span))


class Assembled(Struct, frozen=True):
    """An entry's `read`."""

    name: str
    shape: Shape
    dtype: str
    pieces: list[_Piece]
    transposed: bool = False

    def __call__(self) -> Iterator[NDArray[Any]]:
        from modinspect.formats.elements import read_assembled

        return read_assembled(self.shape, self.dtype, self.parts())

    def parts(self) -> list[tuple[Shape, Dense]]:
        parts = [(piece.origin or (), self.part(piece)) for piece in self.pieces]
        return [(at[::-1], dense.transposed()) for at, dense in parts] if self.transposed else parts

    def part(self, piece: _Piece) -> Dense:
        # Its own unpickler: one budget would not last through every part of a large model.
        root, rebuilder = replace(piece, shard=Source(piece.shard.path)).open()
        with piece.shard.blamed():
            dense = rebuilder.entry(self.name, root).read if is_tensor(root) else None
            fits = type(dense) is Dense and len(dense.shape) == len(piece.origin or ()) == len(
                self.shape
            )
            if type(dense) is not Dense or not fits or dense.dtype != self.dtype:
                raise damaged(f"its part of {self.name} is not what .metadata describes")
        return dense


def read(source: Source, key: str | None) -> Inventory:
    tree: dict[Any, Any] = {}
    unread = []
    try:
        metadata = source.unpickler.read(source.span).attributes
        pieces, paths = _pieces(source, metadata), metadata.get("planner_data") or {}
        for name, described in metadata["state_dict_metadata"].items():
            is_tensor = described.class_name == "TensorStorageMetadata"
            stored = pieces[name]
            # torch loads a tensor's parts with `weights_only`, and any other value without.
            if not is_tensor and any(piece.transformed for piece in stored):
                unread.append(name)
            value = _entry(name, described.attributes, stored) if is_tensor else _value(stored)
            _insert(tree, paths.get(name, (name,)), value)
    except _MALFORMED as error:
        raise damaged("it does not describe a distributed checkpoint") from error
    _scan_rank_metadata(source)
    inventory = inventory_of("dcp", tree, Walker(Rebuilder(find_nothing)), key)
    note = "A distributed checkpoint keeps no ties: a tied tensor is stored under each name."
    problem = (
        f"{source.path.parent} has {some(unread)} compressed, so what it would run is unknown."
    )
    return replace(inventory, notes=(*inventory.notes, note), unread=(problem,) if unread else ())


def _scan_rank_metadata(source: Source) -> None:
    """torch falls back on these."""
    for path in sorted(source.path.parent.glob("__*.metadata")):
        source.unpickler.read(source.other(path).span)


def _pieces(source: Source, metadata: dict[str, Any]) -> dict[str, list[_Piece]]:
    shards: dict[str, Source] = {}
    pieces = defaultdict(list)
    for index, info in metadata["storage_data"].items():
        what, where = index.value.attributes, info.attributes
        name, file, start, size = (
            what["fqn"],
            where["relative_path"],
            where["offset"],
            where["length"],
        )
        if (type(name), type(file), type(start), type(size)) != (str, str, int, int):
            raise TypeError
        if file not in shards:
            shards[file] = source.member(file)
        shard = shards[file]
        if start + size > shard.span.size:
            with shard.blamed():
                raise truncated(f"it ends before its part of {name}")
        origin = what.get("offset") and checked_shape(name, size_of(what["offset"]))
        transformed = bool(where.get("transform_descriptors"))
        pieces[name].append(_Piece(origin, shard, shard.span.part(start, size), transformed))
    return pieces


def _entry(name: str, described: dict[str, Any], pieces: list[_Piece]) -> Entry:
    properties = described["properties"]
    dtype = (properties.attributes.get("dtype") or properties.state[0]).name.removeprefix("torch.")
    shape = checked_shape(name, size_of(described["size"]))
    chunks = [checked_shape(name, size_of(c.attributes["sizes"])) for c in described["chunks"]]
    numel = prod(shape)
    if sum(map(prod, chunks)) < numel or (numel and not pieces):
        raise damaged(f"its shards hold only a part of {name}")
    readable = not any(piece.transformed for piece in pieces)
    read = Assembled(name, shape, dtype, pieces)
    size = itemsize(dtype) or (read.part(pieces[0]).view.itemsize if readable and pieces else 1)
    nbytes = numel * size
    if readable and nbytes > sum(piece.span.size for piece in pieces):
        raise damaged(f"the shape {list(shape)} of {name} does not fit its shards")
    return Entry(
        name=name,
        kind="unknown",
        shape=shape,
        dtype=dtype,
        nbytes=nbytes,
        read=read if readable else None,
    )


def _value(pieces: list[_Piece]) -> Any:
    """Only what is plain is kept: a tensor in it would lie in a file of its own."""
    values = [piece.open()[0] for piece in pieces if not piece.transformed]
    is_plain = values and type(values[0]) in (int, float, str, bool, type(None), Global)
    return values[0] if is_plain else Object("object", ())


def _insert(tree: dict[Any, Any], path: tuple[Any, ...], value: Any) -> None:
    if len(path) > MAX_NESTING or not all(type(key) in (str, int) for key in path):
        raise ValueError
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value
