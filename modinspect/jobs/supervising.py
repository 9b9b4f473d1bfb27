"""Running a user's script under the guard, so that however it ends, it leaves nothing behind.

On Linux there are three processes. The one that the user started only waits. Its child keeps the
journal, and has a session of its own, so that it outlives a kill and can put the files back. The
grandchild runs the script. Elsewhere, the first process keeps the journal itself.
"""

import atexit
import gc
import io
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

import psutil
from msgspec.structs import replace

from modinspect import processes
from modinspect.errors import InspectError
from modinspect.guard.hosts import Hosts
from modinspect.guard.inside import Inside, own_work
from modinspect.guard.journal import new_member, own_journal
from modinspect.guard.plan import Plan
from modinspect.guard.session import Session, recover
from modinspect.guard.undoing import Undoing
from modinspect.jobs import isolation
from modinspect.report.effects import Files

FORKS = sys.platform == "linux"
_SECONDS_A_TICK = 0.01
_QUIET_SECONDS_TO_EXIT = 10.0  # of a script that is exiting, and no longer writes
_MOST_SECONDS_TO_EXIT = 600.0
_SECONDS_TO_OBEY = 30.0  # after a signal
_SECONDS_FOR_HELPERS = 4.0  # torch_shm_manager frees shared memory 2 s after its parent has ended
_ENDINGS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


class Outcome(NamedTuple):
    result: Any  # the work's, or an InspectError
    files: Files
    not_sent: tuple[str, ...]
    ended: tuple[str, ...]

    def beside(self, other: "Outcome") -> "Outcome":
        """With what the user must also hear of another run of the same command."""
        own, theirs = self.files, other.files
        failed, overtaken = theirs.failed | own.failed, theirs.overtaken | own.overtaken
        return Outcome(
            self.result,
            replace(own, failed=failed, overtaken=overtaken),
            tuple(dict.fromkeys((*self.not_sent, *other.not_sent))),
            tuple(dict.fromkeys((*self.ended, *other.ended))),
        )

    @property
    def error(self) -> str:
        """Of a result that is a report. It is empty if all went well."""
        if isinstance(self.result, InspectError):
            return str(self.result)
        models = self.result.models if self.result else ()
        return "\n".join(model.error for model in models if model.error)


Supervise = Callable[[Callable[[], object]], Outcome]


