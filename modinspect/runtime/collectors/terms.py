"""The numbers without a graph that are added to a loss, where they change no gradient."""

from collections import defaultdict
from math import isclose
from typing import Any, NamedTuple

from torch import Tensor, nn

from modinspect.facts import Place
from modinspect.facts.losses import Term
from modinspect.runtime import private
from modinspect.runtime.collectors.learned import Cut, Learned, Origin, Tags
from modinspect.runtime.events import BeforeBackward, FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.autograd_graph import inputs_of, is_move, kind, node_of
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.readings import Reading

_ADDING = ("add", "add_", "sub", "sub_", "subtract", "__rsub__", "__radd__", "__iadd__", "__isub__")
_LINEAR = ("Add", "Sub", "Rsub", "Neg", "Mean", "Sum")
_PASSES = 16  # that are looked at
_MOST_NUMBERS = 256  # lines that take one out, in each pass


class _Added(NamedTuple):
    """Kept on the node of the sum."""

    place: Place | None
    value: Reading
    cut: Cut | None  # None for a number of which nothing is known


class _Seen(NamedTuple):
    added: _Added
    taken_out: dict[Cut, float | None]  # in that pass: each line's numbers, summed. None: an array


class _Terms(LoopCollector):
    def start(self) -> None:
        self._learned = self.using(Learned)
        self.seen: defaultdict[tuple[Place | None, Place | None], list[_Seen]] = defaultdict(list)
        self._taken_out: dict[Cut, float | None] = {}
        self._put_back: Tags[bool] = Tags()

    @on(FunctionRan, "item", "__float__", "numpy", "__array__", "tolist")
    def left_torch(self, ran: FunctionRan) -> None:
        if self.loop.steps.passes >= _PASSES or len(self._taken_out) > _MOST_NUMBERS:
            return
        if (cut := self._learned.cut_of(ran.args[0], ran.name)) and cut.is_trained:
            key = Cut(ran.name.strip("_"), stack.user_place(), cut.origins)
            is_number = type(ran.result) is float
            self._taken_out[key] = (
                (self._taken_out.get(key) or 0) + ran.result if is_number else None
            )

    @on(FunctionRan, "tensor", "as_tensor", "new_tensor", "to", "mul", "div", "neg", "mean", "sum")
    def came_back(self, ran: FunctionRan) -> None:
        if not self._taken_out or not isinstance(ran.result, Tensor) or node_of(ran.result):
            return
        if "tensor" in ran.name or any(map(self._put_back.get, ran.args)):
            self._put_back.set(ran.result, True)

    @on(FunctionRan, *_ADDING, "stack")
    def added(self, ran: FunctionRan) -> None:
        node = node_of(ran.result)
        if node is None or self.loop.steps.passes >= _PASSES:
            return
        if ran.name != "stack" and ran.result.numel() != 1:
            # What is subtracted from each sample's value may be a reference or a baseline.
            for operand in ran.args[:2] if "add" in ran.name and ran.result.dim() == 1 else ():
                cut = self._learned.cuts.get(operand)
                if cut and cut.is_trained and not operand.requires_grad and operand.dim() == 1:
                    self._note(node, operand.float().mean(), cut)
            return
        for operand in ran.args[0] if ran.name == "stack" else ran.args[:2]:
            if not isinstance(operand, Tensor):
                self._note(node, float(operand) if isinstance(operand, float) else None, None)
            elif operand is ran.result:
                # It has been added to in place. What it held before has lost its graph, if any.
                if node.next_functions[0][0] is None and (cut := self._learned.cuts.get(operand)):
                    self._note(node, operand.detach() - ran.args[1].detach(), cut)
            elif node_of(operand) is None and operand.numel() == 1:
                self._added_tensor(node, operand)

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        """Only a term that reaches the loss by sums and fixed factors is without effect."""
        pending: list[Any] = [root.grad_fn for root in event.roots if root.numel() == 1]
        visited: set[Any] = {None}
        while pending and self.loop.steps.passes < _PASSES:
            if (node := pending.pop()) in visited:
                continue
            visited.add(node)
            node.metadata.setdefault(Origin, Origin()).is_in_loss = True
            for added in node.metadata.get(_Added, ()):
                key = added.place, added.cut and added.cut.place
                self.seen[key].append(_Seen(added, self._taken_out))
            earlier, name = list(inputs_of(node)), kind(node)
            is_scaled = len(earlier) == 1 and (name == "Mul" or _divides_first(node))
            if name in _LINEAR or is_move(node) or is_scaled:
                pending += earlier
        self._taken_out = {}

    def _added_tensor(self, node: Any, operand: Tensor) -> None:
        if cut := self._learned.cuts.get(operand):
            if cut.is_trained:
                self._note(node, operand, cut)
        elif self._put_back.get(operand) and not isinstance(operand, nn.Parameter):
            self._note(node, operand, None)

    def _note(self, node: Any, value: float | Tensor | None, cut: Cut | None) -> None:
        if value is not None and (cut or self._taken_out):
            with private.unwatched():
                added = _Added(stack.user_place(), Reading(value), cut)
            node.metadata.setdefault(_Added, []).append(added)


def _divides_first(node: Any) -> bool:
    return kind(node) == "Div" and node.next_functions[0][0] is not None


def _is_open(cut: Cut) -> bool:
    """A number that is in the loss with its graph too is a straight-through or a running total."""
    return not any(origin.is_in_loss for origin in cut.origins)


def _source_of(seen: list[_Seen], values: list[float]) -> Cut | None:
    """The line whose numbers the term is a multiple of, or else one that has made an array."""
    by_line: defaultdict[tuple[str, Place | None], list[float]] = defaultdict(list)
    arrays = []
    for each in seen:
        sums: defaultdict[tuple[str, Place | None], float] = defaultdict(float)
        for cut, number in each.taken_out.items():
            if number is None:
                arrays.append(cut)
            elif _is_open(cut):
                sums[cut.by, cut.place] += number
        for line, total in sums.items():
            by_line[line].append(total)
    for line, numbers in by_line.items():
        if len(numbers) == len(values) and all(numbers):
            ratios = [value / number for value, number in zip(values, numbers, strict=True)]
            if all(isclose(ratio, ratios[0], rel_tol=1e-5) for ratio in ratios):
                return Cut(*line)
    return arrays[0] if len(arrays) >= len(seen) and arrays[0].by != "tolist" else None


@from_loop
def terms(found: _Terms) -> tuple[Term, ...]:
    found.loop.require_backward()
    described = []
    for (place, _), seen in found.seen.items():
        values, known = [each.added.value.value or 0.0 for each in seen], seen[-1].added.cut
        if (cut := known or _source_of(seen, values)) and _is_open(cut):
            described.append(
                Term(
                    added_at=place,
                    cut_by=cut.by,
                    cut_at=cut.place,
                    values=tuple(values),
                    is_sure=known is not None,
                )
            )
    return tuple(described)
