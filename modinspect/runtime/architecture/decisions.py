"""Where a forward pass lets chance or values choose what it runs, as in layer drop and routing."""

import dis
import random
import re
import sys
from functools import cache
from types import CodeType, FrameType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from modinspect.runtime import private
from modinspect.runtime.architecture.operations import Operation
from modinspect.runtime.model.attributes import attributes_of
from modinspect.runtime.model.nested import tensors_among

_TO_TRUTH = ("__bool__", "is_nonzero", "equal", "allclose", "contains")
_TO_NUMBERS = (
    *("item", "tolist", "numpy", "array", "local_scalar_dense"),
    *("__int__", "__float__", "__index__"),
)
_SIZED_BY_VALUES = re.compile(r"nonzero\w*|argwhere|unique\w*|masked_select|pack_padded_sequence")
_RANDOM = re.compile(r"rand|bernoulli|normal$|uniform|multinomial|dropout|exponential|poisson")
_ENDS_A_STATEMENT = re.compile(r"RAISE_|STORE_|RETURN_|POP_TOP|JUMP_|FOR_ITER")
_HELPERS = re.compile(r"torch\.(distributions|nn\.utils|nn\.modules\.(?!module$|container$))")
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def is_random(operation: Operation) -> bool:
    return bool(_RANDOM.search(operation.name))


def tests_values(operation: Operation) -> bool:
    return operation.name in _TO_TRUTH and not _only_checks()


def takes_sizes_from_values(operation: Operation) -> bool:
    """Whether values become Python's numbers, or the size of the result."""
    name, args = operation.name, operation.args
    if name in _TO_NUMBERS:
        return not _only_checks()
    if name in ("getitem", "index"):
        return any(index.dtype == torch.bool for index in tensors_among(args[1:]))
    if name == "repeat_interleave":
        return len(operation.operands()) > 1
    return (name == "where" and len(args) == 1) or bool(_SIZED_BY_VALUES.fullmatch(name))


def holds_generator(module: Any) -> bool:
    return any(isinstance(value, _GENERATORS) for value in attributes_of(module).values())


def holds_numbers(output: Any) -> bool:
    if isinstance(output, tuple | list):
        return any(map(holds_numbers, output))
    return isinstance(output, int | float | np.ndarray)


def is_full_mask(place: int, tensor: Tensor) -> bool:
    """Libraries test a mask to take a faster path, and a guessed mask is always the same."""
    if not place or tensor.dim() < 2 or tensor.layout != torch.strided:
        return False
    if tensor.is_meta or type(tensor) is not Tensor:
        return not tensor.is_floating_point()
    with private.unwatched():
        return bool((tensor == 1).all())


def helper_of_torchs() -> str | None:
    """The function of torch's, such as `Normal.rsample`, through which the model runs this."""
    outermost = _frames()[0]
    inside = outermost and str(outermost.f_globals.get("__name__"))
    return outermost.f_code.co_qualname if outermost and inside and _HELPERS.match(inside) else None


def _frames() -> tuple[FrameType | None, FrameType | None]:
    """What the model's own code has called, and the innermost frame of that code."""
    called, frame = None, cast(FrameType | None, sys._getframe())
    while frame and str(frame.f_globals.get("__name__")).startswith(("modinspect.", "torch.")):
        called, frame = frame, frame.f_back
    return called, frame


def _only_checks() -> bool:
    """Whether the model's code is at an `assert` or an `if` that raises, or only warns."""
    frame = _frames()[1]
    if frame is None:
        return False
    return frame.f_code.co_name.startswith("warn_") or _next_is_raise(frame.f_code, frame.f_lasti)


@cache
def _next_is_raise(code: CodeType, offset: int) -> bool:
    later = (step.opname for step in dis.get_instructions(code) if step.offset > offset)
    return next(filter(_ENDS_A_STATEMENT.match, later), "") == "RAISE_VARARGS"
