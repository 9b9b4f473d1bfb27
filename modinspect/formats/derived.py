"""Values that are not simply the stored elements. Each class is an entry's `read`."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from modinspect.formats.limits import damaged
from modinspect.formats.storages import Dense
from modinspect.report.inventory import Entry

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Signed(Struct, frozen=True):
    """torch conjugates and negates lazily, with a bit that is saved beside the data."""

    dense: Dense
    conjugate: bool
    negate: bool

    def __call__(self) -> Iterator[NDArray[Any]]:
        for chunk in self.dense():
            values = chunk.conj() if self.conjugate else chunk
            yield -values if self.negate else values


class Sparse(Struct, frozen=True):
    """Its indices, and then its values, which are all that it yields."""

    parts: list[Entry]
    coalesced: bool | None

    def __call__(self) -> Iterator[NDArray[Any]]:
        assert self.parts[-1].read is not None
        return self.parts[-1].read()


class Dequantized(Struct, frozen=True):
    """`scale` and `zero` are numbers or, with an `axis`, one for each channel."""

    dense: Dense
    scale: Any
    zero: Any
    axis: Any

    def __call__(self) -> Iterator[NDArray[Any]]:
        import numpy as np

        shape, done = self.dense.shape, 0
        try:
            channels = 1 if self.axis is None else shape[self.axis]
            inner = 1 if self.axis is None else prod(shape[self.axis :][1:])
            scale, zero = (_floats(given, channels) for given in (self.scale, self.zero))
        except (IndexError, TypeError, ValueError, OverflowError) as error:
            raise damaged("a quantized tensor's scales do not fit it") from error
        for chunk in self.dense():
            channel = np.arange(done, done + chunk.size) // inner % channels if channels > 1 else 0
            yield (chunk.astype(np.float32) - zero[channel]) * scale[channel]
            done += chunk.size


def _floats(given: Any, count: int) -> NDArray[Any]:
    import numpy as np

    if type(given) is Dense and given.shape == (count,):
        return np.concatenate([np.empty(0), *given()]).astype(np.float32)
    numbers = given if type(given) is list else [given]
    return np.array([float(number) for number in numbers], np.float32).reshape(count)
