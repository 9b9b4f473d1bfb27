"""Running each task in a process of its own, so that whatever a model does, the others report.

Only the installed command turns this on. A Python caller's models run in the caller's process.
"""

import logging
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple, NoReturn, TypeVar

from modinspect import paths, progress
from modinspect.errors import InspectError, describe

Result = TypeVar("Result")

_POLL_SECONDS = 0.2

log = logging.getLogger("modinspect")
wanted = False


class Task(NamedTuple):
    work: Callable[[], Any]  # it and its result must pickle
    timeout: float | None = None


def attempt(work: Callable[[], Result]) -> Result | InspectError:
    """The result, or an error that tells the user why there is none."""
    try:
        with paths.pinned():
            return work()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        log.debug("", exc_info=True)
        hint = "" if isinstance(error, InspectError) else "\nAdd --verbose for the traceback."
        return InspectError(describe(error) + hint)


def run_apart(tasks: Sequence[Task], jobs: int = 1) -> list[Any]:
    """Each task's result or InspectError, in order. Up to `jobs` run at once."""
    demanded = jobs > 1 or any(task.timeout for task in tasks)
    # Neither a debugger nor what a wrapper script has set up in torch would follow into a child.
    if not demanded and (not wanted or sys.gettrace() is not None or "torch" in sys.modules):
        return [attempt(task.work) for task in tasks]
    results = dict(_as_they_end(tasks, jobs))
    return [results[index] for index in range(len(tasks))]


def result_apart(work: Callable[[], Result], timeout: float | None = None) -> Result:
    """For a command with one piece of work. It raises InspectError if that fails."""
    (result,) = run_apart([Task(work, timeout)])
    if isinstance(result, InspectError):
        raise result
    return result  # type: ignore[no-any-return]


def _as_they_end(tasks: Sequence[Task], jobs: int) -> Iterator[tuple[int, Any]]:
    from multiprocessing import connection, get_context

    from modinspect import processes

    if wanted:  # what a model starts is ours to end, even if the model's process crashes
        processes.adopt_orphans()
    spared = processes.descendants()
    # A fork is quick, and is safe until torch has run something.
    forks = sys.platform == "linux" and "torch" not in sys.modules
    context = get_context("fork" if forks else "spawn")
    waiting, running = deque(enumerate(tasks)), dict[int, _Child]()
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                index, task = waiting.popleft()
                running[index] = _Child(context, task, alone=jobs == 1)
            connection.wait([child.results for child in running.values()], _POLL_SECONDS)
            for index, child in list(running.items()):
                if (ending := child.ending()) is not None:
                    running.pop(index).end()
                    yield index, ending.result
                    if forks and ending.used_torch and len(waiting) > 1:
                        import_module("modinspect.runtime.tracing")  # once, for all that follow
    finally:
        for child in running.values():
            child.end()
        if wanted and forks:
            processes.end_descendants(spared=spared)


class _Ending(NamedTuple):
    result: Any
    used_torch: bool = False


class _Child:
    def __init__(self, context: Any, task: Task, *, alone: bool) -> None:
        self.results, sending = context.Pipe(duplex=False)
        self._timeout, self._started = task.timeout, time.monotonic()
        arguments = task.work, sending, alone, log.level, os.getpid()
        self._process = context.Process(target=_work_and_exit, args=arguments)
        self._process.start()
        sending.close()

    def ending(self) -> _Ending | None:
        """How the process ended, or None while it still runs."""
        # Asked first: what it sent before it ended is then sure to be in the pipe.
        code = self._process.exitcode
        with suppress(EOFError, OSError):
            if self.results.poll():
                return self.results.recv()  # type: ignore[no-any-return]
        if code is not None:
            from modinspect.processes import how_it_ended

            return _Ending(InspectError(f"Its process {how_it_ended(code)} before it was done."))
        if self._timeout and time.monotonic() - self._started > self._timeout:
            late = f"It did not finish in {self._timeout:g} s. If it is only slow, raise --timeout."
            return _Ending(InspectError(late))
        return None

    def end(self) -> None:
        from modinspect import processes

        started = processes.descendants(self._process.pid) if self._process.is_alive() else []
        self._process.kill()
        self._process.join()
        processes.end(lambda: started)
        self.results.close()


def _work_and_exit(
    work: Callable[[], Any], results: Any, alone: bool, level: int, parent: int
) -> NoReturn:
    from modinspect import processes

    processes.exit_with(parent)
    progress.muted = not alone
    # A stream of its own, since a model may close it or wrap it anew.
    sys.stdout = open(2, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
        log.setLevel(level)
    if alone:
        with suppress(OSError):
            sys.stdin = open(0, closefd=False)  # noqa: SIM115 (so that breakpoint() works)
    try:
        result = attempt(work)
    except KeyboardInterrupt:
        result = InspectError("It was interrupted.")
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    results.send(_Ending(result, used_torch="torch" in sys.modules))
    os._exit(0)  # a normal exit would wait for every thread that the model has started
