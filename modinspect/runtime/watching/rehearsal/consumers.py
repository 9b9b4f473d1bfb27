"""Which code takes a loader's batches, and whether it can stand an early end.

A `for` statement can. A bare `next(batches)` would crash, and a generator that starts the loader
again would make epochs that the script does not have.
"""

import ast
import dis
import re
from bisect import bisect_right
from functools import lru_cache
from inspect import CO_GENERATOR
from types import CodeType, FrameType
from typing import NamedTuple

import torch.distributed as dist

from modinspect.runtime.model.session import has_group
from modinspect.runtime.model.source import OWN_FOLDER
from modinspect.runtime.watching import stack
from modinspect.source import nodes_around, text_at

# The loops around a `for` and a `yield from` that go through a loader once.
_LOOPS = {"FOR_ITER": 1, "SEND": 0}
# Its loaders call `next`, to look one batch ahead, and end when that does.
_ACCELERATE = "accelerate.data_loader"
_DISPATCHER = "DataLoaderDispatcher."


class Asker(NamedTuple):
    """A frame as it asked for a batch. To keep the frame itself would keep its variables alive."""

    frame: int
    code: CodeType
    line: int
    offset: int  # of one call, it changes once Python has specialised that
    module: str | None


class Consumer(NamedTuple):
    frame: FrameType
    loop: tuple[CodeType, int]  # the line that asks for batches
    can_end: bool


def askers() -> list[Asker]:
    """The running frames, from the innermost outward."""
    return [
        Asker(
            id(frame), frame.f_code, frame.f_lineno, frame.f_lasti, frame.f_globals.get("__name__")
        )
        for frame in stack.frames()
        if not frame.f_code.co_filename.startswith(OWN_FOLDER)
    ]


def consumer_among(asked: list[Asker]) -> Consumer | None:
    """Call while a batch is being used. The askers that no longer run have only passed it on."""
    running = {(id(frame), frame.f_code): frame for frame in stack.frames()}
    for depth, asker in enumerate(asked):
        if frame := running.get((asker.frame, asker.code)):
            can_end = _at(asker).opname == "FOR_ITER" and all(map(_passes_end_on, asked[:depth]))
            return Consumer(frame, (asker.code, asker.line), can_end)
    return None


def is_given_to_cycle() -> bool:
    """Call from `iter(loader)`. `itertools.cycle` has no frame, and would replay a short pass."""
    caller = askers()[0]
    where = _at(caller).positions
    line = text_at(caller.code.co_filename, caller.line).encode()
    is_call = _at(caller).opname.endswith("CALL")
    return bool(is_call and where and re.match(rb"[\w.]*cycle\(", line[where.col_offset :]))


def feeds_other_ranks(asked: list[Asker]) -> bool:
    """Those then see no loader, and would stop at another step than this rank."""
    return has_other_ranks() and any(a.code.co_qualname.startswith(_DISPATCHER) for a in asked)


def has_other_ranks() -> bool:
    return has_group() and dist.get_world_size() > 1


def _passes_end_on(asker: Asker) -> bool:
    code, asking = asker.code, _at(asker)
    if asker.module == _ACCELERATE:
        return True
    if not code.co_flags & CO_GENERATOR:
        return code.co_name == "__next__" and not code.co_exceptiontable
    if code.co_name == "<genexpr>":
        return asking.opname == "FOR_ITER"
    around = nodes_around(code.co_filename, asker.line)
    loops = sum(isinstance(node, ast.For | ast.While) for node in around)
    return loops == _LOOPS.get(asking.opname)


def _at(asker: Asker) -> dis.Instruction:
    steps = _instructions(asker.code)
    return steps[bisect_right(steps, asker.offset, key=lambda step: step.offset) - 1]


@lru_cache(maxsize=32)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))
