"""Making a quantized tensor from its stored integers, which torch offers no public way to do."""

import torch
from torch import Tensor


def per_tensor(integers: Tensor, scale: float, zero: int) -> Tensor:
    return torch._make_per_tensor_quantized_tensor(integers, scale, zero)


def per_channel(integers: Tensor, scales: Tensor, zeros: Tensor, axis: int) -> Tensor:
    return torch._make_per_channel_quantized_tensor(integers, scales, zeros, axis)
