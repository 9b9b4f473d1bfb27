"""Whether a module uses an attribute only under a condition that may change as training goes on."""

import ast
import re
from typing import Any

from modinspect.runtime.probes.mentions import methods_of

_CONSTRUCTING = re.compile(r"^_|init|build|setup|make|create")
_CLOCK = re.compile(r"(^|_)(global_step|epoch|iteration)$")


def is_behind_a_switch(module: Any, attribute: str) -> bool:
    """As in `if self.steps > warm_up:`, or under a flag that one of the module's methods sets."""
    methods = methods_of(type(module))
    changing = {
        name
        for method in methods
        if not _CONSTRUCTING.search(method.name)
        for node in ast.walk(method)
        if (name := _changed_by(node))
    }
    for method in (each for each in methods if each.name != "__init__"):
        uses = [node.lineno for node in _nodes(method, ast.Attribute) if _own(node) == attribute]
        for branch in _nodes(method, ast.If | ast.IfExp) if uses else ():
            end = method.end_lineno if _nodes(branch, ast.Return) else branch.end_lineno
            guards = any(branch.lineno <= line <= (end or 0) for line in uses)
            if guards and _may_change(branch.test, changing):
                return True
    return False


def _nodes(tree: ast.AST, kind: Any) -> list[Any]:
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def _own(node: ast.AST) -> str | None:
    """The name in `self.name`."""
    match node:
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return name
    return None


def _changed_by(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(ctx=ast.Store()):
            return _own(node)
        case ast.Call(func=ast.Attribute(value=holder, attr="add_" | "fill_" | "copy_")):
            return _own(holder)
    return None


def _may_change(test: ast.expr, changing: set[str]) -> bool:
    """A call with no arguments, such as `is_exploring()`, asks about some state too."""
    names = set(filter(None, map(_own, ast.walk(test)))) - {"training"}
    asked = (call.func for call in _nodes(test, ast.Call) if not (call.args or call.keywords))
    asks = any(isinstance(function, ast.Name) or _own(function) for function in asked)
    return asks or not changing.isdisjoint(names) or any(map(_CLOCK.search, names))
