"""A dispatch mode that tells of each tensor just before an operator writes to it."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from modinspect.runtime import private
from modinspect.runtime.model.nested import tensors_among
from modinspect.runtime.private import operators

_DETACH = torch.ops.aten.detach.default
_FRAMES_OF_MODES = ("__torch_dispatch__", "__torch_function__", "__call__")
_Places = list[tuple[int, str]]  # the position and the name of each argument that is written


class WriteWatch(private.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, before_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._before_write = before_write
        self.last_message = ""  # of an operator's error, which TorchScript drops under a mode
        self._known: dict[int, tuple[Callable[..., Any], _Places]] = {}  # by id(operator)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """`flex_attention` and `torch.cond` compile themselves, and refuse other modes."""
        return True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if (known := self._known.get(id(operator))) is None:
            known = self._known[id(operator)] = operators.kernel(operator), _written(operator)
        run, places = known
        for position, name in places:
            value = args[position] if position < len(args) else (kwargs or {}).get(name)
            for tensor in tensors_among(value):
                self._before_write(tensor)
        if operator is _DETACH and _asked_for_an_array():
            self._before_write(args[0])
        try:
            return run(*args, **kwargs) if kwargs else run(*args)
        except Exception as error:
            self.last_message = str(error)
            raise


def _written(operator: Any) -> _Places:
    if (schema := operators.schema(operator)) is None:
        return []
    arguments = list(enumerate(schema.arguments))
    declared = [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]
    # Collectives, and batch norm with its running statistics, write without declaring it.
    if not declared and schema.name.endswith("_"):
        return [(i, a.name) for i, a in arguments[:1]]
    return declared + [(i, a.name) for i, a in arguments if a.name.startswith("running_")]


def _asked_for_an_array() -> bool:
    """No operator shows a write through numpy. All that `.numpy()` shows is a detach."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name in _FRAMES_OF_MODES:
        frame = frame.f_back
    return frame is not None and "numpy" in frame.f_code.co_names
