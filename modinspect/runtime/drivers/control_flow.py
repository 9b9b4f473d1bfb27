"""`torch.cond` and `torch.while_loop` in Python modules, run as the `if` and `while` they mean.

torch compiles their branches, which hides the calls inside. Uncompiled, they lose the gradients of
the parameters that a branch closes over.
"""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from torch.overrides import TorchFunctionMode

from modinspect.runtime.tree import Tree


def is_used(tree: Tree) -> bool:
    """By the names in the classes' code, since the mode slows every operator."""
    return any(map(_names_control_flow, {type(module) for module in tree.modules}))


class AsPython(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        plain = _PLAIN.get(type(function).__name__)
        if plain is None:
            return function(*args, **(kwargs or {}))
        with self:  # a branch may hold more of them
            return plain(*args)


def _cond(condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if condition else if_false)(*operands)


def _while_loop(condition: Any, body: Any, carried: Any, fixed: Any) -> Any:
    while condition(*carried, *fixed):
        carried = body(*carried, *fixed)
    return carried


_PLAIN: dict[str, Callable[..., Any]] = {"CondOp": _cond, "WhileLoopOp": _while_loop}


def _find_control_flow(cls: type) -> bool:
    own = (base for base in cls.__mro__ if not base.__module__.startswith("torch."))
    methods = (f for base in own for f in vars(base).values() if isinstance(f, FunctionType))
    return any(not {"cond", "while_loop"}.isdisjoint(f.__code__.co_names) for f in methods)


_names_control_flow: Callable[[type], bool] = cache(_find_control_flow)
