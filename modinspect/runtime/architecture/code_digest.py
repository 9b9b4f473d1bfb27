"""A digest of what a module's source says, for code that no one run shows whole.

Comments, layout, docstrings, annotations and the names of variables are no part of it.
"""

import ast
import hashlib
import inspect
from collections.abc import Iterator
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from modinspect.runtime.architecture.operations import as_setting
from modinspect.runtime.architecture.settings import methods_reached, names_in
from modinspect.runtime.model.attributes import attributes_of
from modinspect.runtime.model.source import is_users_file
from modinspect.source import parsed

_IGNORED = ("annotation", "returns", "type_comment", "kind", "ctx", "simple")


def digest_of(module: Any, method: str) -> str | None:
    """Of forward, the functions it reaches and the constants they name. None without source."""
    cls: type = type(module)
    pending = list(methods_reached(cls, method))
    mentioned = {name for function in pending for name in names_in(function)}
    held = (value for name, value in attributes_of(module).items() if name in mentioned)
    pending += [f for f in held if inspect.isfunction(f) and is_users_file(f.__code__.co_filename)]
    texts, seen = set[str](), set[FunctionType]()
    while pending:
        function = inspect.unwrap(pending.pop())
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        if text := _meaning(function):
            texts.add(text)
            for name, value in _globals_of(function):
                if inspect.isfunction(value):
                    file = getattr(inspect.unwrap(value), "__code__", value.__code__).co_filename
                    if file == function.__code__.co_filename or is_users_file(file):
                        pending.append(value)
                elif name.isupper() and (value is None or as_setting(value) is not None):
                    texts.add(f"{name}={as_setting(value)}")
    return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()[:12] if texts else None


def _globals_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Also those that it takes from the user's own modules, as in `utils.rotate`."""
    names = names_in(function)
    tables = [function.__globals__]
    modules = (value for name, value in tables[0].items() if name in names)
    tables += [
        vars(module)
        for module in modules
        if isinstance(module, ModuleType) and is_users_file(vars(module).get("__file__") or "<")
    ]
    for table in tables:
        yield from ((name, table[name]) for name in names & table.keys())


@cache
def _meaning(function: FunctionType) -> str | None:
    try:
        source = inspect.getsource(function)
    except OSError:
        return None
    is_indented = source[0].isspace()
    body: Any = parsed(f"if 1:\n{source}" if is_indented else source).body
    if not body:  # a lambda in the middle of a statement
        return "".join(source.split())
    tree = body[0].body[0] if is_indented else body[0]
    stored = (n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)
    arguments = (node.arg for node in ast.walk(tree) if isinstance(node, ast.arg))
    variables = {name: n for n, name in enumerate(dict.fromkeys([*arguments, *stored]))}
    return _spelled(tree, variables)


def _spelled(node: Any, variables: dict[str, int]) -> str:
    """Unlike `ast.dump`, the same in every release of Python."""
    if isinstance(node, list):
        return ",".join(filter(None, (_spelled(each, variables) for each in node)))
    if isinstance(node, ast.Name | ast.arg):
        name = node.id if isinstance(node, ast.Name) else node.arg
        return f"${variables.get(name, name)}"
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = ((k, v) for k, v in ast.iter_fields(node) if k not in _IGNORED and v not in (None, []))
    return f"{type(node).__name__}({';'.join(f'{k}:{_spelled(v, variables)}' for k, v in fields)})"
