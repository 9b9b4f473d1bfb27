"""Following a training into the processes that its script starts.

The script's own process is the leader. Each Python process that it starts before any training is a
follower, and is watched in the same way. A follower that has trained posts its report, and the
leader then stops the script, so that nothing after the training runs.
"""

from __future__ import annotations

import os
import pickle
import signal
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from itertools import count, takewhile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from modinspect import guard, paths, processes
from modinspect.patching import Patches

if TYPE_CHECKING:
    from modinspect.facts import Place
    from modinspect.report.loop import RunReport
    from modinspect.runtime.watching.script import Script

_MAILBOX = "MODINSPECT_MAILBOX"
_AGAIN = "from modinspect.jobs.following import follow_script; follow_script{!a}"
_SECONDS_TO_LEAVE, _SECONDS_TO_REPORT, _SECONDS_FOR_THE_LEADER = 10.0, 25.0, 600.0
_NEVER_TRAIN = ("_worker_loop", "_run_server")  # a DataLoader's worker, and a Manager's server
_OUTLIVE_THE_SCRIPT = (*_NEVER_TRAIN, "_process_worker")  # an executor ends its own, at exit

_numbers = count()


class Post(NamedTuple):
    """What one process saw. A rank other than 0 has no report."""

    report: RunReport | None
    error: str | None
    trained: bool
    uncut_steps: int | None = None  # that would soon show whether a cut made it fail


class Request(Protocol):
    def watched(self, script: Script) -> Post: ...


class Mailbox:
    """The folder through which the processes of a run talk, as a follower uses it."""

    is_follower = True

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def own(self, kind: str) -> Path:
        return self.folder / f"{os.getpid()}.{kind}"

    def add(self, place: Place | None, name: list[str]) -> None:
        self.own(f"{next(_numbers):06}.start").write_bytes(pickle.dumps((place, name)))

    def claim(self, own_name: list[str]) -> None:
        """Mark this process's own start as followed. A launcher's stays open, as it is not."""
        for file, (_, name) in self._open_starts():
            if _is_named(own_name, name):
                with suppress(FileExistsError):
                    file.with_suffix(".followed").touch(exist_ok=False)
                    return

    def unfollowed(self) -> list[Place | None]:
        """The leader tells of a follower's too."""
        return []

    def tell_of_training(self) -> None:
        self.own("trains").touch()

    def join(self) -> None:
        """A follower goes on to exit, and then Python waits for its processes."""

    def _open_starts(self) -> Iterator[tuple[Path, Any]]:
        for file in sorted(self.folder.glob("*.start")):
            if not file.with_suffix(".followed").exists():
                with suppress(EOFError, pickle.UnpicklingError):  # it is still being written
                    yield file, pickle.loads(file.read_bytes())


