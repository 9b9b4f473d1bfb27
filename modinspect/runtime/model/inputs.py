"""What a model is called with."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from modinspect.runtime.model.nested import all_tensors, map_tensors


class Inputs(Struct, frozen=True, kw_only=True):
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    movable: bool = True  # False for a caller's own tensors, which stay on their device
    guess: str | None = None  # the options that repeat a guess; None if nothing was guessed
    synthetic: bool = False  # the values are random, even if the user chose the shapes
    left_out: tuple[str, ...] = ()  # optional tensors and switches that a guess did not fill
    advice: str | None = None  # for the error, when no guess ran
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, held: Any) -> Self:
        """Make inputs from a tensor, a tuple of arguments or a dict of keywords."""
        if isinstance(held, Mapping):
            return cls(kwargs=dict(held))
        return cls(args=tuple(held) if type(held) in (tuple, list) else (held,))

    def tensors(self) -> list[Tensor]:
        return all_tensors((self.args, self.kwargs))

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        args, kwargs = map_tensors(change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)