class Supervised(NamedTuple):
    work: Callable[[], Any]  # its result must pickle
    keep: tuple[str, ...]
    hosts: tuple[str, ...]
    on_recovery: Callable[[Files], None]

    def run(self) -> Outcome:
        Hosts(self.hosts)
        root = os.path.realpath(os.getcwd())
        plan = Plan(
            root=root,
            journal=own_journal(root),
            member=new_member(),
            keep=self.keep,
            hosts=self.hosts,
        )
        if not isolation.wanted or "torch" in sys.modules:
            return self._in_this_process(plan)
        return self._forked(plan) if FORKS else self._spawned(plan)

    def _session(self, plan: Plan) -> Session:
        session = Session(plan)
        self.on_recovery(session.recovered)
        return session

    def _in_this_process(self, plan: Plan) -> Outcome:
        session, over, spared = self._session(plan), threading.Event(), processes.descendants()

        def settle() -> None:
            own_work.is_on = True
            while not over.wait(_SECONDS_A_TICK):
                session.settler.tick()

        settler = threading.Thread(target=settle, daemon=True)
        settler.start()
        try:
            with Inside(plan):
                result = isolation.attempt(self.work)
        finally:
            over.set()
            settler.join()
            # multiprocessing's tracker serves this whole process.
            now = processes.descendants()
            spared += [each for each in now if "resource_tracker" in processes.command_of(each)]
            ended = processes.end_descendants(grace=_SECONDS_FOR_HELPERS, spared=spared)
            left = session.leave()
        return Outcome(result, *left, tuple(ended))

    def _spawned(self, plan: Plan) -> Outcome:
        session = self._session(plan)
        task = Path(plan.journal, f"{plan.member}.task")
        task.write_bytes(pickle.dumps((plan, self.work)))
        command = [sys.executable, "-m", __name__, str(task), str(os.getpid())]
        child = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert child.stdout is not None
        return _Supervisor(session, child.pid, child.poll, child.stdout).outcome()

    def _forked(self, plan: Plan) -> Outcome:
        processes.adopt_orphans()
        front, (reading, writing) = os.getpid(), os.pipe()
        if keeper := os.fork():
            os.close(writing)
            return self._wait_for(keeper, reading, plan)
        os.close(reading)
        outcome = isolation.attempt(partial(self._keep, plan, front, writing))
        if isinstance(outcome, partial):  # this is the script's process
            outcome()
        with suppress(OSError), open(writing, "wb") as pipe:
            pickle.dump(outcome, pipe)
        os._exit(0)

    def _keep(self, plan: Plan, front: int, to_front: int) -> Outcome | partial[NoReturn]:
        from modinspect.guard import syscalls
        from modinspect.guard.kernel_calls import Decider

        processes.adopt_orphans()
        parent, (ours, theirs) = os.getpid(), socket.socketpair()
        if not (script := os.fork()):
            ours.close()
            os.close(to_front)
            processes.die_with(parent)
            listener = syscalls.install_filter() if theirs.recv(1) == b"y" else None
            socket.send_fds(theirs, [b"."], [] if listener is None else [listener])
            if listener is not None:
                os.close(listener)
            if not theirs.recv(1):  # the journal could not be started
                os._exit(1)
            plan = replace(plan, kernel_watches=listener is not None)
            return partial(_be_the_script, plan, self.work, theirs.detach())
        theirs.close()
        os.setsid()
        ours.send(b"y" if syscalls.can_watch(script) else b"n")
        descriptors = socket.recv_fds(ours, 1, 1)[1]
        plan = replace(plan, kernel_watches=bool(descriptors))
        session = self._session(plan)
        supervisor = _Supervisor(session, script, _reaper(script), ours.makefile("rb"), front)
        if descriptors:
            answer = partial(syscalls.Listener(*descriptors).answer, Decider(plan, session, script))
            supervisor.serve(descriptors[0], answer)
        ours.send(b".")
        return supervisor.outcome()

    def _wait_for(self, keeper: int, reading: int, plan: Plan) -> Outcome:
        with _on_signals(partial(processes.send, keeper)), open(reading, "rb") as pipe:
            told = pipe.read()
            code = os.waitstatus_to_exitcode(os.waitpid(keeper, 0)[1])
        outcome: Outcome | InspectError | None = None if code else pickle.loads(told)
        if isinstance(outcome, Outcome):
            return outcome
        processes.end_descendants(kill=True)
        self.on_recovery(recover(plan.root, Undoing(plan.root)))
        raise outcome or InspectError(f"The script's supervisor {processes.how_it_ended(code)}.")


def _be_the_script(plan: Plan, work: Callable[[], Any], results: int) -> NoReturn:
    Inside(plan)  # never closed, since exit handlers are guarded too
    atexit.register(_flush_files)  # before the script's handlers, so that it runs after them
    process = os.getpid()
    result = isolation.attempt(work)
    if os.getpid() == process:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with open(results, "wb") as pipe:
            sent = isolation.attempt(partial(pickle.dumps, [result]))
            pipe.write(pickle.dumps([sent]) if isinstance(sent, InspectError) else sent)
    raise SystemExit(0)  # it exits as any Python program does


def _flush_files() -> None:
    """The collector may close a forgotten file before its buffer, as it takes a cycle apart."""
    for each in gc.get_objects():
        if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(OSError, ValueError):
                each.flush()


