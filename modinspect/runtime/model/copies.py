"""The values of a model's tensors, kept so that they can be put back without doubling its memory.

A small model's tensors are copied at the start, as are a large model's small ones. Each of the
others is copied to a temporary file just before the first operator that writes to it.
"""

import ctypes
import sys
import tempfile
from collections.abc import Iterable
from functools import cached_property
from operator import attrgetter
from typing import IO, Any

import torch
from torch import Tensor, nn

from modinspect.errors import InspectError
from modinspect.runtime import private
from modinspect.runtime.model.storages import dense_parts, is_dense, storages_of

COPIED_AT_START_BYTES = 16 << 20
_SMALL_BYTES = 64 << 10
_CHUNK_BYTES = 4 << 20
# Slicing this copies bytes from an address, in a tenth of the time of `ctypes.string_at`.
_MEMORY: Any = (ctypes.c_char * sys.maxsize).from_address(0)
_PLAIN = (Tensor, nn.Parameter)
_traits = attrgetter("is_cpu", "layout", "is_nested", "is_quantized")
_ON_THE_CPU = (True, torch.strided, False, False)


class Copies:
    """Each tensor is visited once at each end: with thousands, every further pass shows."""

    def __init__(self) -> None:
        self._known: set[int] = set()
        self._room = COPIED_AT_START_BYTES
        # Each tensor with its data, its version, its address if it is small, and any copy.
        self._tensors: list[tuple[Tensor, Tensor, int, int, bytes]] = []
        self._sparse: list[tuple[Tensor, Tensor, int]] = []
        self._on_disk: list[tuple[Tensor, int]] = []  # with the place in the file
        # By id(storage): the tensors with no copy yet, each with its data and a mark of its values.
        self.waiting: dict[int, list[tuple[Tensor, Tensor, object]]] = {}

    def add(self, tensors: Iterable[Tensor]) -> None:
        known, room, note = self._known, self._room, self._tensors.append
        if not (fresh := {id(tensor): tensor for tensor in tensors if id(tensor) not in known}):
            return
        known.update(fresh)
        larger: list[Tensor] = []
        with private.unwatched():
            for tensor in fresh.values():
                is_direct = type(tensor) in _PLAIN and _traits(tensor) == _ON_THE_CPU
                is_direct = is_direct and tensor.is_contiguous() and not tensor.is_inference()
                if (
                    is_direct
                    and (size := tensor.nbytes) < _SMALL_BYTES
                    and size <= room
                    and (start := tensor.data_ptr())
                ):
                    room -= size
                    saved = _MEMORY[start : start + size]
                    note((tensor, tensor.data, private.version(tensor), start, saved))
                else:
                    larger += self._parts_of(tensor)
            # Once operators must be watched at all, more copies would only take time.
            largest = room if sum(tensor.nbytes for tensor in larger) <= room else _SMALL_BYTES
            for tensor in larger:
                data, fits = tensor.data, tensor.nbytes <= min(room, largest)
                note((tensor, data, private.version(tensor), 0, _bytes_of(data) if fits else b""))
                if fits:
                    room -= data.nbytes
                else:
                    entry = tensor, data, _mark(tensor)
                    self.waiting.setdefault(id(data.untyped_storage()), []).append(entry)
        self._room = room

    def _parts_of(self, tensor: Tensor) -> list[Tensor]:
        """Those that hold its values. A sparse one is copied whole, as a write may replace them."""
        if "sparse" in str(tensor.layout) and not tensor.is_meta:
            self._sparse.append((tensor, tensor.detach().clone(), private.version(tensor)))
            return []
        parts = (p for p in dense_parts(tensor) if is_dense(p) and not p.is_meta)
        own = (p for p in parts if type(p).__torch_dispatch__ is private.PLAIN_DISPATCH)
        return [part for part in own if not part.is_inference()]

    def before_write(self, tensor: Tensor) -> None:
        """Copy all that shares the tensor's memory. If that fails, the write must not happen."""
        for key in map(id, storages_of(tensor)):
            if key in self.waiting:
                with private.unwatched():
                    for _, data, _ in self.waiting[key]:
                        self._spill(data)
                del self.waiting[key]

    def spill_all(self) -> None:
        """Where nothing will tell of a write."""
        for entries in list(self.waiting.values()):
            self.before_write(entries[0][1])

    def restore(self) -> list[Tensor]:
        """Return those that were written where no operator showed it, and so have no copy."""
        with private.unwatched():
            waiting = (entry for entries in self.waiting.values() for entry in entries)
            lost = {id(t): t for t, data, mark in waiting if t.is_set_to(data) and _mark(t) != mark}
            # Where two copies overlap, the earlier one has the older values.
            for chunk, place in reversed(self._on_disk):
                self._file.seek(place)
                _put_back(chunk, self._file.read(chunk.nbytes))
            if "_file" in vars(self):
                self._file.close()
            for tensor, data, version, start, saved in reversed(self._tensors):
                if not tensor.is_set_to(data) or tensor.dtype is not data.dtype:
                    tensor.data = data  # it was given new data, or resized
                if not start or start != data.data_ptr():
                    _put_back(data, saved)
                elif _MEMORY[start : start + len(saved)] != saved:
                    ctypes.memmove(start, saved, len(saved))
                # Or autograd would refuse a backward pass that the caller has yet to run.
                if private.version(tensor) != version and id(tensor) not in lost:
                    private.set_version(tensor, version)
            for tensor, values, version in self._sparse:
                if private.version(tensor) != version:
                    with torch.no_grad():
                        tensor.zero_().resize_as_sparse_(values).copy_(values)
        return list(lost.values())

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(buffering=0)

    def _spill(self, data: Tensor) -> None:
        try:
            for chunk in _chunks(data):
                place = self._file.tell()
                unwritten = memoryview(_bytes_of(chunk))
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
                self._on_disk.append((chunk, place))
        except OSError as error:
            raise InspectError(
                f"The model writes to its own weights, and their old values cannot be kept: "
                f"{error.strerror}. Set TMPDIR to a folder that has room for them."
            ) from error