class Leader(Mailbox):
    is_follower = False

    def __init__(self, run: Request) -> None:
        super().__init__(guard.scratch_folder())
        (self.folder / "task").write_bytes(pickle.dumps((run, os.getpid(), paths.start_folder())))
        self._posts: dict[Path, Post] = {}

    @contextmanager
    def leading(self, script: Script) -> Iterator[None]:
        self._script, self._earlier, over = script, _children(), threading.Event()
        listener = threading.Thread(target=self._listen, args=(over,), daemon=True)
        with Patches() as patches:
            patches.set_variable(_MAILBOX, str(self.folder))
            follow_processes(patches)
            for package in ("lightning.fabric", "lightning_fabric"):
                launcher = f"{package}.strategies.launchers.subprocess_script"
                patches.on_import(launcher, partial(_ask_before_killing, patches))
            listener.start()
            try:
                yield
            finally:
                over.set()
                listener.join()
                self._dismiss()
                for child in _children() - self._earlier:
                    child.terminate()

    def posts(self) -> list[Post]:
        for file in set(self.folder.glob("*.post")) - self._posts.keys():
            with suppress(EOFError, pickle.UnpicklingError):  # it is still being written
                self._posts[file] = pickle.loads(file.read_bytes())
        return list(self._posts.values())

    def unfollowed(self) -> list[Place | None]:
        """They do not matter once the training has been seen."""
        return [] if self._trained() else [place for _, (place, _) in self._open_starts()]

    def join(self) -> None:
        """Python would wait for them as it exits."""
        for child in _children() - self._earlier - _helpers:
            if not self._script.trains:
                child.join()

    def _has_the_training(self) -> bool:
        return any(post.trained and post.report for post in self.posts())

    def _listen(self, over: threading.Event) -> None:
        while not over.wait(0.05):
            if not self._script.trains and self._has_the_training():
                self._script.relieve()
                (self.folder / "dismissed").touch()
                return

    def _trained(self) -> set[int]:
        return {int(file.stem) for file in self.folder.glob("*.trains")} - {os.getpid()}

    def _trainers(self) -> set[int]:
        """Other followers are left to the script: a pool hangs if its idle worker is ended."""
        pids = self._trained()
        return pids and pids & {process.pid for process in processes.descendants()}

    def _dismiss(self) -> None:
        """One that still trains, as after a timeout, reports what it saw when it is told to end."""
        (self.folder / "dismissed").touch()
        is_open = not self._script.trains and not self._has_the_training()
        for pid in self._trainers():
            if not (self.folder / f"{pid}.post").exists():
                processes.send(pid, signal.SIGTERM)
        deadline = time.monotonic() + (_SECONDS_TO_REPORT if is_open else _SECONDS_TO_LEAVE)
        while self._trainers() and time.monotonic() < deadline:
            time.sleep(0.05)


def _is_named(own_name: list[str], name: list[str]) -> bool:
    """A shell's redirections may follow the name, and a shell expands `$DATA` and `*.csv`."""
    literal = list(takewhile(lambda word: not set(word) & set("$*?~"), name))
    is_expanded = 0 < len(literal) < len(name) and own_name[: len(literal)] == literal
    return is_expanded or name[: len(own_name)] == own_name


_helpers: set[Any] = set()


def follow_processes(patches: Patches) -> None:
    """Those of multiprocessing, whether it forks or spawns them."""

    def start(original: Callable[..., Any], process: Any) -> Any:
        if _target_of(process) in _OUTLIVE_THE_SCRIPT:
            _helpers.add(process)
            patches.callback(_helpers.discard, process)
        return original(process)

    def bootstrap(original: Callable[..., Any], process: Any, *args: Any, **kwargs: Any) -> Any:
        may_train = "torch" in sys.modules and _target_of(process) not in _NEVER_TRAIN
        if may_train and _MAILBOX in os.environ and not guard.has_trained():
            process.run = partial(_follow_function, process.run, process.name)
        return original(process, *args, **kwargs)

    def wrap(module: ModuleType) -> None:
        patches.around(module.BaseProcess, "start", start)
        patches.around(module.BaseProcess, "_bootstrap", bootstrap)

    patches.on_import("multiprocessing.process", wrap)


def follow_this_program(patches: Patches) -> None:
    """As a Python program starts. If it may be the training, it starts again, under watch."""
    follow_processes(patches)
    if _MAILBOX not in os.environ or guard.has_trained() or sys.argv[0] in ("-c", "-", ""):
        return
    *flags, name = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if is_module := sys.argv[0] == "-m":  # as in `-m train`, `-um train` or `-umtrain`
        joined, _, name = (name if name.startswith("-") else flags.pop() + name).partition("m")
        flags.append(joined)
    if name.partition(".")[0] != "modinspect" and _may_train(name, is_module=is_module):
        again = _AGAIN.format((name, is_module, len(sys.argv) - 1))
        flags = [flag for flag in flags if flag not in ("-", "--")]
        command = [sys.executable, *flags, "-c", again, *sys.orig_argv[1:]]
        if os.name == "nt":  # there, exec starts a new process and does not wait for it
            import subprocess

            os._exit(subprocess.call(command))
        os.execv(sys.executable, command)


