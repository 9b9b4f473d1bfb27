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
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn, TypeVar

import msgspec
import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch.distributed.rendezvous import rendezvous

from modinspect.errors import FAILED, InspectError, describe
from modinspect.patching import attribute_set
from modinspect.report.model import ModelReport
from modinspect.report.ranks import Outcome
from modinspect.runtime.model import session
from modinspect.runtime.model.source import user_line
from modinspect.runtime.ranks.lockstep import POINT_TO_POINT, Lockstep, Stopped, wait_until
from modinspect.runtime.ranks.totals import with_ranks
from modinspect.runtime.recording import collectives
from modinspect.runtime.step import Step
from modinspect.tensors.summary import summarize
from modinspect.text import name_ranks

log = logging.getLogger("modinspect")

Result = TypeVar("Result")

_PrefixStore: Any = dist.PrefixStore  # type: ignore[attr-defined]

_GRACE_SECONDS = 10.0  # for a rank that is alive to see a timeout and say where it is
_UNWINDING_SECONDS = 2.0


class Gathered(NamedTuple):
    report: ModelReport  # this rank's own
    outcomes: Sequence[Outcome] = ()  # on rank 0, those of all ranks
    waited: float | None = None  # the timeout, if it ran out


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
                "To run alone, unset RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT."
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
        gpus = 0 if (device or "").strip().lower() == "cpu" else torch.cuda.device_count()
        self._gpu = int(os.environ.get("LOCAL_RANK", 0)) % gpus if gpus else None
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._use_gpu()
        dist.init_process_group(
            backend_for(gpus, ranks_here, has_nccl=dist.is_nccl_available()),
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
        code = FAILED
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

    def inspect(self, target: str, work: Callable[[], ModelReport]) -> Gathered:
        """Do the work on every rank."""
        if self._stuck_in is not None:
            error = f"Not inspected, as the ranks timed out in {self._stuck_in}."
            return Gathered(ModelReport(target=target, error=error))
        self._targets += 1
        name = f"target {self._targets}"
        lockstep = Lockstep(_PrefixStore(name, self._store), self._timeout)
        done = self._on_main(lambda: self._work(target, work, lockstep))
        if self._ends_in_time(done, lockstep):
            report = with_ranks(done.result())
            outcome = _outcome_of(report, lockstep, self.rank)
        else:
            report, outcome = ModelReport(target=target), _stuck(lockstep)
        self._store.set(f"{name}/outcome/{self.rank}", msgspec.msgpack.encode(outcome))

        gathered = Gathered(report)
        if self.rank == 0:
            outcomes, late = self._gather(name, lockstep), lockstep.timed_out()
            gathered = Gathered(report, outcomes, self._timeout if late else None)
            self._store.set(f"{name}/verdict", "halt" if late else "go on")
        patience = self._timeout + 3 * _GRACE_SECONDS
        if not wait_until(lambda: self._store.check([f"{name}/verdict"]), patience):
            raise SystemExit(f"rank 0 has not answered in {patience:g} s")
        if self._store.get(f"{name}/verdict") == b"halt":
            self._stuck_in = target
        return gathered

    def _work(
        self, target: str, work: Callable[[], ModelReport], lockstep: Lockstep
    ) -> ModelReport:
        failure = None
        ours = session.Session(self._world_size, lockstep)
        with attribute_set(session, "current", ours), collectives.watching(lockstep.admit):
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


def backend_for(gpus: int, ranks_here: int, *, has_nccl: bool) -> str:
    """nccl refuses two ranks on one GPU, and Windows has none. gloo takes CUDA tensors too."""
    return "cpu:gloo,cuda:nccl" if has_nccl and gpus >= ranks_here else "gloo"


def _outcome_of(report: ModelReport, lockstep: Lockstep, rank: int) -> Outcome:
    return Outcome(
        error=lockstep.failure if lockstep.stopped else report.error,
        stopped=lockstep.stopped,
        activities=lockstep.activities,
        findings=report.findings,
        tensor_bytes={r.name: r.placement.rank_bytes[rank] for r in report.tensors if r.placement},
        bytes=report.ranks.rank_bytes[rank] if report.ranks else None,
    )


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
    activities = lockstep.activities | {lockstep.stage: recorder.activity(error=place)}
    return Outcome(stuck=place, stopped=True, activities=activities)
