"""Distances that are trained through a bare square root, whose gradient at zero is infinite."""

from typing import Any

from modinspect.facts import Place
from modinspect.facts.losses import BareDistance
from modinspect.runtime.events import FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.autograd_graph import inputs_of, kind, node_of, producer
from modinspect.runtime.private.watching import Dropout
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.loop import LoopCollector, from_loop


class _Roots(LoopCollector):
    def start(self) -> None:
        self.trained: dict[Place | None, int] = {}

    @on(FunctionRan, "sqrt", "pow")
    def ran(self, ran: FunctionRan) -> None:
        node, power = node_of(ran.result), ran.args[1] if len(ran.args) > 1 else None
        if node is None or not (ran.name == "sqrt" or (type(power) is float and power == 0.5)):
            return
        if ran.result.dim() and _is_distance(next(inputs_of(node))):
            place, count = stack.user_place(), ran.result.numel()
            if place not in self.trained:
                node.register_prehook(self.guarded(lambda _: self.trained.update({place: count})))


def _is_distance(node: Any) -> bool:
    """The sum of squared differences between two tensors that were made in the same way."""
    for wanted in (("Sum", "Mean"), ("Pow", "Mul"), ("Sub",)):
        node = producer(node)
        earlier = list(inputs_of(node)) if node else []
        is_square = kind(node) != "Mul" or (len(earlier) == 2 and earlier[0] is earlier[1])
        if kind(node) not in wanted or not is_square:
            return False
        node = earlier[0]
    return len(earlier) == 2 and kind(producer(earlier[0])) == kind(producer(earlier[1]))


@from_loop
def bare_distances(roots: _Roots) -> tuple[BareDistance, ...]:
    modules = (module for model in roots.loop.titles for module in model.tree.modules)
    has_dropout = any(isinstance(module, Dropout) and module.p for module in modules)
    return tuple(BareDistance(*each, has_dropout) for each in roots.trained.items())
