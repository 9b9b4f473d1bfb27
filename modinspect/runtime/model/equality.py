"""Whether two tensors hold the same values: exactly, or but for rounding. NaN equals NaN."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from modinspect.runtime.model.nested import is_inexact
from modinspect.runtime.private.distributed import local_part

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128)
_MASKS_FROM = 1e4  # -1e9 among logits says nothing of their scale


def plain(tensor: Tensor) -> Tensor:
    """The values, as a dense tensor that every comparison takes."""
    tensor = local_part(tensor.detach())
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        sparse = "sparse" in str(tensor.layout)
        return tensor.to_sparse_coo().coalesce().values() if sparse else tensor.to_dense()
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def as_array(tensor: Tensor) -> NDArray[Any]:
    """A copy in a dtype that numpy has. Memory that `.numpy()` has shared can never be resized."""
    dtype = tensor.dtype
    if is_inexact(tensor) and dtype not in _NUMPY_FLOATS:
        dtype = torch.complex64 if tensor.is_complex() else torch.float32
    return tensor.detach().to("cpu", dtype, copy=True).numpy(force=True)


def identical(first: Tensor, second: Tensor) -> bool:
    first, second = plain(first), plain(second)
    if first.shape != second.shape:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def scale_of(tensor: Tensor) -> float:
    """The largest size among the values that are neither infinite nor a mask's."""
    if not tensor.numel():
        return 0.0
    sizes = tensor.abs().nan_to_num(0, 0, 0)
    masks_from = min(_MASKS_FROM, torch.finfo(tensor.dtype).max / 2)
    return float(sizes.masked_fill(sizes >= masks_from, 0).max())


def changed(
    before: Tensor, after: Tensor, tolerance: float | None = None, least_scale: float = 0.0
) -> Tensor:
    """Where two plain tensors of one shape differ, relative to the scale of the first.

    The default tolerance is what another order of summing explains.
    """
    if not is_inexact(before):
        return before != after
    if tolerance is None:
        tolerance = max(2e-5, 4 * torch.finfo(before.dtype).eps)
    atol = tolerance * max(scale_of(before), least_scale)
    return ~torch.isclose(before, after, rtol=tolerance, atol=atol, equal_nan=True)


def differ(before: Tensor, after: Tensor) -> bool:
    return before.shape != after.shape or bool(changed(before, after).any())