def follow_script(name: str, is_module: bool, arguments: int) -> None:
    """`sys.argv` holds all that Python was first given, and ends in the script's arguments."""
    from modinspect.runtime.watching.script import Script

    mailbox, given = Mailbox(Path(os.environ[_MAILBOX])), sys.argv[1:]
    script = Script(name, given[len(given) - arguments :], mailbox, is_module=is_module)
    # Only at its end, since the script may not wait for it, and it may yet have trained.
    _follow(script, mailbox, partial(mailbox.claim, given))


def _follow_function(body: Callable[[], object], name: str) -> None:
    from modinspect.runtime.watching.script import Script

    mailbox = Mailbox(Path(os.environ[_MAILBOX]))
    mailbox.claim([name])  # at once, since a pool's worker may outlive the script
    _follow(Script(name, [], mailbox, is_module=False, body=body), mailbox)


def _may_train(name: str, *, is_module: bool) -> bool:
    """A rank, or the user's own code. An installed tool, such as a launcher, is left alone."""
    if is_module:
        spec = find_spec(name.partition(".")[0])
        name = (spec and spec.origin) or name
    elif not os.path.isfile(name):
        return False
    installed = (sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "scripts"))
    is_tool = "site-packages" in name or any(Path(name).is_relative_to(each) for each in installed)
    return not is_tool or ("LOCAL_RANK" in os.environ and "_inductor" not in name)


def _follow(script: Script, mailbox: Mailbox, then: Callable[[], None] = lambda: None) -> None:
    """The process ends as it would have, unless it trains."""
    run, leader, folder = pickle.loads((mailbox.folder / "task").read_bytes())
    with _until_it_has_posted(script):
        with paths.pinned(folder), script.as_main():
            post = run.watched(script)
        then()
        if post.trained or (post.report and post.report.models[0].totals) or script.rank:
            mailbox.own("post").write_bytes(pickle.dumps(post))
    if not post.trained or (script.rank and post.error):
        script.end_as_it_did()
        return
    deadline = time.monotonic() + _SECONDS_FOR_THE_LEADER
    while not (mailbox.folder / "dismissed").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    if not script.rank:
        _end_those_between(leader)
    for child in _children():
        child.terminate()


@contextmanager
def _until_it_has_posted(script: Script) -> Iterator[None]:
    """When one rank fails, its launcher ends the others, which may be making their reports."""

    def end_unless_it_trains(number: int, _: object) -> None:
        if not script.trains or os.getpid() != process:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    process, before = os.getpid(), signal.signal(signal.SIGTERM, end_unless_it_trains)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _end_those_between(leader: int) -> None:
    """A shell or a launcher would go on to what comes after the training."""
    import psutil

    with suppress(psutil.Error):
        parents = psutil.Process().parents()
        pids = [parent.pid for parent in parents]
        for parent in parents[: pids.index(leader)] if leader in pids else ():
            if "forkserver" not in processes.command_of(parent):
                parent.kill()


def _children() -> set[Any]:
    """Those of multiprocessing that Python waits for. It ends the others itself."""
    import multiprocessing

    return {child for child in multiprocessing.active_children() if not child.daemon}


def _ask_before_killing(patches: Patches, launcher: ModuleType) -> None:
    """When a rank dies, Lightning kills rank 0, which has yet to report."""

    def terminate(original: Callable[..., Any], *args: Any) -> None:
        os.kill(os.getpid(), signal.SIGALRM if hasattr(signal, "SIGALRM") else signal.SIGINT)
        time.sleep(_SECONDS_TO_REPORT)
        original(*args)

    with suppress(AttributeError):
        patches.around(launcher._ChildProcessObserver, "_terminate_all", terminate)


def _target_of(process: Any) -> str:
    return getattr(getattr(process, "_target", None), "__name__", "")
