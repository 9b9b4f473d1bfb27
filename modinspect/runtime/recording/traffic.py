"""The collectives of one step, each under its call."""

from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from modinspect.report.calls import Call
from modinspect.report.ranks import Collective
from modinspect.runtime.model.tree import unwrap
from modinspect.runtime.private import distributed as private
from modinspect.runtime.recording.collectives import Request
from modinspect.runtime.recording.operators import whose_work
from modinspect.runtime.recording.recorder import Frame, Recorder


class _Seen(NamedTuple):
    collective: Collective
    frame: Frame | None
    modules: tuple[int, ...]  # by id: those for which FSDP or DDP has issued it
    calls_before: int


class Traffic:
    """FSDP works from hooks, ahead of time or late: its collectives go to the module they serve."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._seen: list[_Seen] = []

    def note(self, request: Request) -> None:
        frame, phase = whose_work(self._recorder)
        modules: tuple[int, ...] = ()
        if group := private.issuer(private.is_fsdp_group):
            modules = tuple(id(unwrap(module)) for module in group.modules)
        elif (ddp := private.issuer(private.is_ddp)) is not None:
            inner = (id(unwrap(ddp)),)
            modules = () if frame and _within(frame, inner) else inner
        elif frame is None and phase == "forward":
            return  # not the model's, such as gathering a weight to read it
        collective = Collective(name=request.name, phase=phase, bytes=request.bytes)
        self._seen.append(_Seen(collective, frame, modules, len(self._recorder.frames)))

    def has_backward(self) -> bool:
        return any(seen.collective.phase == "backward" for seen in self._seen)

    def calls(self) -> tuple[Call, ...]:
        """The recorder's calls, with their collectives."""
        calls = self._recorder.calls()
        if not self._seen:
            return calls
        first_runs, issued = defaultdict(list), defaultdict(list)
        for frame in self._recorder.frames:
            if not frame.recompute:
                first_runs[frame.source].append(frame.id)
        for seen in self._seen:
            runs = sorted(id for module in seen.modules for id in first_runs[module])
            owner = _owner(seen, runs)
            issued[owner if owner < len(calls) else 0].append(seen.collective)
        return tuple(replace(call, collectives=tuple(issued[call.id])) for call in calls)


def _owner(seen: _Seen, runs: list[int]) -> int:
    """`runs` are the calls of the modules that it serves."""
    running = seen.frame.id if seen.frame else 0
    if not runs:
        return running
    if seen.frame and (around := _within(seen.frame, seen.modules)):
        return around.id
    if seen.collective.phase == "forward":
        return runs[min(bisect_left(runs, seen.calls_before), len(runs) - 1)]
    return runs[max(bisect_left(runs, running) - 1, 0)]


def _within(frame: Frame, modules: tuple[int, ...]) -> Frame | None:
    return next((around for around in frame.lineage() if around.source in modules), None)
