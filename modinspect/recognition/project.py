"""The definitions in a project's Python files, read as text. Nothing is imported or run."""

import ast
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeGuard

from modinspect.source import parsed

# A home folder, or a data set beside the code, must not hold up the answer.
_MOST_FOLDERS, _MOST_ENTRIES, _MOST_FILES = 1_000, 1_000, 3_000
_MOST_BYTES_A_FILE, _MOST_BYTES_PARSED = 500_000, 3_000_000
_NOT_THE_PROJECT = ("site-packages", "dist-packages", "node_modules", "__pycache__", "build")
_ENVIRONMENTS = {"pyvenv.cfg", "conda-meta"}
_ROOTS = (".git", "pyproject.toml", "setup.py")
_DEFINES_A_MODULE = re.compile(rb"class |Sequential")
_DEFINITION = re.compile(rb"\n(?:class|def) +(\w+)")

Maker = ast.ClassDef | ast.FunctionDef


class Project:
    """The files under the current folder, and under the project that holds the weights."""

    def __init__(self, weights: Path | None) -> None:
        folder = weights.absolute().parent if weights else Path.cwd()
        is_root = (f for f in (folder, *folder.parents) if any((f / r).exists() for r in _ROOTS))
        self._texts: dict[Path, bytes] = {}
        self._bodies: dict[Path, list[ast.stmt]] = {}
        self._homes: dict[bytes, list[Path]] = {}  # the files that define each name
        self._budget = _MOST_BYTES_PARSED
        for path in islice(_python_files([Path.cwd(), next(is_root, folder)]), _MOST_FILES):
            with suppress(OSError):
                small = path.stat().st_size <= _MOST_BYTES_A_FILE
                if small and _DEFINES_A_MODULE.search(text := path.read_bytes()):
                    self._texts[path] = text
                    for name in set(_DEFINITION.findall(b"\n" + text)):
                        self._homes.setdefault(name, []).append(path)

    def makers_mentioning(self, words: Iterable[str]) -> Iterator[tuple[Path, Maker]]:
        """Classes, and functions that only return something. The likeliest files come first."""
        wanted = [word.encode(errors="replace") for word in words]
        counts = {path: sum(word in text for word in wanted) for path, text in self._texts.items()}
        for path in sorted(filter(counts.get, counts), key=lambda path: -counts[path]):
            body = self.body_of(path)
            # Importing a script that trains at its top level would start the training.
            for node in () if any(map(_trains, body)) else body:
                if isinstance(node, ast.ClassDef) or _only_returns(node):
                    yield path, node

    def definition(self, name: str, path: Path) -> tuple[Path, Maker | ast.expr | str]:
        """What a file means by a name, and where that is. From outside, only its name there."""
        starred = False
        for node in reversed(self.body_of(path)):
            match node:
                case ast.ClassDef() | ast.FunctionDef() if node.name == name:
                    return path, node
                case ast.Assign([ast.Name(found)], value) if found == name:
                    return path, value
                case ast.ImportFrom(module, aliases):
                    is_torch = (module or "").partition(".")[0] == "torch"
                    starred |= aliases[0].name == "*" and not is_torch
                    for alias in aliases:
                        if (alias.asname or alias.name) == name:
                            return (path, alias.name) if is_torch else self._near(alias.name, path)
        return self._near(name, path) if starred else (path, name)

    def _near(self, name: str, user: Path) -> tuple[Path, Maker | str]:
        others = (path for path in self._homes.get(name.encode(), ()) if path != user)
        for path in sorted(others, key=lambda path: path.parent != user.parent):
            for node in self.body_of(path):
                if isinstance(node, Maker) and node.name == name:
                    return path, node
        return user, name

    def body_of(self, path: Path) -> list[ast.stmt]:
        if path not in self._bodies:
            self._budget -= len(self._texts[path])
            self._bodies[path] = parsed(self._texts[path]).body if self._budget > 0 else []
        return self._bodies[path]


def _trains(node: ast.stmt) -> bool:
    """Whether it is a loop that trains, or a call that does."""
    inner = ast.walk(node) if isinstance(node, ast.For | ast.While | ast.With | ast.Expr) else ()
    names = (getattr(each, "attr", None) or getattr(each, "id", "") for each in inner)
    return any(re.fullmatch(r"backward|step|fit|save|train\w*|main", name) for name in names)


def _only_returns(node: ast.stmt) -> TypeGuard[ast.FunctionDef]:
    if not isinstance(node, ast.FunctionDef):
        return False
    body = node.body[ast.get_docstring(node) is not None :]
    return len(body) == 1 and isinstance(body[0], ast.Return)


def _python_files(roots: list[Path]) -> Iterator[Path]:
    """The nearest first."""
    waiting, seen = deque(roots), set[Path]()
    while waiting and len(seen) < _MOST_FOLDERS:
        if (folder := waiting.popleft()) in seen:
            continue
        seen.add(folder)
        try:
            with os.scandir(folder) as listing:
                entries = sorted(islice(listing, _MOST_ENTRIES), key=lambda entry: entry.name)
        except OSError:
            continue
        if folder not in roots and any(entry.name in _ENVIRONMENTS for entry in entries):
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _NOT_THE_PROJECT:
                continue
            if entry.is_dir(follow_symlinks=False):
                waiting.append(Path(entry))
            elif entry.name.endswith(".py") and os.path.isfile(entry):
                yield Path(entry)
