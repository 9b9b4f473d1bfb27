"""What a script's source says of a model's state that it keeps for later."""

import ast
import re

from modinspect.facts import Place
from modinspect.source import nodes_around, tree_of

_VERDICT = re.compile("best|better|improve", re.IGNORECASE)
_ORDER = ast.Lt | ast.LtE | ast.Gt | ast.GtE


def keeps_a_record(file: str, line: int) -> bool:
    """Whether the line is under an `if` such as `if loss < best: best = loss`, or `if is_best:`."""
    branches = [node for node in nodes_around(file, line) if isinstance(node, ast.If)]
    for branch in branches:
        if _VERDICT.search(ast.unparse(branch.test)):
            return True
        compared = {
            ast.unparse(part)
            for each in ast.walk(branch.test)
            if isinstance(each, ast.Compare) and isinstance(each.ops[0], _ORDER)
            for part in ast.walk(each)
            if isinstance(part, ast.Name | ast.Attribute | ast.Subscript)
        }
        pairs = (pair for each in (*branch.body, *branch.orelse) for pair in _assignments(each))
        if any({ast.unparse(target), ast.unparse(value)} <= compared for target, value in pairs):
            return True
    return False


def restoring_lines(file: str, line: int) -> list[int]:
    """For `kept = model.state_dict()`, each later line with `model.load_state_dict(kept)`."""
    taken = [
        (ast.unparse(target), ast.unparse(call.func.value))
        for node in nodes_around(file, line)
        for target, value in _assignments(node)
        for call in ast.walk(value)
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)
        if call.func.attr == "state_dict"
    ]
    if not taken:
        return []
    kept, model = taken[0]
    nodes = list(ast.walk(tree_of(file)))
    values = (v for node in nodes for t, v in _assignments(node) if ast.unparse(t) == kept)
    if any(re.search("load|copy|clone", ast.unparse(v).replace(".copy()", "")) for v in values):
        return []  # by then it may hold something else
    return [
        node.lineno
        for node in nodes
        if isinstance(node, ast.Call) and node.args and node.lineno > line
        if ast.unparse(node.func) == f"{model}.load_state_dict"
        and ast.unparse(node.args[0]) == kept
    ]


def is_rebuilt_around(place: Place, variable: str) -> bool:
    """Whether the innermost loop around a line assigns the variable, as a search of models does."""
    loops = [node for node in nodes_around(*place) if isinstance(node, ast.For | ast.While)]
    inner = max(loops, key=lambda loop: loop.lineno, default=None)
    names = (node for node in ast.walk(inner) if isinstance(node, ast.Name)) if inner else ()
    return not inner or any(n.id == variable and isinstance(n.ctx, ast.Store) for n in names)


def _assignments(node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    if not isinstance(node, ast.Assign):
        return []
    target, value = node.targets[0], node.value
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return list(zip(target.elts, value.elts, strict=False))
    return [(target, value)]
