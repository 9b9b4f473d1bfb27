"""The memory that a kernel takes and gives back inside one operator, which no result shows."""

from typing import Any

import torch
from torch import Tensor

from modinspect.runtime.recording.operators import Args


def workspace(name: str, args: Args, result: Any) -> int:
    """An estimate in bytes. A convolution copies its tensors into the layout that it works in."""
    if not name.startswith("aten.convolution") or args[0].layout != torch.strided:
        return 0
    if name == "aten.convolution":
        input, weight, _, stride, _, _, transposed, *_ = args
        given = [input]
        scatters = transposed and max(stride) > 1
        blocked = max(input.nbytes + weight.nbytes, result.nbytes * (1 + scatters))
    elif name == "aten.convolution_backward":
        gradient, input, weight, _, stride, _, _, transposed, *_, wanted = args
        given = [gradient, input]
        scatters = not transposed and max(stride) > 1 and wanted[0]
        is_depthwise = weight.shape[1] == 1 < input.shape[1]
        both = input.nbytes + (0 if is_depthwise else gradient.nbytes)
        blocked = max(both, 2 * input.nbytes * scatters, weight.nbytes)
    else:
        return 0
    if _is_channels_last(input) or _is_channels_last(weight):
        return sum(tensor.nbytes for tensor in given if tensor.stride(1) != 1)
    # On one thread, torch takes a small batch through a 1×1 filter as a product of matrices.
    if {*weight.shape[2:], *stride} == {1} and len(input) < 16 and torch.get_num_threads() == 1:
        blocked = 0
    return int(blocked + sum(tensor.nbytes for tensor in given if not tensor.is_contiguous()))


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 3 and tensor.stride(1) == 1 and not tensor.is_contiguous()