def _chunks(data: Tensor) -> list[Tensor]:
    if data.nbytes <= _CHUNK_BYTES:
        return [data]
    axis = max(range(data.dim()), key=lambda axis: (data.shape[axis] > 1, data.stride(axis)))
    return [chunk for half in data.chunk(2, axis) for chunk in _chunks(half)]


def _bytes_of(data: Tensor) -> bytes:
    """NaN equals itself here, and no operator runs: a thousand small tensors take a millisecond."""
    if not (start := data.data_ptr()):
        return b""  # empty, or its storage has been freed
    if not (data.is_cpu and data.is_contiguous()) or data.is_conj():
        data = data.detach().cpu().resolve_conj().contiguous()
        start = data.data_ptr()
    return _MEMORY[start : start + data.nbytes]  # type: ignore[no-any-return]


def _put_back(data: Tensor, saved: bytes) -> None:
    if not saved or _bytes_of(data) in (saved, b""):
        return  # memory that did not change may be read-only
    if data.is_cpu and data.is_contiguous() and not data.is_conj():
        ctypes.memmove(data.data_ptr(), saved, len(saved))
        return
    values = torch.frombuffer(bytearray(saved), dtype=data.dtype).view(data.shape)
    # An expanded tensor can be written only through one copy of what it repeats.
    once = tuple(slice(None if stride else 1) for stride in data.stride())
    data[once].copy_(values[once])


def _mark(tensor: Tensor) -> tuple[int, bytes]:
    """The version and a sample of the values, since a write through `.data` leaves the version."""
    data = tensor.data
    if not data.untyped_storage().nbytes():
        return private.version(tensor), b""
    flat = data.view(-1) if data.is_contiguous() else data[(0,) * (data.dim() - 1)]
    return private.version(tensor), _bytes_of(flat[:: flat.numel() // 61 + 1])
