"""A few numbers about a tensor, which stay on its device until all are read together."""

from collections.abc import Iterable
from math import inf, nan

import torch
from msgspec.structs import replace
from torch import Tensor

from modinspect.facts.data import Values
from modinspect.runtime import private
from modinspect.runtime.model.nested import dtype_name
from modinspect.runtime.private.operators import view_base
from modinspect.runtime.watching.fingerprints import on_host

_HEAD = 32
_MOST = 1 << 24  # values that are looked at, which bounds the temporaries


def sliced_from(tensor: Tensor) -> Tensor | None:
    """The `data` of `data[start:stop]`."""
    base = view_base(tensor)
    is_slice = base is not None and base.dim() == tensor.dim() > 0
    return base if is_slice and base is not None and base.shape[1:] == tensor.shape[1:] else None


class Glance:
    """Of a tensor that `has_values`."""

    @private.unwatched()
    def __init__(
        self,
        name: str | None,
        tensor: Tensor,
        *,
        is_drawn: bool = False,
        ignored: int | None = None,
    ) -> None:
        base = sliced_from(tensor)
        self.values = Values(
            name=name,
            shape=tuple(tensor.shape),
            dtype=dtype_name(tensor.dtype),
            is_drawn=is_drawn,
            cut_from=None if base is None else len(base),
        )
        self.numbers = _numbers(tensor, ignored) if tensor.numel() else None


def read(glances: Iterable[Glance]) -> None:
    """Fill in their `values`."""
    unread = {glance: glance.numbers for glance in glances if glance.numbers is not None}
    for glance, numbers in zip(unread, on_host(list(unread.values())), strict=True):
        left_out, least, most, mean, variance, spread, unlike, weighted, *head = numbers.tolist()
        shape = glance.values.shape
        size = torch.Size(shape).numel()
        counted = size - round(size * left_out)
        glance.numbers = None
        glance.values = replace(glance.values, head=tuple(head), left_out=size - counted)
        if left_out < 1:
            glance.values = replace(
                glance.values,
                counted=counted,
                min=least,
                max=most,
                mean=mean,
                std=variance**0.5,
                spread=spread,
                rows_alike=bool(shape) and shape[0] > 1 and not unlike,
                digest=(least, most, mean, variance, weighted),
            )


def _numbers(tensor: Tensor, ignored: int | None) -> Tensor:
    tensor = tensor.as_subclass(Tensor).detach()
    if tensor.numel() > _MOST:
        tensor = tensor[:: tensor.numel() // _MOST + 1]
    values = tensor.float().nan_to_num(nan, nan, nan)
    if ignored is not None:
        values.masked_fill_(tensor == ignored, nan)
    within = (0, 2, 3) if values.dim() == 4 else ()
    least, most = values.nan_to_num(inf).amin(within), values.nan_to_num(-inf).amax(within)
    unlike = (values != values[:1]).any() if values.dim() else values
    flat = values.reshape(-1)
    mean = flat.nanmean()
    centred = flat - mean
    ramp = torch.linspace(-1, 1, len(flat), device=flat.device, dtype=flat.dtype)
    weighted, variance = ramp.mul_(centred).nansum(), centred.square_().nanmean()
    left_out = flat.isnan().sum() / len(flat)
    found = (
        left_out,
        least.min(),
        most.max(),
        mean,
        variance,
        (most - least).max(),
        unlike,
        weighted,
    )
    return torch.cat([torch.stack([each.float() for each in found]), flat[:_HEAD]])
