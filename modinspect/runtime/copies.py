"""Copies of the tensors that a run may write to, and versions of the rest."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from modinspect.runtime import private
from modinspect.runtime.tree import Tree

# Copying every weight would double the memory and the time. Few models write to one in forward.
_COPY_ALL_UNDER_BYTES = 16 << 20
_ALWAYS_COPY_UNDER_BYTES = 64 << 10


class Copies:
    """`named` has the name, kind and tensor by id. `loose` tensors are copied as buffers are."""

    def __init__(
        self, named: dict[int, tuple[str, Any, Tensor]], loose: list[Tensor], tree: Tree
    ) -> None:
        tensors = {id(tensor): ("", "buffer", tensor) for tensor in loose} | named
        usable = [entry for entry in tensors.values() if _has_values(entry[2])]
        copy_all = sum([tensor.nbytes for _, _, tensor in usable]) < _COPY_ALL_UNDER_BYTES
        renormed = set() if copy_all else _renormed_weights(tree)

        self._storages: list[tuple[Tensor, Tensor]] = []
        self._versions: list[tuple[str, Tensor, int]] = []
        # Joined by dtype and device, a thousand small tensors are copied and compared at once.
        groups: defaultdict[Any, list[Tensor]] = defaultdict(list)
        for name, kind, tensor in usable:
            data = tensor.data
            self._storages.append((tensor, data))
            small = copy_all or data.nbytes < _ALWAYS_COPY_UNDER_BYTES
            if small or kind != "parameter" or id(tensor) in renormed:
                groups[data.dtype, data.device].append(data)
            else:
                self._versions.append((name, tensor, private.version(tensor)))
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
        return [name for name, tensor, was in self._versions if private.version(tensor) != was]


def _has_values(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_inference())
        and tensor.numel() > 0
    )


def _flat_bytes(group: list[Tensor]) -> Tensor:
    """As bytes, so that NaN equals itself."""
    return private.concatenate_flat(group).resolve_conj().view(torch.uint8)


def _renormed_weights(tree: Tree) -> set[int]:
    tables = (m for m in tree.modules if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {id(table.weight) for table in tables if table.max_norm is not None}
