"""The one index of source files: their text and their syntax trees.

A `file` is as a report or a code object has it. One with no source counts as empty.
"""

import ast
import linecache
import os
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

from modinspect.paths import start_folder


def lines_of(file: str) -> list[str]:
    path = file if file.startswith("<") else os.path.join(start_folder(), file)
    linecache.checkcache(path)
    return linecache.getlines(path)


def text_of(file: str) -> str:
    return "".join(lines_of(file))


def text_at(file: str, line: int, last: int | None = None) -> str:
    """One line, counted from 1, or all up to the `last`."""
    return "".join(lines_of(file)[line - 1 : last or line])


def tree_of(file: str) -> ast.Module:
    return parsed(text_of(file))


@lru_cache(maxsize=64)
def parsed(text: str | bytes) -> ast.Module:
    """Empty for what does not parse, such as a file that was edited after it was imported."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def nodes_around(file: str, line: int) -> list[ast.AST]:
    """The statements that hold a line, from the innermost outward, within its function."""
    found: list[ast.AST] = []
    for node in _down_to(tree_of(file), line):
        found = [node] if isinstance(node, ast.FunctionDef) else [node, *found]
    return found


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """With the file's own line numbers. None for a lambda."""
    around = _down_to(tree_of(code.co_filename), code.co_firstlineno)
    functions = (node for node in around if isinstance(node, ast.FunctionDef))
    wanted = code.co_name, code.co_firstlineno
    return next((node for node in functions if (node.name, _first_line(node)) == wanted), None)


def _down_to(tree: ast.Module, line: int) -> Iterator[ast.AST]:
    node: ast.AST | None = tree
    while node is not None:
        yield node
        node = next(
            (p for p in _parts(node) if _first_line(p) <= line <= (p.end_lineno or 0)), None
        )


def _parts(node: ast.AST) -> Iterator[ast.stmt | ast.ExceptHandler]:
    for part in ast.iter_child_nodes(node):
        if isinstance(part, ast.match_case):
            yield from part.body
        elif isinstance(part, ast.stmt | ast.ExceptHandler):
            yield part


def _first_line(node: ast.stmt | ast.ExceptHandler) -> int:
    """A decorated function begins at its first decorator."""
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
