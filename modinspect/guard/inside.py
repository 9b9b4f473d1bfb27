"""The guard's part in the script's own process, and in each Python program that it starts."""

import errno
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from modinspect.guard import programs, python_writes, services
from modinspect.guard.changes import Change
from modinspect.guard.hosts import Hosts
from modinspect.guard.plan import VARIABLE, Notes, Plan
from modinspect.guard.requests import hold_back_requests
from modinspect.guard.staying import is_data_code
from modinspect.patching import Patches

_STARTUP = str(Path(__file__).parent.with_name("startup"))
# Python's audit events that start a program, and the place of its command in each.
_STARTS = {"subprocess.Popen": 1, "os.system": 0, "os.exec": 1, "os.posix_spawn": 1, "os.spawn": 2}
_EVENTS = frozenset({*_STARTS, *python_writes.EVENTS})

_inside: "Inside | None" = None
own_work = threading.local()  # `is_on` while this thread writes for the guard itself


def scratch_folder() -> Path:
    """A new folder in the journal's, which goes when the run ends."""
    assert _inside is not None
    return Path(tempfile.mkdtemp(dir=os.path.dirname(_inside.notes.lines.path)))


def has_trained() -> bool:
    """Whether any process of this run has begun to."""
    return _inside is not None and _inside.notes.refreshed().late


def training_begins() -> None:
    """From now on, a new file is the training's result unless it is plainly a download."""
    if _inside is not None and not has_trained():
        with suppress(OSError):
            _inside.notes.add("training")


def seal(stop: Callable[[str], object]) -> None:
    """From now on, call `stop` before the script starts a program or sends anything.

    It gets the call in a few words, and is expected to raise.
    """
    training_begins()
    if _inside is not None:
        _inside.stop, _inside.is_sealed = stop, True


class Inside(Patches):
    """While it is open, this process is guarded."""

    def __init__(self, plan: Plan) -> None:
        global _inside
        super().__init__()
        self.hosts, self.notes = Hosts(plan.hosts), Notes(plan.journal, plan.member)
        self.callback(self.notes.lines.close)
        self.is_sealed = False
        self.stop: Callable[[str], object] = print
        self._process = os.getpid()
        if plan.kernel_watches:
            self._keeper = None
            self.around(signal, "signal", _with_restart)
        else:
            from modinspect.guard.keeping import Keeper

            self._keeper = Keeper(plan)
            self.callback(self._keeper.journal.close)
            python_writes.watch_native_writers(self, self._before)
        search_path = [_STARTUP, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        own = {VARIABLE: plan.encoded(), "PYTHONPATH": os.pathsep.join(dict.fromkeys(search_path))}
        for name, value in (services.VARIABLES | own).items():
            self.set_variable(name, value)
        hold_back_requests(self, self)
        services.switch_off_services(self, self, plan.journal)
        _listen_to_python()
        self.callback(globals().__setitem__, "_inside", _inside)
        _inside = self

    def withhold(self, what: str) -> None:
        with suppress(OSError):
            self.notes.add("unsent", what)
        is_the_script = threading.current_thread() is threading.main_thread()
        if self.is_sealed and is_the_script and os.getpid() == self._process:
            self.stop(what)

    def heard(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _STARTS:
            if event in ("open", "os.link", "os.symlink") or self._keeper is not None:
                for change in python_writes.changes_of(event, arguments):
                    self._before(change)
        elif commands := programs.acting(arguments[_STARTS[event]]):
            first = commands[0]
            if self.is_sealed:
                self.withhold(f"the command {programs.described(first)}")
                raise PermissionError(errno.EPERM, "modinspect starts no program in a short run.")
            if self._keeper is not None and first[0] != sys.executable:
                self.notes.add("unwatched", os.path.basename(first[0]))

    def _before(self, change: Change) -> None:
        own_work.is_on = True
        try:
            is_written = change.kind in ("write", "empty", "replace", "create")
            if is_written and is_data_code(sys._getframe(), late=self.notes.refreshed().late):
                with suppress(OSError):
                    self.notes.add("data", change.path)
            thread = threading.get_native_id()
            if self._keeper and not self._keeper.before(change, os.getpid(), thread):
                raise PermissionError(f"{change.path} belongs to modinspect's journal.")
        finally:
            own_work.is_on = False


@cache
def _listen_to_python() -> None:
    """Once, since an audit hook cannot be removed."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and _inside is not None and not getattr(own_work, "is_on", False):
            _inside.heard(event, arguments)

    sys.addaudithook(hook)


def _with_restart(original: Callable[..., Any], number: int, handler: Any) -> Any:
    """A call that waits for the guard must not fail because a data worker has just ended."""
    previous = original(number, handler)
    if number == signal.SIGCHLD:
        signal.siginterrupt(number, False)
    return previous
