"""Graphs of earlier steps that are still alive, and the variable that holds them."""

import gc
import re
import sys
from collections import deque
from typing import Any, NamedTuple

from torch import Tensor

from modinspect.report.loop import Place
from modinspect.runtime.model.autograd_graph import nodes_between
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.models import Model
from modinspect.runtime.watching.uses import Use, Uses

# The last loss stays in its variable, and a script may keep one more, such as the best.
STEPS_IN_A_ROW = 3
_DEEPEST = 3
_ADDS_TO = r"\b{0}\b(\[.*\])?(\s*\+=|\.(append|extend|update|add)\(|\s*=.*\b{0}\b|(?<=\])\s*=[^=])"


class Retained(NamedTuple):
    model: Model
    variable: str | None
    place: Place | None


class Retention:
    def __init__(self, uses: Uses) -> None:
        self.found: Retained | None = None
        self.has_looked = False
        self._uses = uses
        self._earlier: deque[list[Use]] = deque(maxlen=STEPS_IN_A_ROW)
        self._current: list[Use] = []
        self._backward_at: Place | None = None
        self._collections = 0

    def passed(self, uses: list[Use], place: Place | None) -> None:
        self._current += uses
        self._backward_at = place

    def stepped(self) -> None:
        """Call when the optimizer that is furthest ahead has stepped."""
        if self.found is None and len(self._earlier) == STEPS_IN_A_ROW:
            self.has_looked = True
            if self._model_kept() and self._collections < STEPS_IN_A_ROW:
                self._collections += 1
                gc.collect()  # a cycle of garbage is not the script's fault
                if model := self._model_kept():
                    self.found = self._explained(model)
        self._earlier.append(self._current)
        self._current = []

    def _model_kept(self) -> Model | None:
        alive = [[use.model for use in uses if use.graph_is_alive] for uses in self._earlier]
        return next((model for model in alive[0] if all(model in each for each in alive)), None)

    def _explained(self, model: Model) -> Retained:
        oldest = set(self._earlier[0])
        attributes = [(f"self.{name}", value) for name, value in vars(model.root).items()]
        own_file = getattr(sys.modules.get(type(model.root).__module__), "__file__", None)
        holders = [
            name.partition("[")[0]
            for name, value in (*stack.variables(), *attributes)
            if not oldest.isdisjoint(self._uses.behind(nodes_between(_tensors_in(value))))
        ]
        # `meter.total` says more than `meter`.
        holders = sorted(holders, key=lambda name: any(h.startswith(f"{name}.") for h in holders))
        for name in dict.fromkeys(holders):
            adds_to = _ADDS_TO.format(re.escape(name.rpartition(".")[2]))
            if place := stack.find_line(adds_to, self._backward_at, filter(None, [own_file])):
                return Retained(model, name, place)
        return Retained(model, next(iter(holders), None), self._backward_at)


def _tensors_in(value: Any, depth: int = 0) -> list[Tensor]:
    if issubclass(type(value), Tensor):
        return [value]
    if depth == _DEEPEST:
        return []
    inside = list(value)[-8:] if type(value) in (list, deque) else []
    inside += [inner for _, inner in stack.members(value)]
    return [tensor for inner in inside for tensor in _tensors_in(inner, depth + 1)]
