"""The processes that a script starts, in which it may train where no watch can see."""

import os
import re
import subprocess
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

from modinspect.facts import Place
from modinspect.guard import programs
from modinspect.patching import Patches
from modinspect.runtime.watching import stack

_RUNS_PYTHON = re.compile(r"python|torchrun|accelerate|deepspeed|\.(py|sh)\b|^(\S*/)?(ba|z)?sh\b")
_START_HELPERS = ("torch.utils.data", "multiprocessing.managers")
_ELSEWHERE = (
    "No training was seen, and {}:{} starts another process, which could not be followed. Start it "
    "with this Python and its environment variables, or give `run` the script that it runs."
)


class Starts(Protocol):
    """The one record of each process that was started, and may train."""

    def add(self, place: Place | None, name: list[str]) -> None:
        """The process knows itself by `name`: Python's arguments, or multiprocessing's name."""

    def unfollowed(self) -> list[Place | None]: ...


class NeverFollowed(list[Place | None]):
    """The starts of a loop that is watched from inside."""

    def add(self, place: Place | None, name: list[str]) -> None:
        self.append(place)

    def unfollowed(self) -> list[Place | None]:
        return self


def unseen_training(starts: Starts) -> str | None:
    """The error for a script that was not seen to train, if it may have done so elsewhere."""
    places = starts.unfollowed()
    return _ELSEWHERE.format(*places[0] or ("the script", "?")) if places else None


def noting_children(starts: Starts) -> Patches:
    """Note each, except for a DataLoader's workers, a Manager's server and plain commands."""
    starting = threading.local()  # one start may make another call, as a Process forks

    def noting(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if getattr(starting, "is_on", False):
            return start(*args, **kwargs)
        callers = (frame.f_globals.get("__name__", "") for frame in stack.frames())
        if not any(name.startswith(_START_HELPERS) for name in callers):
            for name in _names(*args[:2], *filter(None, [kwargs.get("args")])):
                starts.add(stack.user_place(), name)
        starting.is_on = True
        try:
            return start(*args, **kwargs)
        finally:
            starting.is_on = False

    patches = Patches()
    patches.around(BaseProcess, "start", noting)
    patches.around(subprocess.Popen, "__init__", noting)
    for name in vars(os).keys() & {"system", "fork", "posix_spawn", "posix_spawnp"}:
        patches.around(os, name, noting)
    return patches


def _names(*given: Any) -> list[list[str]]:
    """One for each process that may train. The last that is `given` is the process or command."""
    if not given:
        return [[]]  # a bare fork
    if isinstance(given[-1], BaseProcess):
        return [[given[-1].name]]
    if not isinstance(given[-1], str | bytes | os.PathLike | list | tuple):
        return []
    return [
        command[os.path.basename(command[0]).startswith("python") :]
        for command in programs.acting(given[-1])
        if _RUNS_PYTHON.search(" ".join(command)) or _is_unknown_python_command(command)
    ]


def _is_unknown_python_command(command: list[str]) -> bool:
    """Such as `yolo`. Those that download or show logs are known not to train."""
    is_known = programs.downloads(command) or os.path.basename(command[0]) == "tensorboard"
    return not is_known and programs.is_python_script(command[0])
