"""What the check that a model raised on had asked for, as in `assert x.shape[1] == self.size`."""

import ast
import linecache
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FrameType
from typing import Any

from msgspec import Struct

# Asking for these again has no effect on the model.
_MEASURES = {"size", "dim", "ndimension", "numel", "len", "tuple", "list", "int"}
_RANK = re.compile(r"\.n?dim\b|\.ndimension|^len\(.*\.(shape|size\(\))\)$")


class Demand(Struct, frozen=True):
    odds: tuple[int, int] = (0, 0)  # the size that the check got, and the one that it wanted
    rank: int = 0
    multiple: int = 0


def demand_at(frame: FrameType, line: int) -> Demand:
    """Of the assertion at this line, or of the `if` that raises there."""
    test = _checks("".join(linecache.getlines(frame.f_code.co_filename))).get(line)
    for left, right in _comparisons(test):
        with suppress(Exception):  # a side that the model itself never reached
            if (demand := _demand(left, right, frame)) != Demand():
                return demand
    return Demand()


def _demand(left: ast.expr, right: ast.expr, frame: FrameType) -> Demand:
    if ast.unparse(left).startswith("self.") or isinstance(left, ast.Constant):
        left, right = right, left
    got, wanted = _value(left, frame), _value(right, frame)
    if isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mod):
        return Demand(multiple=int(_value(left.right, frame)) if got else 0)
    if type(got) is int and isinstance(wanted, tuple | list | set):  # x.dim() in (3, 4)
        wanted = got if got in wanted else max(wanted)
    if _RANK.search(ast.unparse(left)):
        return Demand(rank=int(wanted) if got != wanted else 0)
    sizes = ([each] if type(each) is int else each for each in (got, wanted))
    for a, b in zip(*sizes, strict=True):
        if type(a) is type(b) is int and a != b and min(a, b) > 0:
            return Demand(odds=(a, b))
    return Demand()


def _comparisons(test: ast.expr | None) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(test) if test else ():
        calls = (inner.func for inner in ast.walk(node) if isinstance(inner, ast.Call))
        if isinstance(node, ast.Compare) and all(
            ast.unparse(called).rpartition(".")[2] in _MEASURES for called in calls
        ):
            yield from zip((node.left, *node.comparators), node.comparators, strict=False)


def _value(node: ast.expr, frame: FrameType) -> Any:
    return eval(compile(ast.Expression(node), "<check>", "eval"), frame.f_globals, frame.f_locals)


@lru_cache(maxsize=4)
def _checks(source: str) -> dict[int, ast.expr]:
    """For each line that can raise on purpose, the test that decides it."""
    checks: dict[int, ast.expr] = {}
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Assert(test=test) | ast.If(test=test, body=[*_, ast.Raise()]):
                    raising = node.body[-1] if isinstance(node, ast.If) else node
                case ast.Call(ast.Attribute(attr="_assert") | ast.Name("_assert"), [test, *_]):
                    raising = node  # type: ignore[assignment]
                case _:
                    continue
            checks |= dict.fromkeys(range(raising.lineno, (raising.end_lineno or 0) + 1), test)
    return checks
