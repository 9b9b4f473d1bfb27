"""One rank's process under torchrun.

The model has the main thread, as it has in training, where it may get stuck for good. The command
runs on a second thread, which can then still gather, print and exit.
"""

import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

import msgspec
import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch.distributed.rendezvous import rendezvous

from modinspect.errors import InspectError, describe
from modinspect.jobs.ranks.launch import VARIABLES
from modinspect.jobs.ranks.merging import Outcome, merge, name_ranks, outcome_of, with_ranks
from modinspect.report.model import ModelReport
from modinspect.runtime.model import session
from modinspect.runtime.model.source import user_line
from modinspect.runtime.ranks.lockstep import POINT_TO_POINT, Lockstep, Stopped, wait_until
from modinspect.runtime.recording import collectives
from modinspect.runtime.step import Step
from modinspect.tensors.summary import summarize

log = logging.getLogger("modinspect")

Result = TypeVar("Result")

_PrefixStore: Any = dist.PrefixStore  # type: ignore[attr-defined]

_FAILED = 2
_GRACE_SECONDS = 10.0  # for a rank that is alive to see a timeout and say where it is
_UNWINDING_SECONDS = 2.0


class Job:
    def __init__(self, device: str | None, timeout: float) -> None:
        self._timeout = timeout
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._targets = 0
        self._stuck_in: str | None = None
        try:
            self._join(device)
        except (RuntimeError, ValueError, TimeoutError) as error:
            raise InspectError(
                f"Could not join the other ranks: {describe(error)}\n"
                f"To run alone, unset {', '.join(VARIABLES)}."
            ) from error

    def _join(self, device: str | None) -> None:
        patience = timedelta(seconds=self._timeout)
        store, self.rank, self._world_size = next(rendezvous("env://", timeout=patience))
        # One store outlives restarts, and serves each command of a script.
        attempt = f"modinspect/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        run = store.add(f"{attempt}/runs of {self.rank}", 1)
        self._store = _PrefixStore(f"{attempt}/{run}", store)
        self._store.set(f"joined/{self.rank}", "")
        if absent := self._absent("joined", self._timeout):
            raise TimeoutError(f"{name_ranks(absent)} did not start in {self._timeout:g} s.")
        on_gpus = torch.cuda.is_available() and (device or "").strip().lower() != "cpu"
        self._gpu = (
            int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count() if on_gpus else None
        )
        self._use_gpu()
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpus else "gloo",
            store=_PrefixStore("group", self._store.clone()),
            rank=self.rank,
            world_size=self._world_size,
            # Ours must run out first: it can say what each rank was doing.
            timeout=timedelta(seconds=self._timeout + 3 * _GRACE_SECONDS),
        )

    def _use_gpu(self) -> None:
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)

    def run(self, command: Callable[[], int]) -> NoReturn:
        threading.Thread(target=self._conduct, args=(command,), daemon=True).start()
        while True:
            self._tasks.get()()

    def _conduct(self, command: Callable[[], int]) -> NoReturn:
        code = _FAILED
        try:
            self._use_gpu()
            code = self._leave_together(command())
        except BaseException as error:
            log.debug("", exc_info=True)
            print(f"error: rank {self.rank}: {describe(error)}", file=sys.stderr)
        finally:
            sys.stderr.flush()
            # A normal exit would wait for a thread that is stuck, or abort inside the backend.
            os._exit(code)

    def _leave_together(self, code: int) -> int:
        """torchrun ends every rank as soon as one fails, so none may leave before rank 0."""
        sys.stderr.flush()
        if self.rank == 0:
            self._store.set("exit", str(code))
        self._store.wait(["exit"], timedelta(days=7))  # its output may be in a pager
        code = int(self._store.get("exit"))
        # Nor should the signal, sent when the quickest has left, replace the code of the others.
        wait([self._on_main(lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))], timeout=0.5)
        with suppress(RuntimeError):  # the store may have gone with rank 0
            self._store.set(f"leaving/{self.rank}", "")
            self._absent("leaving", _GRACE_SECONDS)
        return code

    def _on_main(self, task: Callable[[], Result]) -> Future[Result]:
        done: Future[Result] = Future()

        def run() -> None:
            try:
                done.set_result(task())
            except Exception as error:
                done.set_exception(error)

        self._tasks.put(run)
        return done

    def inspect(self, target: str, work: Callable[[], ModelReport]) -> ModelReport:
        """Do the work on every rank. Rank 0 gets the report on all of them."""
        if self._stuck_in is not None:
            error = f"Not inspected, as the ranks timed out in {self._stuck_in}."
            return ModelReport(target=target, error=error)
        self._targets += 1
        name = f"target {self._targets}"
        lockstep = Lockstep(_PrefixStore(name, self._store), self._timeout)
        done = self._on_main(lambda: self._work(target, work, lockstep))
        if self._ends_in_time(done, lockstep):
            report = with_ranks(done.result())
            outcome = outcome_of(report, lockstep, self.rank)
        else:
            report, outcome = ModelReport(target=target), _stuck(lockstep)
        self._store.set(f"{name}/outcome/{self.rank}", msgspec.msgpack.encode(outcome))

        if self.rank == 0:
            outcomes, late = self._gather(name, lockstep), lockstep.timed_out()
            report = merge(report, outcomes, self._timeout if late else None)
            self._store.set(f"{name}/verdict", "halt" if late else "go on")
        patience = self._timeout + 3 * _GRACE_SECONDS
        if not wait_until(lambda: self._store.check([f"{name}/verdict"]), patience):
            raise SystemExit(f"rank 0 has not answered in {patience:g} s")
        if self._store.get(f"{name}/verdict") == b"halt":
            self._stuck_in = target
        return report

    def _work(
        self, target: str, work: Callable[[], ModelReport], lockstep: Lockstep
    ) -> ModelReport:
        failure = None
        ours = session.Session(self._world_size, lockstep)
        with session.opened(ours), collectives.watching(lockstep.admit):
            try:
                report = work()
            except Stopped:
                report = _as_far_as_it_got(target, lockstep.last_step)
            except (Exception, SystemExit) as error:
                log.debug("", exc_info=True)
                failure = describe(error)
                report = ModelReport(target=target, error=failure)
        lockstep.finish(failure)
        return report

    def _ends_in_time(self, done: Future[ModelReport], lockstep: Lockstep) -> bool:
        """A send or a receive is not checked beforehand, so all ranks could be stuck in one."""
        seen, since = None, time.monotonic()
        while not wait([done], timeout=0.1).done:
            recorder = lockstep.recorder
            calls = len(recorder.step.recorder.frames) if recorder.step else 0
            if (now := (recorder, calls, len(recorder.collectives))) != seen:
                seen, since = now, time.monotonic()
            unchecked = any(last.name in POINT_TO_POINT for last in recorder.collectives[-1:])
            if unchecked and time.monotonic() - since > self._timeout:
                lockstep.time_out()
            if lockstep.timed_out():
                return bool(wait([done], timeout=_UNWINDING_SECONDS).done)
        return True

    def _gather(self, name: str, lockstep: Lockstep) -> list[Outcome]:
        prefix = f"{name}/outcome"
        if not lockstep.timed_out() and self._absent(prefix, self._timeout):
            lockstep.time_out()
        absent = set(self._absent(prefix, _GRACE_SECONDS))
        return [
            Outcome(stuck="without an answer")
            if rank in absent
            else msgspec.msgpack.decode(self._store.get(f"{prefix}/{rank}"), type=Outcome)
            for rank in range(self._world_size)
        ]

    def _absent(self, prefix: str, seconds: float) -> list[int]:
        keys = [f"{prefix}/{rank}" for rank in range(self._world_size)]
        if wait_until(lambda: self._store.check(keys), seconds):
            return []
        return [rank for rank, key in enumerate(keys) if not self._store.check([key])]


def _as_far_as_it_got(target: str, step: Step | None) -> ModelReport:
    if step is None:
        return ModelReport(target=target)
    report = summarize(target, step.loaded.inventory())
    return replace(report, calls=(step.traffic or step.recorder).calls())


def _stuck(lockstep: Lockstep) -> Outcome:
    """Said from the second thread, of a main thread that has not come back."""
    recorder = lockstep.recorder
    step, places = recorder.step, []
    main: Any = threading.main_thread().ident
    if step is not None and (frame := step.recorder.open_frame(main)):
        places.append(f"in {step.label(frame)}")
    if line := user_line(traceback.extract_stack(sys._current_frames()[main])):
        places.append(f"at {line}")
    place = " ".join(places) or "outside the model"
    trails = lockstep.trails | {lockstep.stage: recorder.trail(error=place)}
    return Outcome(stuck=place, stopped=True, trails=trails)
