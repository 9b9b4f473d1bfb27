"""Which code is the user's, which of it is running, and where a module's class is defined."""

import inspect
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from traceback import StackSummary
from types import FrameType, FunctionType

from modinspect.paths import shown, start_folder
from modinspect.runtime.model.imports import module_of

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
OWN_FOLDER = str(Path(__file__).parents[2]) + os.sep
_PASSING_ON = "__torch_function__"  # in a mode of the user's, the call is that of another line
_TYPED_IN = ("<stdin", "<python-input", "<ipython-input")

# The script that `run` was given is the user's wherever it lies, also in an installed package.
script_file: str | None = None


def class_source(cls: type) -> tuple[str | None, int | None]:
    """The file, relative to the current folder or to its installed package, and the line."""
    return _locate(cls, start_folder()) if cls.__module__ != "builtins" else (None, None)


def is_installed(cls: type) -> bool:
    """Whether the class comes from a library, and so is not the user's to edit."""
    file = getattr(module_of(cls), "__file__", None)
    if file is None:
        return cls.__module__ != "__main__"  # a notebook's classes have no file
    return not is_users_file(file)


@cache
def is_users_file(file: str) -> bool:
    """As opposed to generated code, and to a file of Python, of a library or of modinspect."""
    if file.startswith("<"):
        return file.startswith(_TYPED_IN)
    return "-packages" not in file and not file.startswith((_STANDARD_LIBRARY, OWN_FOLDER))


def is_users_call(file: str, function: str) -> bool:
    return function != _PASSING_ON and (file == script_file or is_users_file(file))


def user_line(stack: StackSummary) -> str | None:
    """The innermost place in the user's own code, such as `model.py:12`."""
    for frame in reversed(stack):
        if is_users_call(frame.filename, frame.name):
            return f"{shown(frame.filename)}:{frame.lineno}"
    return None


def user_places(most: int = 3) -> list[tuple[str, int]]:
    """The innermost lines of the user's own that are running, with their files' whole paths."""
    return [(frame.f_code.co_filename, frame.f_lineno) for frame in islice(user_frames(), most)]


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """The running frames, from the innermost outward."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_frames(start: FrameType | None = None) -> Iterator[FrameType]:
    for frame in frames(start or sys._getframe(1)):
        code = frame.f_code
        if is_users_call(code.co_filename, code.co_name):
            yield frame
        elif script_file and code.co_qualname == "Script.watched":
            return  # the rest is what started modinspect


@cache
def _locate(cls: type, folder: str) -> tuple[str | None, int | None]:
    """`folder` only keeps the answers for different start folders apart."""
    file = getattr(module_of(cls), "__file__", None)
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
    return shown(file), line


def _find_names(cls: type) -> dict[str, frozenset[str]]:
    names: dict[str, frozenset[str]] = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith("torch."):
            for name, member in vars(base).items():
                # A library's base class has many methods that no forward pass reaches.
                if isinstance(member, FunctionType) and (
                    name == "forward" or not is_installed(base)
                ):
                    decorated = (
                        ("no_grad",) if "decorate_context" in member.__code__.co_name else ()
                    )
                    names[name] = frozenset((*inspect.unwrap(member).__code__.co_names, *decorated))
    return names


# The globals and attributes that each method of a class mentions: a cheap hint at what it does.
names_in_methods: Callable[[type], dict[str, frozenset[str]]] = cache(_find_names)
