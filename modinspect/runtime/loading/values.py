"""What our own reader found in a file, made into torch's values with nothing unpickled."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from modinspect.formats import copying
from modinspect.formats.derived import Dequantized, Sparse
from modinspect.formats.storages import Dense
from modinspect.report.inventory import Entry, Opaque
from modinspect.runtime.private import quantized

_INTEGERS = {"qint8": torch.int8, "quint8": torch.uint8, "qint32": torch.int32}


def cannot_hold(value: Any) -> str | None:
    """What in an entry or a plain value this torch could not load with `weights_only`."""
    if isinstance(value, Entry):
        if not isinstance(getattr(torch, str(value.dtype), None), torch.dtype):
            return f"{value.dtype}, which torch {torch.__version__} lacks"
        return None if value.read else value.layout
    if isinstance(value, Opaque):
        return None if _dtype_named(value) else value.kind
    if isinstance(value, dict):
        value = list(value.values())
    return (
        next(filter(None, map(cannot_hold, value)), None)
        if isinstance(value, list | tuple)
        else None
    )


def _dtype_named(value: Opaque) -> torch.dtype | None:
    found = vars(torch).get(value.kind.removeprefix("torch.")) if value.is_name else None
    return found if isinstance(found, torch.dtype) else None


def tensor_over(buffer: Any, start: int, entry: Entry, dtype: torch.dtype | None = None) -> Tensor:
    dtype, shape = dtype or getattr(torch, str(entry.dtype)), entry.shape or ()
    if not prod(shape):
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(buffer, dtype=dtype, count=prod(shape), offset=start).view(shape)


def made(value: Any) -> Any:
    """A value in memory, with a tensor for each entry in it."""
    match value:
        case Entry(read=Sparse() as read):
            parts = [made(part) for part in read.parts]
            if value.layout == "sparse_coo":
                coo: Any = torch.sparse_coo_tensor
                return coo(*parts, value.shape, is_coalesced=read.coalesced, check_invariants=True)
            compressed: Any = torch.sparse_compressed_tensor
            layout = getattr(torch, str(value.layout))
            return compressed(*parts, value.shape, layout=layout, check_invariants=True)
        case Entry(read=Dequantized() as read):
            integers = made(read.dense)
            if read.axis is None:
                return quantized.per_tensor(integers, read.scale, read.zero)
            scales, zeros = (torch.as_tensor(made(each)) for each in (read.scale, read.zero))
            return quantized.per_channel(integers, scales, zeros, read.axis)
        case Dense():
            entry = Entry(name="", kind="unknown", shape=value.shape, dtype=value.dtype, read=value)
            return tensor_over(_bytes_of(value), 0, entry, _INTEGERS.get(value.dtype))
        case Entry():
            return tensor_over(_bytes_of(value.read), 0, value)
        case Opaque():
            return _dtype_named(value)
        case dict():
            return {key: made(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(made, value))
    return value


def _bytes_of(read: Any) -> bytearray:
    whole = bytearray()
    for block in copying.bytes_of(read):
        whole += block
    return whole
