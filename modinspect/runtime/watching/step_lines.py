"""The lines of the user's source that may step a scheduler which has not been stepped yet."""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from torch.optim import Optimizer

from modinspect.facts import Place
from modinspect.paths import shown
from modinspect.runtime.model.source import is_users_file
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.rehearsal.cadence import value_of
from modinspect.runtime.watching.run_length import running_loops
from modinspect.runtime.watching.scheduler_copy import scheduler_bases
from modinspect.source import nodes_around, tree_of

_NO_SCHEDULER = re.compile(
    r"(?i)(.*[._])?(\w*opt|\w*optim\w*|\w*scaler|envs?|super\(\))(_\w+|\d|\[.*)?"
)


class StepLine(NamedTuple):
    place: Place
    is_repeated: bool  # False if it runs once, before the training or after it


def imported_files() -> Iterator[str]:
    """The user's own, in the folder where the script was started."""
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if issubclass(type(module), ModuleType) else None
        if type(file) is str and is_users_file(file) and not shown(file).startswith(".."):
            yield shown(file)


def step_lines(schedulers: list[Any], files: Iterable[str]) -> Iterator[StepLine]:
    """Called during a step, it leaves out what the running frames' variables rule out."""
    frames, loops = list(stack.user_frames()), running_loops()
    for file in sorted(files):
        own = [frame for frame in frames if shown(frame.f_code.co_filename) == file]
        for method in _step_calls(file):
            around = nodes_around(file, method.lineno)
            frame = next((f for f in own if nodes_around(file, f.f_lineno)[-1] is around[-1]), None)
            if _is_another(frame, method.value, schedulers):
                continue
            if own and _is_switched_off(frame or own[0], file, around, is_running=bool(frame)):
                continue
            outer = frames[frames.index(frame) + 1 :] if frame else []
            in_loop = any(isinstance(node, ast.For | ast.While) for node in around)
            is_repeated = not (frame and loops) or in_loop or any(f in outer for f, _ in loops)
            yield StepLine((file, method.lineno), is_repeated)


def _step_calls(file: str) -> Iterator[ast.Attribute]:
    for node in ast.walk(tree_of(file)):
        called = node.func if isinstance(node, ast.Call) else None
        if isinstance(called, ast.Attribute) and called.attr.startswith("step"):
            yield called


def _is_another(frame: FrameType | None, receiver: ast.expr, schedulers: list[Any]) -> bool:
    held, name = value_of(frame, receiver) if frame else None, ast.unparse(receiver)
    if any(held is each for each in schedulers):
        return False
    is_known = issubclass(type(held), (Optimizer, *scheduler_bases()))
    is_none = frame is not None and stack.local_variables(frame).get(name, ...) is None
    return (
        is_known or is_none or bool(_NO_SCHEDULER.fullmatch(name) and "sched" not in name.lower())
    )


def _is_switched_off(
    frame: FrameType, file: str, around: list[ast.AST], *, is_running: bool
) -> bool:
    """Whether it stands under an `if` on a setting, in the branch that is not taken."""
    changing: set[str] = set()
    for node in ast.walk(tree_of(file)):
        if isinstance(node, ast.For | ast.While):
            changing.update(_stored_in(node))
        elif isinstance(node, ast.Global | ast.Nonlocal):
            changing.update(node.names)
    if not is_running:
        changing |= set(_stored_in(around[-1]))
    return any(
        isinstance(node, ast.If) and _truth(frame, node.test, changing) is (inner in node.orelse)
        for inner, node in pairwise(around)
    )


def _stored_in(node: ast.AST) -> Iterator[str]:
    for part in ast.walk(node):
        if isinstance(part, ast.arg):
            yield part.arg
        elif isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
            yield part.id


def _truth(frame: FrameType, test: ast.expr, changing: set[str]) -> bool | None:
    """None unless it is made of switches that stay as they are."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        truth = _truth(frame, test.operand, changing)
        return None if truth is None else not truth
    if isinstance(test, ast.BoolOp):
        truths = {_truth(frame, each, changing) for each in test.values}
        deciding = isinstance(test.op, ast.Or)
        return deciding if deciding in truths else None if None in truths else not deciding
    # An option such as `args.decay` shows intent, and any method may set an object's flag.
    is_switch = isinstance(test, ast.Name) and test.id not in changing
    value = value_of(frame, test) if is_switch else None
    return value if type(value) is bool else None
