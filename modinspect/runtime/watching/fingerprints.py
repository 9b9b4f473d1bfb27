"""Cheap questions about values, which make no copy of a tensor."""

import zlib

import torch
from torch import Tensor

from modinspect.runtime import private
from modinspect.runtime.model.equality import plain

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLE = 512
_GLANCE = 256


def checksum(tensor: Tensor) -> int:
    """Differs after almost any change. Versions would not do: a fused optimizer raises none."""
    values = _flat(tensor)
    integers = _INTEGERS[values.itemsize]
    # A sum in the same type wraps around, and needs no temporary.
    total = int(values.view(integers).sum(dtype=integers))
    return total ^ zlib.crc32(sample(values).view(torch.uint8).cpu().numpy().tobytes()) << 64


def sample(tensor: Tensor) -> Tensor:
    """A copy of a few hundred elements, from the same places each time."""
    values = _flat(tensor)
    stride = len(values) // _SAMPLE | 1
    return values[::stride].clone(memory_format=torch.contiguous_format)


def is_nonzero(tensor: Tensor | None) -> bool:
    if tensor is None:
        return False
    values = _flat(tensor)
    return bool(values[:_GLANCE].any() or values.count_nonzero())


def largest(tensor: Tensor) -> float:
    values = _flat(tensor)
    return max(abs(float(end)) for end in values.aminmax()) if len(values) else 0.0


def is_nan(loss: Tensor) -> bool:
    readable = loss.numel() == 1 and not private.is_inside_transform(loss)
    return readable and bool(_flat(loss).isnan().any())


def _flat(tensor: Tensor) -> Tensor:
    values = plain(tensor)
    if values.is_meta or type(values).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return torch.zeros(0)  # it has no values of its own to read
    if not values.is_contiguous():  # such as channels_last
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
