"""Copies of the tensors that a run may write to, and versions of the rest."""

import ctypes
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from modinspect.runtime import private
from modinspect.runtime.model.source import names_in_methods
from modinspect.runtime.model.tree import Tree, own_tensors

# Copying every weight would double the memory and the time. Few models write to one in forward.
_COPY_ALL_UNDER_BYTES = 16 << 20
_ALWAYS_COPY_UNDER_BYTES = 64 << 10
_LARGEST_COPY_BYTES = 1 << 30
# Slicing this copies bytes from an address, in a tenth of the time of `ctypes.string_at`.
_MEMORY: Any = (ctypes.c_char * sys.maxsize).from_address(0)
_SETTING_UP = re.compile(r"init|reset|load|pretrained|tie|resize")


class Copies:
    """`named` has the name, kind and tensor by id. `loose` tensors are copied as buffers are.

    `written` gives the ids of large parameters to copy all the same.
    """

    def __init__(
        self,
        named: dict[int, tuple[str, Any, Tensor]],
        loose: list[Tensor],
        written: Callable[[], set[int]],
    ) -> None:
        tensors = {id(t): ("", "buffer", t) for t in loose} | named if loose else named
        held = [entry for entry in tensors.values() if _has_values(entry[2])]
        self._tensors = [tensor for _, _, tensor in held]
        self._data = [tensor.data for tensor in self._tensors]
        sizes = [data.nbytes for data in self._data]
        copy_all = sum(sizes) < _COPY_ALL_UNDER_BYTES
        wanted = set() if copy_all else written()

        self._copied = self._data if copy_all else []
        self._versions: list[tuple[str, Tensor, int, bytes]] = []
        undecided = () if copy_all else zip(held, self._data, sizes, strict=True)
        for (name, kind, tensor), data, size in undecided:
            copies = size < _ALWAYS_COPY_UNDER_BYTES or kind != "parameter" or id(tensor) in wanted
            if copies and size < _LARGEST_COPY_BYTES:
                self._copied.append(data)
            else:
                self._versions.append((name, tensor, private.version(tensor), _sample(data)))
        self._copies = list(map(_bytes_of, self._copied))

    def restore(self) -> list[str]:
        """Return the names of those that changed and have no copy."""
        for tensor, data in zip(self._tensors, self._data, strict=True):
            if not tensor.is_set_to(data):  # it was given new data, or resized
                tensor.data = data
        for data, saved in zip(self._copied, self._copies, strict=True):
            if saved and _bytes_of(data) not in (saved, b""):
                _write(data, saved)
        return [
            name or "a plain tensor attribute"
            for name, tensor, version, sample in self._versions
            if private.version(tensor) != version or _sample(tensor.data) != sample
        ]


def _has_values(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_inference())
    )


def _bytes_of(data: Tensor) -> bytes:
    """NaN equals itself here, and no operator runs: a thousand small tensors take a millisecond."""
    if not (start := data.data_ptr()):
        return b""  # empty, or its storage has been freed
    if not (data.is_cpu and data.is_contiguous()) or data.is_conj():
        data = data.cpu().resolve_conj().contiguous()
        start = data.data_ptr()
    return _MEMORY[start : start + data.nbytes]  # type: ignore[no-any-return]


def _write(data: Tensor, saved: bytes) -> None:
    if data.is_cpu and data.is_contiguous() and not data.is_conj():
        ctypes.memmove(data.data_ptr(), saved, len(saved))
        return
    values = torch.frombuffer(bytearray(saved), dtype=data.dtype).view(data.shape)
    # An expanded tensor can be written only through one copy of what it repeats.
    once = tuple(slice(None if stride else 1) for stride in data.stride())
    data[once].copy_(values[once])


def _sample(data: Tensor) -> bytes:
    """A write through `.data` leaves the version as it was."""
    flat = data.view(-1) if data.is_contiguous() else data[(0,) * (data.dim() - 1)]
    return _bytes_of(flat[:: flat.numel() // 61 + 1])


def likely_written(tree: Tree) -> set[int]:
    """The tensors under each module whose code suggests that it updates weights, smallest first."""
    writing = {cls for cls in {type(module) for module in tree.modules} if _may_write(cls)}
    suspects: dict[int, Tensor] = {}
    for module in tree.modules:
        renorms = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        if renorms or type(module) in writing:
            suspects |= {id(t): t for inner in Tree(module).modules for t in own_tensors(inner)}
    chosen, room = set(), _LARGEST_COPY_BYTES
    for tensor in sorted(filter(_has_values, suspects.values()), key=Tensor.numel):
        if (room := room - tensor.nbytes) >= 0:
            chosen.add(id(tensor))
    return chosen


def _may_write(cls: type) -> bool:
    return any(
        "data" in names or ("no_grad" in names and any(name.endswith("_") for name in names))
        for method, names in names_in_methods(cls).items()
        if not _SETTING_UP.search(method)
    )
