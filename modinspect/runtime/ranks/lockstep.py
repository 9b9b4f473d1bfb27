"""Keeping the ranks together through the store, a channel that no collective can block.

The work on a target is cut into stages: each step, and what lies between two. Ranks meet at the end
of every stage, and a collective starts only when its whole group has asked for the same one. So a
mismatch is an exception at once, where it would have been a hang or an abort inside the backend.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import torch.distributed as dist

from modinspect.report.ranks import Activity
from modinspect.runtime.ranks.activity import ActivityLog, Deadlock
from modinspect.runtime.recording.collectives import Request
from modinspect.runtime.step import Step

POINT_TO_POINT = ("send", "receive")
_TIMED_OUT = "timed out"


class Stopped(BaseException):
    """The ranks cannot go on together. Not an Exception: nothing on the way out may handle it."""


def wait_until(condition: Callable[[], Any], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.0002
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return True


class Lockstep:
    def __init__(self, store: Any, timeout: float) -> None:
        self.stage = 0
        self.recorder = ActivityLog()
        self.activities: dict[int, Activity] = {}  # of the stages in which the ranks differed
        self.last_step: Step | None = None
        self.stopped = False
        self.failure: str | None = None  # this rank's own error, in the stage that stopped them
        self._store, self._timeout = store, timeout
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self._issued: Counter[str] = Counter()

    @contextmanager
    def step(self, step: Step) -> Iterator[None]:
        """A step that stops the ranks still ends as usual, so that it can be reported."""
        self._meet("step")
        if self.stopped:
            raise Stopped
        self.recorder, self.last_step = ActivityLog(step), step
        yield
        self._meet("stepped")

    def on_any_rank(self, condition: bool) -> bool:
        going_on = self.recorder  # it may be asked in the middle of a step
        said = self._meet("asks", said=str(bool(condition)))
        self.recorder = going_on
        return str(True) in said

    def finish(self, error: str | None) -> None:
        self._meet("finished", error=error)

    def admit(self, request: Request) -> None:
        """Return when the collective is safe to start."""
        if not self.stopped and not self.recorder.blocked:
            self.recorder.issued(request)
            if request.name in POINT_TO_POINT or self._is_agreed(request):
                return
        self.recorder.blocked = True
        raise Deadlock(f"the other ranks do not join this {request.name}")

    def time_out(self) -> None:
        self._store.set(_TIMED_OUT, "")

    def timed_out(self) -> bool:
        return bool(self._store.check([_TIMED_OUT]))

    def _is_agreed(self, request: Request) -> bool:
        members = dist.get_process_group_ranks(request.group)
        group = f"{request.group.group_name} {members[0]}"
        self._issued[group] += 1
        key = f"{self.stage}/{group}/{self._issued[group]}"
        asked = request.name if request.name == "all-to-all" else f"{request.name} {request.bytes}"
        if self._store.compare_set(key, "", asked).decode() != asked:
            return False

        def all_here(arriving: int = 0) -> bool:
            return bool(self._store.add(f"{key}/here", arriving) == len(members))

        def one_has_left() -> bool:
            return not {int(rank) for rank, *_ in self._departures()}.isdisjoint(members)

        if all_here(1):
            return True
        self._wait(lambda: all_here() or one_has_left())
        return all_here()

    def _meet(self, purpose: str, *, said: str = "-", error: str | None = None) -> list[str]:
        """End this stage, and return what each rank said."""
        if self.stopped:
            return [said]
        activity = self.recorder.activity(error)
        state = (
            "blocked" if activity.blocked else f"{purpose}:{'failed' if activity.error else 'well'}"
        )
        compared = msgspec.json.encode((activity.parameters, activity.calls, activity.trained))
        digest = hashlib.sha256(compared).hexdigest()[:16]
        self._store.append(f"{self.stage}/left", f"{self._rank} {state} {digest} {said}\n")
        complete = self._wait(lambda: len(self._departures()) == self._world_size)
        _, states, digests, words = zip(*self._departures(), strict=True)
        self.stopped = not complete or activity.blocked or len(set(states)) > 1
        if self.stopped:
            self.failure = activity.error
        if self.stopped or len(set(digests)) > 1:
            self.activities[self.stage] = activity
        self.stage, self.recorder = self.stage + 1, ActivityLog()
        self._issued.clear()
        return list(words)

    def _departures(self) -> list[list[str]]:
        key = f"{self.stage}/left"
        text = self._store.get(key).decode() if self._store.check([key]) else ""
        return [line.split() for line in text.splitlines()]

    def _wait(self, condition: Callable[[], bool]) -> bool:
        """The first rank to lose patience ends every other rank's wait too."""
        if not wait_until(lambda: condition() or self.timed_out(), self._timeout):
            self.time_out()
        return condition()