@contextmanager
def _on_signals(handle: Callable[[int], None]) -> Iterator[None]:
    heard = (n for n in _ENDINGS if signal.getsignal(n) != signal.SIG_IGN)  # not so under nohup
    before = {number: signal.signal(number, lambda n, _: handle(n)) for number in heard}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Supervisor:
    def __init__(
        self,
        session: Session,
        script: int,
        poll: Callable[[], int | None],
        results: IO[bytes],
        front: int | None = None,
    ) -> None:
        self._session, self._script, self._poll, self._front = session, script, poll, front
        self._result: list[Any] = []
        self._reader = threading.Thread(target=self._receive, args=(results,), daemon=True)
        self._result_at: float | None = None
        self._signalled_at: float | None = None
        self._interruptions = 0
        self._ended: list[str] = []
        self._seen: set[psutil.Process] = set()
        self._calls: tuple[Any, Callable[[], None]] | None = None

    def serve(self, descriptor: int, answer: Callable[[], None]) -> None:
        self._calls = select.poll(), answer
        self._calls[0].register(descriptor, select.POLLIN)

    def outcome(self) -> Outcome:
        self._reader.start()
        with _on_signals(self._pass_on):
            try:
                while (code := self._poll()) is None and not self._is_orphaned():
                    self._work_for_a_moment()
                    self._hurry()
            finally:
                self._end_the_rest()
                left = self._session.leave()
            self._reader.join(0 if code is None else 1)
        if code is None or self._is_orphaned():
            os._exit(1)
        early = f"The script's process {processes.how_it_ended(code)} before there was a report."
        return Outcome((self._result or [InspectError(early)])[0], *left, tuple(self._ended))

    def _receive(self, results: IO[bytes]) -> None:
        with suppress(EOFError, pickle.UnpicklingError, OSError):
            self._result = pickle.load(results)
            self._result_at = time.monotonic()

    def _is_orphaned(self) -> bool:
        return self._front is not None and processes.is_orphan_of(self._front)

    def _pass_on(self, number: int) -> None:
        self._signalled_at = self._signalled_at or time.monotonic()
        if os.name != "nt":  # there, the console has told the script
            processes.send(
                self._script, signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
            )

    def _work_for_a_moment(self) -> None:
        events = self._calls[0].poll(_SECONDS_A_TICK * 1000) if self._calls else []
        if self._calls and events and events[0][1] & select.POLLIN:
            self._calls[1]()
            return
        if events or not self._calls:
            time.sleep(_SECONDS_A_TICK)
        self._session.settler.tick()
        if self._front is None:  # nothing adopts orphans here, so they are remembered
            self._seen.update(processes.descendants())
            time.sleep(10 * _SECONDS_A_TICK)

    def _hurry(self) -> None:
        """An interrupt gets Python past a thread that never ends, to its exit handlers."""
        now = time.monotonic()
        if self._signalled_at is not None and now - self._signalled_at > _SECONDS_TO_OBEY:
            self._cut_off(f"the script, {_SECONDS_TO_OBEY:.0f} s after the signal", kill=True)
        if self._result_at is not None:
            quiet = now - max(self._result_at, self._session.settler.last_activity)
            if quiet > _QUIET_SECONDS_TO_EXIT or now - self._result_at > _MOST_SECONDS_TO_EXIT:
                self._result_at, self._interruptions = now, self._interruptions + 1
                what = "a thread or exit handler of the script, which did not finish"
                self._cut_off(what, kill=self._interruptions > 2 or os.name == "nt")

    def _cut_off(self, what: str, *, kill: bool) -> None:
        self._ended += [what] * (what not in self._ended)
        processes.send(self._script, processes.KILL if kill else signal.SIGINT)

    def _end_the_rest(self) -> None:
        """They may still write as they end, so their calls are answered meanwhile."""
        is_over = self._poll() is not None

        def end() -> None:
            grace = _SECONDS_FOR_HELPERS if is_over else 0.0
            self._ended += processes.end(
                lambda: {*processes.descendants(), *self._seen}, grace=grace, kill=not is_over
            )

        ending = threading.Thread(target=end)
        ending.start()
        while ending.is_alive():
            self._work_for_a_moment() if is_over and self._calls else ending.join()
        self._poll()


def _reaper(script: int) -> Callable[[], int | None]:
    """Gives the script's exit code once it has one, and buries the orphans that we have adopted."""
    codes: dict[int, int] = {}

    def poll() -> int | None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == script:
                    codes[script] = os.waitstatus_to_exitcode(ended[1])
        return codes.get(script)

    return poll


if __name__ == "__main__":  # where the script's process cannot be forked
    processes.exit_with(int(sys.argv[2]))
    results = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    plan, work = pickle.loads(Path(sys.argv[1]).read_bytes())
    _be_the_script(plan, work, results)
