"""Graphs of earlier steps that are still alive, and the variable that holds them."""

import gc
import re
import sys
from collections import deque
from typing import Any

from torch import Tensor

from modinspect.facts import CannotCheck, Place
from modinspect.facts.training import Retained
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.autograd_graph import nodes_between
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import AfterBackward, AfterUpdate
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.models import Model
from modinspect.runtime.watching.uses import Use

# The last loss stays in its variable, and a script may keep one more, such as the best.
STEPS_IN_A_ROW = 3
_DEEPEST = 3
_ADDS_TO = r"\b{0}\b(\[.*\])?(\s*\+=|\.(append|extend|update|add)\(|\s*=.*\b{0}\b|(?<=\])\s*=[^=])"


class Retention(LoopCollector):
    def start(self) -> None:
        self.found: tuple[Model, str | None, Place | None] | None = None
        self.has_looked = False
        self._earlier: deque[list[Use]] = deque(maxlen=STEPS_IN_A_ROW)
        self._current: list[Use] = []
        self._steps = self._collections = 0

    @on(AfterBackward)
    def passed(self, event: AfterBackward) -> None:
        self._current += event.backward.uses
        if self.loop.steps.are_passes:
            self._step_ended()

    @on(AfterUpdate)
    def updated(self, event: AfterUpdate) -> None:
        """Only the steps of the optimizer that is furthest ahead count."""
        if event.tracked.steps > self._steps:
            self._steps = event.tracked.steps
            self._step_ended()

    def _step_ended(self) -> None:
        if self.found is None and len(self._earlier) == STEPS_IN_A_ROW:
            self.has_looked = True
            if self._model_kept() and self._collections < STEPS_IN_A_ROW:
                self._collections += 1
                gc.collect()  # a cycle of garbage is not the script's fault
                if model := self._model_kept():
                    self.found = model, *self._holder(model)
        self._earlier.append(self._current)
        self._current = []

    def _model_kept(self) -> Model | None:
        alive = [[use.model for use in uses if use.graph_is_alive] for uses in self._earlier]
        return next((model for model in alive[0] if all(model in each for each in alive)), None)

    def _holder(self, model: Model) -> tuple[str | None, Place | None]:
        oldest = set(self._earlier[0])
        attributes = [(f"self.{name}", value) for name, value in vars(model.root).items()]
        own_file = getattr(sys.modules.get(type(model.root).__module__), "__file__", None)
        holders = [
            name.partition("[")[0]
            for name, value in (*stack.variables(), *attributes)
            if not oldest.isdisjoint(self.loop.uses.behind(nodes_between(_tensors_in(value))))
        ]
        # `meter.total` says more than `meter`.
        holders = sorted(holders, key=lambda name: any(h.startswith(f"{name}.") for h in holders))
        for name in dict.fromkeys(holders):
            adds_to = _ADDS_TO.format(re.escape(name.rpartition(".")[2]))
            if place := stack.find_line(adds_to, self.loop.backward_at, filter(None, [own_file])):
                return name, place
        return next(iter(holders), None), self.loop.backward_at


@from_loop
def retained(seen: Retention) -> Retained | None:
    seen.loop.require_backward()
    if not seen.has_looked:
        raise CannotCheck(f"it takes {STEPS_IN_A_ROW + 1} steps to tell")
    return seen.found and Retained(seen.loop.title_of(seen.found[0]), *seen.found[1:])


def _tensors_in(value: Any, depth: int = 0) -> list[Tensor]:
    if issubclass(type(value), Tensor):
        return [value]
    if depth == _DEEPEST:
        return []
    inside = list(value)[-8:] if type(value) in (list, deque) else []
    inside += [inner for _, inner in stack.members(value)]
    return [tensor for inner in inside for tensor in _tensors_in(inner, depth + 1)]
