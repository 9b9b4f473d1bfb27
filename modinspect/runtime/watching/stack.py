"""What the Python stack tells of the user's script: its lines, and its variables."""

import re
import sys
from collections.abc import Iterable, Iterator
from inspect import CO_OPTIMIZED
from itertools import islice
from types import FrameType, ModuleType
from typing import Any

from torch import nn

from modinspect.facts import Place
from modinspect.paths import shown
from modinspect.runtime.model import source
from modinspect.runtime.model.source import OWN_FOLDER, is_installed
from modinspect.runtime.model.source import frames as frames
from modinspect.runtime.model.source import user_frames as user_frames
from modinspect.source import lines_of

_MOST_ITEMS = 16  # a larger container is data


def user_place(start: FrameType | None = None) -> Place | None:
    """The innermost line of the user's own that is running."""
    frame = next(user_frames(start), None)
    return frame and (shown(frame.f_code.co_filename), frame.f_lineno)


def is_in_running_function(place: Place) -> bool:
    """Whether the line belongs to the innermost function of the user's that is running."""
    frame = next(user_frames(), None)
    if frame is None or shown(frame.f_code.co_filename) != place[0]:
        return False
    return any(line == place[1] for *_, line in frame.f_code.co_lines())


def local_variables(frame: FrameType) -> dict[str, Any]:
    held = frame.f_locals
    copy = dict(held)
    # Before Python 3.13 this is a snapshot that the frame keeps, which would keep old tensors
    # alive. A higher count means that the script has it too, from `locals()`.
    if type(held) is dict and frame.f_code.co_flags & CO_OPTIMIZED and sys.getrefcount(held) <= 3:
        held.clear()
    return copy


def selves() -> Iterator[Any]:
    """The object of each method that is running, from the innermost outward."""
    for frame in frames():
        code = frame.f_code
        is_method = code.co_argcount and "." in code.co_qualname
        if is_method and not code.co_filename.startswith(OWN_FOLDER):
            yield local_variables(frame).get(code.co_varnames[0])


def is_building_a_module() -> bool:
    building = (frame for frame in frames() if frame.f_code.co_name == "__init__")
    return any(
        issubclass(type(local_variables(frame).get("self")), nn.Module) for frame in building
    )


def is_running(function: str) -> bool:
    """By its qualified name, such as `Module.apply`."""
    return any(frame.f_code.co_qualname == function for frame in frames())


def variable_names() -> dict[int, str]:
    """By the id of each value."""
    return {id(value): name for name, value in reversed([*variables()])}


def variables() -> Iterator[tuple[str, Any]]:
    """The user's variables, from the outermost function inward; then what those hold."""
    named: list[tuple[str, Any]] = []
    for frame in reversed(list(user_frames())):
        named += [*local_variables(frame).items(), *frame.f_globals.items()]
    if source.script_file:  # it may have ended
        named += vars(sys.modules["__main__"]).items()
    named = [(name, value) for name, value in named if not name.startswith(("_", "@"))]
    yield from named
    for name, value in {id(value): (name, value) for name, value in reversed(named)}.values():
        yield from ((name + step, inner) for step, inner in members(value))


def members(value: Any) -> list[tuple[str, Any]]:
    """Of a small container, or of an object of the user's own class."""
    kind = type(value)
    if issubclass(kind, dict):
        items = islice(dict.items(value), _MOST_ITEMS)
        return [(f"[{key!r}]", inner) for key, inner in items if type(key) in (str, int)]
    if issubclass(kind, list | tuple):
        return [(f"[{index}]", inner) for index, inner in enumerate(islice(value, _MOST_ITEMS))]
    if kind.__dictoffset__ and not issubclass(kind, type | ModuleType) and not is_installed(kind):
        return [(f".{name}", inner) for name, inner in vars(value).items()]
    return []


def find_line(pattern: str, near: Place | None, files: Iterable[str] = ()) -> Place | None:
    """The line that matches, in the user's running files or in these, nearest to a place."""
    file, line = near or ("", 0)
    found = matching_lines(pattern, files)
    return min(found, key=lambda place: (place[0] != file, abs(place[1] - line)), default=None)


def running_files() -> list[str]:
    running = (frame.f_code.co_filename for frame in user_frames())
    return list(dict.fromkeys([*running, *filter(None, [source.script_file])]))


def matching_lines(pattern: str, files: Iterable[str] = ()) -> list[Place]:
    return [
        (shown(file), number)
        for file in dict.fromkeys([*running_files(), *files])
        for number, line in enumerate(lines_of(file), start=1)
        if re.search(pattern, line.partition("#")[0])
    ]
