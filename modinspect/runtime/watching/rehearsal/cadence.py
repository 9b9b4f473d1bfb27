"""How often the script's loops validate and save, as far as its source and variables tell.

This only decides how long a rehearsal waits, and which option the report suggests.
"""

import ast
import inspect
import math
import operator
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple

from torch.utils.data import DataLoader

from modinspect.report.loop import Stage
from modinspect.runtime.watching import stack
from modinspect.source import nodes_around

_SIGNS: dict[Stage, set[str]] = {
    "validation": {"eval", "no_grad", "inference_mode"},
    "checkpoint": {"state_dict", "save_pretrained", "save_state", "save_checkpoint", "save_file"},
}
_ARITHMETIC: dict[type, Callable[[int, int], int | None]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: lambda a, b: a**b if 0 <= b < 64 else None,
    ast.FloorDiv: lambda a, b: a // b if b else None,
}
_CALLS_FOLLOWED = 2
_Loop = ast.For | ast.While
_Scope = ast.FunctionDef | ast.ClassDef | ast.Lambda


class Every(NamedTuple):
    number: int
    unit: Literal["step", "epoch"]


class Cadence(NamedTuple):
    every: dict[Stage, Every]
    epochs: int | None  # the length of the loop around the one over batches
    is_outermost: bool = True  # whether no loop is around that, as one over folds is


def cadence_of(consumer: FrameType | None, line: int) -> Cadence:
    """Call during a training step. `consumer` has the loop over batches, on that line."""
    around = running(_Loop | ast.FunctionDef)
    loops = [(frame, node) for frame, node in around if isinstance(node, _Loop)]
    at = [n for n, (f, loop) in enumerate(loops) if f is consumer and loop.lineno <= line]
    if not loops or (consumer is not None and not at):
        return Cadence({}, None)
    batches, *outer = loops[at[0] :] if at else loops
    epochs = length_of(*outer[0]) if outer and at else None
    every: dict[Stage, Every] = {}
    unit: Literal["step", "epoch"] = "step"
    # Each part is read with the innermost loop or function that holds it.
    inner = None
    for frame, node in around[: around.index(loops[-1]) + 1]:
        for part in _parts(node, inner):
            count = _modulus(frame, part)
            if count is None and (frame, node) in outer[1:] and not isinstance(part, ast.If):
                count = epochs  # it follows the last epoch, as a fold's score does
            for stage in _stages(frame, part) if count else ():
                every.setdefault(stage, Every(count or 0, unit))
        inner, unit = node, "epoch" if (frame, node) == batches else unit
    return Cadence(every, epochs, len(outer) < 2)


def running(kind: Any) -> list[tuple[FrameType, Any]]:
    """The user's statements of this kind that are running, from the innermost outward."""
    return [
        (frame, node)
        for frame in stack.user_frames()
        for node in nodes_around(frame.f_code.co_filename, frame.f_lineno)
        if isinstance(node, kind)
    ]


def _parts(node: ast.AST, without: ast.AST | None) -> Iterator[ast.stmt]:
    """Its simple statements, and its conditions at any depth."""
    for part in ast.iter_child_nodes(node):
        if part is without or not isinstance(part, ast.stmt) or isinstance(part, _Scope):
            continue
        if isinstance(part, ast.If):
            yield part
            yield from (inner for inner in _parts(part, without) if isinstance(inner, ast.If))
        elif hasattr(part, "body"):
            yield from _parts(part, without)
        else:
            yield part


def _modulus(frame: FrameType, part: ast.AST) -> int | None:
    """The N of `if step % N == 0`."""
    for node in ast.walk(part.test) if isinstance(part, ast.If) else ():
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            count = value_of(frame, node.right)
            return count if type(count) is int and count > 0 else None
    return None


def length_of(frame: FrameType, loop: _Loop) -> int | None:
    """Of a loop over a `range`."""
    for node in ast.walk(loop.iter) if isinstance(loop, ast.For) else ():
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("range", "trange"):
            bounds = [value_of(frame, bound) for bound in node.args]
            return len(range(*bounds)) if {*map(type, bounds)} == {int} else None
    return None


def _stages(frame: FrameType, part: ast.stmt) -> list[Stage]:
    names: set[str] = set()
    body = part.body if isinstance(part, ast.If) else [part]
    if not isinstance(part, ast.If) and part.lineno <= frame.f_lineno <= (part.end_lineno or 0):
        return []  # the call that trains
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.Call):
            names.add(getattr(node.func, "attr", getattr(node.func, "id", "")))
            names |= _mentioned(value_of(frame, node.func), _CALLS_FOLLOWED)
    return [stage for stage, signs in _SIGNS.items() if names & signs]


def _mentioned(function: Any, depth: int) -> set[str]:
    if not inspect.isfunction(function) or not depth:
        return set()
    plain = inspect.unwrap(function)
    names = set(getattr(getattr(plain, "__code__", None), "co_names", ()))
    called = (getattr(plain, "__globals__", {}).get(name) for name in names)
    decorated = {"no_grad"} if function.__code__.co_name == "decorate_context" else set()
    return names.union(decorated, *(_mentioned(each, depth - 1) for each in called))


def value_of(frame: FrameType, node: ast.AST) -> Any:
    """Of a simple expression, or None. Of the script's code, only a data set's `len` may run."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return stack.local_variables(frame).get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute | ast.Subscript):
        holder = value_of(frame, node.value)
        key = node.attr if isinstance(node, ast.Attribute) else value_of(frame, node.slice)
        if type(key) is not str:
            return None
        if issubclass(type(holder), dict):
            return dict.get(holder, key)
        return inspect.getattr_static(holder, key, None)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.keywords:
        return _result(node.func.id, [value_of(frame, argument) for argument in node.args])
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        sides = value_of(frame, node.left), value_of(frame, node.right)
        return _ARITHMETIC[type(node.op)](*sides) if {*map(type, sides)} == {int} else None
    return None


def _result(function: str, arguments: list[Any]) -> Any:
    match function, arguments:
        case "len", [list() | tuple() | DataLoader() as sized]:
            return size_of(sized)
        case "int", [int() | float() as number] if math.isfinite(number):
            return int(number)
        case "min" | "max", [int() as first, int() as second]:
            return min(first, second) if function == "min" else max(first, second)
    return None


def size_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # a stream may refuse in any way
        return None
