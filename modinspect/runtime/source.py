"""Where a module's class is defined."""

import linecache
import os
import re
import sys
from functools import cache
from pathlib import Path
from traceback import StackSummary
from types import FunctionType


def class_source(cls: type) -> tuple[str | None, int | None]:
    """The file, relative to the current folder or to its installed package, and the line."""
    return _locate(cls, os.getcwd()) if cls.__module__ != "builtins" else (None, None)


def is_installed(cls: type) -> bool:
    """Whether the class comes from a library, and so is not the user's to edit."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return file is None or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def user_line(stack: StackSummary) -> str | None:
    """The innermost place in the user's own code, such as `model.py:12`."""
    not_theirs = ("<", str(Path(__file__).parents[1]), sys.base_prefix + os.sep + "lib")
    for frame in reversed(stack):
        if "-packages" not in frame.filename and not frame.filename.startswith(not_theirs):
            return f"{os.path.relpath(frame.filename)}:{frame.lineno}"
    return None


@cache
def _locate(cls: type, folder: str) -> tuple[str | None, int | None]:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file is None or cls.__module__.startswith(("torch.jit", "modinspect.")):
        return None, None
    # inspect.getsourcelines parses the whole file, which takes longer than a small trace.
    codes = [f.__code__ for f in vars(cls).values() if isinstance(f, FunctionType)]
    first_method = min((c.co_firstlineno for c in codes if c.co_filename == file), default=None)
    header = re.compile(rf"\s*class {re.escape(cls.__name__)}\b")
    lines = linecache.getlines(file)[:first_method]
    line = next((n for n in range(len(lines), 0, -1) if header.match(lines[n - 1])), None)
    if line is None:
        return None, None
    if is_installed(cls):
        depth = cls.__module__.count(".") + 1 + (Path(file).stem == "__init__")
        return "/".join(Path(file).parts[-depth:]), line
    return Path(os.path.relpath(file, folder)).as_posix(), line
