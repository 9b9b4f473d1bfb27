"""Numbers that stay on their device until the watch is over, so that no step waits for them."""

from weakref import WeakSet

import torch
from torch import Tensor

from modinspect.runtime import private
from modinspect.runtime.model.storages import is_dense
from modinspect.runtime.watching.fingerprints import on_host

_unread: "WeakSet[Reading]" = WeakSet()


class Reading:
    def __init__(self, number: float | Tensor | None) -> None:
        """It takes a copy, since the script may change its tensor in place."""
        self._held = number
        if not isinstance(number, Tensor):
            return
        if not has_values(number):
            self._held = None
        elif number.is_cpu:
            self._held = float(number.detach())
        else:
            self._held = number.detach().reshape(()).to(torch.float32, copy=True)
            _unread.add(self)

    @property
    def value(self) -> float | None:
        """The first that is asked for brings all the others along, in one transfer."""
        if isinstance(self._held, Tensor):
            away = {each: each._held for each in _unread if isinstance(each._held, Tensor)}
            for each, value in zip(away, on_host(away.values()), strict=True):
                each._held = float(value)
        return self._held  # type: ignore[return-value]


def has_values(tensor: Tensor) -> bool:
    """Whether it is a dense, real tensor that can be read without asking another rank."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    is_real = not (tensor.is_meta or tensor.is_complex() or private.is_inside_transform(tensor))
    return is_plain and is_dense(tensor) and is_real
