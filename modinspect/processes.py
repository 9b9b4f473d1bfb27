"""Watching and ending child processes, for a model's, a script's and all that those start.

psutil is imported late, since most children start nothing, and are done before it would be.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

KILL = 9  # Windows has no name for it, and ends a process for any such number
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_SECONDS_TO_OBEY = 2.0


def adopt_orphans() -> None:
    """On Linux, a process that detaches itself or outlives its parent stays our descendant."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def is_orphan_of(parent: int) -> bool:
    if os.name != "nt":
        return os.getppid() != parent
    import psutil

    return not psutil.pid_exists(parent)


def die_with(parent: int) -> None:
    """On Linux, and at once. What this process has started is left to whoever adopts it."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, KILL)
    if is_orphan_of(parent):
        os._exit(1)


def exit_with(parent: int) -> None:
    """Once the parent has gone, end this process and all that it has started."""

    def wait() -> None:
        while not is_orphan_of(parent):
            time.sleep(0.2)
        end_descendants(kill=True)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def send(pid: int, number: int) -> None:
    with suppress(OSError):  # it has ended
        os.kill(pid, number)


def how_it_ended(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    cause = " (as happens when memory runs out)" if name == "SIGKILL" else ""
    return f"was ended by {name}{cause}"


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def descendants(pid: int | None = None) -> list[psutil.Process]:
    """Those that still run, of this process unless another is named."""
    if _is_childless(pid or os.getpid()):
        return []
    import psutil

    try:
        return list(filter(runs, psutil.Process(pid).children(recursive=True)))
    except psutil.Error:
        return []


def _is_childless(pid: int) -> bool:
    """As far as Linux tells. psutil would read every process of the machine to find out."""
    with suppress(OSError):
        threads = Path(f"/proc/{pid}/task").iterdir()
        return not any((thread / "children").read_bytes() for thread in threads)
    return False


def command_of(process: psutil.Process) -> str:
    import psutil

    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def runs(process: psutil.Process) -> bool:
    import psutil

    try:
        # The first thread is a zombie already while the others still end.
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_zombie
    except psutil.Error:
        return False


def end_descendants(
    *, grace: float = 0.0, kill: bool = False, spared: Collection[psutil.Process] = ()
) -> list[str]:
    return end(lambda: set(descendants()).difference(spared), grace=grace, kill=kill)


def end(
    find: Callable[[], Iterable[psutil.Process]], *, grace: float = 0.0, kill: bool = False
) -> list[str]:
    """The names of those that outlived `grace` seconds. Without `kill`, they are asked first."""
    started = time.monotonic()
    names: dict[psutil.Process, str] = {}
    while left := list(filter(runs, find())):
        import psutil

        late = time.monotonic() - started - grace
        for process in left if late >= 0 else ():
            with suppress(psutil.Error):
                if process not in names:
                    names[process] = process.name()
                    process.kill() if kill else process.terminate()
                elif late > _SECONDS_TO_OBEY:
                    process.kill()
        if late > 10 * _SECONDS_TO_OBEY:  # it is another user's, or stuck in the kernel
            break
        time.sleep(0.01)
    return list(names.values())
