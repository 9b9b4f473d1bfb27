"""Seeded tensors for specs, with values that the model can take."""

import re
from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from modinspect.errors import InspectError
from modinspect.runtime.inputs.specs import Spec
from modinspect.runtime.loading.memory import memory_bytes

WHOLE_NUMBERS = re.compile(r"(^|_)(ids?|idx|indices|index|tokens?|labels?|lengths?|lens?)$")
MASK = re.compile(r"mask$|^pad(ding)?$")
LENGTHS = re.compile(r"(^|_)(lengths?|lens?)$")
# True in these means "leave out", where in others it means "keep".
_EXCLUDING_MASK = re.compile(r"(padding|attn|src|tgt|memory)_mask$|^pad")


def make_tensors(specs: Sequence[Spec], ids: range, seed: int, *, fake: bool) -> list[Tensor]:
    """`ids` are the token ids that are safe to draw."""
    generator = torch.Generator().manual_seed(seed % 2**64)
    tensors = []
    for spec in specs:
        dtype: torch.dtype = getattr(torch, spec.dtype or "float32")
        if prod(spec.shape) * dtype.itemsize > (2**62 if fake else memory_bytes() or 2**62):
            raise InspectError(
                f"--input {spec} does not fit in memory. Make it smaller, or --fake."
            )
        if fake and prod(spec.shape) > 1 << 20:
            tensors.append(torch.empty(spec.shape, dtype=dtype, device="meta"))
        else:
            tensors.append(_values(spec, dtype, specs[0], ids, generator).to(dtype))
    return tensors


def _values(
    spec: Spec, dtype: torch.dtype, first: Spec, ids: range, generator: torch.Generator
) -> Tensor:
    name, shape = spec.name or "", spec.shape
    if MASK.search(name):
        return torch.full(shape, not _EXCLUDING_MASK.search(name))
    if dtype.is_complex:
        return torch.randn(shape, dtype=torch.complex64, generator=generator)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator)
    if dtype == torch.bool:
        return torch.ones(shape)
    if LENGTHS.search(name) and len(first.shape) > 1:
        return torch.full(shape, first.shape[first.stretch[0] if first.stretch else 1])
    if ("position" in name or name == "offsets") and shape:
        return torch.arange(shape[-1]).expand(shape).contiguous()
    if re.search(r"token_type|segment", name):
        return torch.zeros(shape)
    if re.search(r"label|target|^y$", name):
        ids = range(2)  # the fewest classes that a classifier has
    elif dtype == torch.uint8:
        ids = range(256)
    return torch.randint(ids.start, ids.stop, shape, generator=generator)
