"""Copies of the tensors that a run may write to, and versions of the rest."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from modinspect.runtime import private
from modinspect.runtime.source import names_in_methods
from modinspect.runtime.tree import Tree, own_tensors

# Copying every weight would double the memory and the time. Few models write to one in forward.
_COPY_ALL_UNDER_BYTES = 16 << 20
_ALWAYS_COPY_UNDER_BYTES = 64 << 10
_COPY_ON_SUSPICION_BYTES = 1 << 30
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
        tensors = {id(tensor): ("", "buffer", tensor) for tensor in loose} | named
        usable = [entry for entry in tensors.values() if _has_values(entry[2])]
        copy_all = sum([tensor.nbytes for _, _, tensor in usable]) < _COPY_ALL_UNDER_BYTES
        wanted = set() if copy_all else written()

        self._storages: list[tuple[Tensor, Tensor]] = []
        self._versions: list[tuple[str, Tensor, int, Tensor]] = []
        # Joined by dtype and device, a thousand small tensors are copied and compared at once.
        groups: defaultdict[Any, list[Tensor]] = defaultdict(list)
        for name, kind, tensor in usable:
            data = tensor.data
            self._storages.append((tensor, data))
            small = copy_all or data.nbytes < _ALWAYS_COPY_UNDER_BYTES
            if not data.numel():
                continue  # an observer resizes such a tensor, and setting its storage undoes that
            if small or kind != "parameter" or id(tensor) in wanted:
                groups[data.dtype, data.device].append(data)
            else:
                self._versions.append(
                    (name, tensor, private.version(tensor), _sample(data).clone())
                )
        self._copies = [(group, _flat_bytes(group).clone()) for group in groups.values()]

    def restore(self) -> list[str]:
        """Return the names of those that changed and have no copy."""
        for tensor, data in self._storages:
            if not tensor.is_set_to(data):
                tensor.data = data
        for group, saved in self._copies:
            if not torch.equal(_flat_bytes(group), saved):
                parts = saved.view(group[0].dtype).split([data.numel() for data in group])
                for data, part in zip(group, parts, strict=True):
                    if not torch.equal(_flat_bytes([data]), part.view(torch.uint8)):
                        data.copy_(part.view(data.shape))
        return [
            name
            for name, tensor, version, sample in self._versions
            if private.version(tensor) != version or not torch.equal(_sample(tensor.data), sample)
        ]


def _has_values(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_inference())
    )


def _flat_bytes(group: list[Tensor]) -> Tensor:
    """As bytes, so that NaN equals itself."""
    flat = private.concatenate_flat(group).resolve_conj().resolve_neg()
    # One element counts as contiguous whatever its stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _sample(data: Tensor) -> Tensor:
    """A write through `.data` leaves the version as it was."""
    flat = data.view(-1) if data.is_contiguous() else data[(0,) * (data.dim() - 1)]
    return _flat_bytes([flat[:: flat.numel() // 61 + 1]])


def likely_written(tree: Tree) -> set[int]:
    """The tensors under each module whose code suggests that it updates weights, smallest first."""
    writing = {cls for cls in {type(module) for module in tree.modules} if _may_write(cls)}
    suspects: dict[int, Tensor] = {}
    for module in tree.modules:
        renorms = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        if renorms or type(module) in writing:
            suspects |= {id(t): t for inner in Tree(module).modules for t in own_tensors(inner)}
    chosen, room = set(), _COPY_ON_SUSPICION_BYTES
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
