"""A stored tensor's elements as numpy arrays, a bounded piece at a time."""

from collections.abc import Iterator
from functools import cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modinspect.formats.limits import BadFile
from modinspect.formats.spans import Span
from modinspect.formats.storages import Dense, reach
from modinspect.report.inventory import CHUNK_ELEMENTS

Array = NDArray[Any]

_BLOCK_BYTES = 1 << 25
_MAX_REPEATED = 1 << 30

# dtype -> exponent bits, mantissa bits, bias, and the codes that are not numbers
_SMALL_FLOATS = {
    "float8_e4m3fn": (4, 3, 7, (0x7F, 0xFF)),
    "float8_e4m3fnuz": (4, 3, 8, (0x80,)),
    "float8_e5m2fnuz": (5, 2, 16, (0x80,)),
}
_STORED_AS = {
    "bool": "uint8",
    "bfloat16": "uint16",
    "complex32": "uint32",
    "qint8": "int8",
    "quint8": "uint8",
    "qint32": "int32",
}


def read_dense(dense: Dense) -> Iterator[Array]:
    view, numel = dense.view, prod(dense.shape)
    if numel == 0:
        return
    if numel > max(_MAX_REPEATED, dense.storage.size):
        raise BadFile(f"A tensor repeats its elements {numel:,} times, too often to read them.")
    stored = _stored_dtype(dense.dtype, view.itemsize)
    strides = tuple(stride * view.itemsize for stride in view.strides)
    with dense.storage.locate(dense.storage.key).seekable() as span:
        for offset, shape, steps in _blocks(view.offset, dense.shape, strides, view.itemsize):
            block = _gather(span, offset, shape, steps, stored).reshape(-1)
            if dense.storage.big_endian:
                block = block.byteswap()
            for start in range(0, block.size, CHUNK_ELEMENTS):
                yield widen(block[start : start + CHUNK_ELEMENTS], dense.dtype)


def widen(raw: Array, dtype: str) -> Array:
    """The numbers that stored bits stand for, where numpy has no such dtype."""
    if dtype == "bool":
        return np.not_equal(raw, 0)
    if dtype == "bfloat16":
        return (raw.astype(np.uint32) << 16).view(np.float32)
    if dtype == "float8_e5m2":
        return (raw.astype(np.uint16) << 8).view(np.float16)
    if dtype == "complex32":
        return raw.view(np.float16).astype(np.float32).view(np.complex64)
    if dtype in _SMALL_FLOATS or dtype == "float8_e8m0fnu":
        return _table(dtype).take(raw)
    return raw


def _stored_dtype(dtype: str, itemsize: int) -> "np.dtype[Any]":
    name = _STORED_AS.get(dtype, dtype)
    return np.dtype(name if name in np.sctypeDict else f"u{itemsize}")


@cache
def _table(dtype: str) -> Array:
    codes = np.arange(256)
    if dtype == "float8_e8m0fnu":
        return np.append(2.0 ** (codes[:255] - 127), np.nan).astype(np.float32)
    exponent_bits, mantissa_bits, bias, nans = _SMALL_FLOATS[dtype]
    exponent = codes >> mantissa_bits & (1 << exponent_bits) - 1
    fraction = (codes & (1 << mantissa_bits) - 1) / (1 << mantissa_bits) + (exponent > 0)
    table = np.where(codes & 0x80, -1, 1) * fraction * 2.0 ** (np.maximum(exponent, 1) - bias)
    table[list(nans)] = np.nan
    return np.asarray(table, np.float32)


def _blocks(
    offset: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> Iterator[tuple[int, tuple[int, ...], tuple[int, ...]]]:
    """Cut a view, in row-major order, into views that are small enough to copy."""
    if prod(shape) * itemsize <= _BLOCK_BYTES:
        yield offset, shape, strides
        return
    rows = max(1, _BLOCK_BYTES // (prod(shape[1:]) * itemsize))
    for row in range(0, shape[0], rows):
        start = offset + row * strides[0]
        if rows == 1:
            yield from _blocks(start, shape[1:], strides[1:], itemsize)
        else:
            yield start, (min(rows, shape[0] - row), *shape[1:]), strides


def _gather(
    span: Span,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: "np.dtype[Any]",
) -> Array:
    """Copy a view out of the file. A transpose lies all over it, so map a little at a time."""
    block = np.empty(shape, dtype)
    pending = [(offset, block)]
    while pending:
        start, part = pending.pop()
        size = reach(part.shape, strides) - 1 + dtype.itemsize
        if size <= _BLOCK_BYTES:
            data, at = span.part(start, size).mapped()
            part[...] = np.ndarray(part.shape, dtype, data, at, strides)
            continue
        axis = max(range(part.ndim), key=lambda axis: (part.shape[axis] - 1) * strides[axis])
        half = part.shape[axis] // 2
        first, second = np.split(part, [half], axis)
        pending += [(start + half * strides[axis], second), (start, first)]
    return block
