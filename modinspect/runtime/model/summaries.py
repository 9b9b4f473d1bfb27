"""The range, mean and deviation of a tensor's values, and its norm, in few passes."""

from functools import reduce
from math import hypot, isfinite, sqrt

from torch import Tensor

from modinspect.runtime import private
from modinspect.runtime.model.equality import as_array, plain
from modinspect.tensors.values import Summary, careful_summary

_CHUNK_ELEMENTS = 1 << 18  # stays in the processor's cache from one reduction to the next
# Outside these sizes, a square overflows or vanishes in float32.
_QUICK_SIZES = 1e-12, 1e12


def summary_of(tensor: Tensor) -> Summary:
    """A complex number counts as its magnitude, as in `params --stats`."""
    with private.unwatched():
        values = _flat(tensor)
        omitted = tensor.numel() - values.numel() if "sparse" in str(tensor.layout) else 0
        zeros = Summary.of_zeros(omitted)
        return reduce(Summary.merged, map(_summary_of_chunk, _chunks(values)), zeros)


def norm_of(tensor: Tensor) -> float | None:
    """The Euclidean norm, or None if it is not finite."""
    with private.unwatched():
        chunks = _chunks(_flat(tensor))
        norm = hypot(*(sqrt(float(chunk.dot(chunk))) for chunk in map(_widened, chunks)))
        if not _QUICK_SIZES[0] < norm < _QUICK_SIZES[1]:
            norm = hypot(*(float(chunk.cpu().double().norm()) for chunk in chunks))
    return norm if isfinite(norm) else None


def _flat(tensor: Tensor) -> Tensor:
    values = plain(tensor)
    if not values.is_contiguous():
        # The order does not matter, and in that of memory most layouts need no copy.
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return (values.abs() if values.is_complex() else values).reshape(-1)


def _chunks(values: Tensor) -> tuple[Tensor, ...]:
    if values.numel() > _CHUNK_ELEMENTS:
        return tuple(values.split(_CHUNK_ELEMENTS if values.is_cpu else 64 * _CHUNK_ELEMENTS))
    return (values,) if values.numel() else ()


def _widened(chunk: Tensor) -> Tensor:
    return chunk.float() if chunk.itemsize < 4 else chunk


def _summary_of_chunk(chunk: Tensor) -> Summary:
    chunk, count = _widened(chunk), chunk.numel()
    least, most = map(float, chunk.aminmax())
    if least == most == 0:
        return Summary.of_zeros(count)
    if not _QUICK_SIZES[0] < max(-least, most) < _QUICK_SIZES[1]:
        return careful_summary(as_array(chunk))
    mean, power = float(chunk.sum()) / count, float(chunk.dot(chunk))
    squares = power - mean * mean * count
    if squares < power / 10:  # the mean is large, and the subtraction has lost the digits
        return careful_summary(as_array(chunk))
    zeros = count - int(chunk.bool().count_nonzero()) if least <= 0 <= most else 0
    return Summary(count, least, most, mean, squares, zeros)
