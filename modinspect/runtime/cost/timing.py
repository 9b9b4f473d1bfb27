"""How long each call takes, in a step of its own with no dispatch mode."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, pairwise
from statistics import median_low
from time import perf_counter_ns
from typing import Any

import torch
from msgspec.structs import replace

from modinspect.report.cost import Span, Timing
from modinspect.report.model import ModelReport
from modinspect.runtime import private
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.autograd_graph import nodes_between
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.recording.recorder import Frame
from modinspect.runtime.step import Step
from modinspect.settings.options import Options

_MOST_RUNS = 5
_ENOUGH_NANOSECONDS = 2e9


def with_time(loaded: Loaded, inputs: Inputs, options: Options, report: ModelReport) -> ModelReport:
    if report.run and report.run.fake:
        return _untimed(report, "fake tensors compute nothing")
    runs: list[list[int]] = []  # the first is the warm-up
    while len(runs) <= _MOST_RUNS and sum(map(sum, runs[1:])) < _ENOUGH_NANOSECONDS:
        with Step(loaded, options) as step:
            stopwatch = _Stopwatch(step)
            runs.append(stopwatch.run(inputs))
        if step.error or [f.fqn for f in step.recorder.frames] != [c.fqn for c in report.calls]:
            return _untimed(report, "the model made other calls when it ran again")
    # Lap by lap, so that a pause in one run is no hot spot, and the spans still nest.
    alike = [laps for laps in runs[1:] if len(laps) == len(runs[-1])]
    times = list(accumulate(map(median_low, zip(*alike, strict=True)), initial=0))
    pairs = zip(report.calls, stopwatch.timings(times), strict=True)
    return replace(report, calls=tuple(replace(call, time=time) for call, time in pairs))


def _untimed(report: ModelReport, why: str) -> ModelReport:
    return replace(report, notes=(*report.notes, f"No time was measured: {why}."))


class _Stopwatch:
    """Takes a reading at each event of one step. An event is known by its reading's index."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._cleanup = ExitStack()
        self._readings: list[int] = []
        self._started: dict[Frame, int] = {}
        self._ended: dict[Frame, int] = {}
        self._recomputing: list[int] = []
        self._turns: list[tuple[int, Frame | None]] = []  # backward goes on in this call

    def run(self, inputs: Inputs) -> list[int]:
        """Return the nanoseconds between each two readings."""
        step = self._step
        prepared = step.prepare(inputs)
        step.recorder.listeners.append(self)
        with self._cleanup:
            self._read()
            output = step.call(prepared)
            self._hook_nodes(output, 0, None)
            step.backward(output)
            self._turn_to(None)
        return [later - earlier for earlier, later in pairwise(self._readings)]

    def timings(self, times: list[int]) -> list[Timing]:
        """For each call, with these times in place of the readings."""

        def span(start: int, end: int) -> Span:
            return Span(times[start] / 1e9, (times[end] - times[start]) / 1e9)

        backward = defaultdict(list)
        for frame, start, end in self._backward_spans():
            backward[frame].append(span(start, end))
        return [
            Timing(span(self._started[frame], self._ended[frame]), tuple(backward[frame]))
            for frame in self._step.recorder.frames
        ]

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if frame.recompute:
            if not self._recomputing:
                self._turn_to(frame.parent)
            self._recomputing.append(private.next_sequence_number())
        self._started[frame] = self._read()

    def exited(self, frame: Frame, output: Any) -> None:
        self._ended[frame] = self._read()
        if frame.recompute:
            first = self._recomputing.pop()
            if not self._recomputing:
                self._hook_nodes(output, first, frame.parent)  # a reentrant checkpoint runs these
                self._turn_to(self._step.recorder.owner(private.running_node()))

    def _hook_nodes(self, output: Any, first: int, around: Frame | None) -> None:
        for node in nodes_between(all_tensors(output), first):
            turn = partial(self._turn_to, self._step.recorder.owner(node) or around)
            self._cleanup.enter_context(node.register_prehook(turn))

    def _turn_to(self, frame: Frame | None, _: Any = None) -> None:
        self._turns.append((self._read(), frame))

    def _read(self) -> int:
        if self._step.device.type != "cpu":
            torch.accelerator.synchronize(self._step.device)
        self._readings.append(perf_counter_ns())
        return len(self._readings) - 1

    def _backward_spans(self) -> Iterator[tuple[Frame, int, int]]:
        """A call's span lasts while autograd stays in it, or in calls inside it."""
        opened: dict[Frame, int] = {}
        for now, frame in self._turns:
            inside = dict.fromkeys(frame.lineage() if frame else (), now)
            for left in [each for each in opened if each not in inside]:
                yield left, opened.pop(left), now
            opened = inside | opened
