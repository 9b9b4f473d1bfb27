"""`torch.cond` and `torch.while_loop` in Python modules, run as the `if` and `while` they mean.

torch compiles their branches, which hides the calls inside. Uncompiled, they lose the gradients of
the parameters that a branch closes over.
"""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from modinspect.runtime.model.source import names_in_methods
from modinspect.runtime.model.tree import Tree


def is_used(tree: Tree) -> bool:
    """Judged from the names in the classes' code, since the mode slows every operator."""
    methods = (names for cls in tree.classes for names in names_in_methods(cls).values())
    return any("cond" in names or "while_loop" in names for names in methods)


class AsPython(TorchFunctionMode):
    chose = False  # whether a `cond` has left a branch out

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        plain = _PLAIN.get(type(function).__name__)
        if plain is None:
            return function(*args, **(kwargs or {}))
        self.chose |= plain is _cond
        with self:  # a branch may hold more of them
            return plain(*args)


def _cond(condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if condition else if_false)(*operands)


def _while_loop(condition: Any, body: Any, carried: Any, fixed: Any) -> Any:
    while condition(*carried, *fixed):
        carried = body(*carried, *fixed)
    return carried


_PLAIN: dict[str, Callable[..., Any]] = {"CondOp": _cond, "WhileLoopOp": _while_loop}
