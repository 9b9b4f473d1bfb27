"""One forward pass, as a list of calls with the values that entered and left each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from modinspect.runtime import private
from modinspect.runtime.architecture.operations import LAYOUT, Operation, observed_call
from modinspect.runtime.equivalence.closeness import Tolerance, chunks, closest
from modinspect.runtime.equivalence.precision import signs_of
from modinspect.runtime.equivalence.values import Named, comparable, returned_by
from modinspect.runtime.model.equality import identical
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import named_tensors, tensors_among
from modinspect.runtime.recording.recorder import Frame
from modinspect.runtime.step import Step

_CANDIDATES = 4

Summary = tuple[float, ...]  # the same in any order of the elements
Key = tuple[str, int]  # a call's fqn, and how many calls of that module came before


class Seen(NamedTuple):
    """A tensor at the edge of a call. `twins` number the stored values that it agrees with."""

    name: str | None
    shape: torch.Size
    is_float: bool
    summary: Summary
    twins: frozenset[int]


class Called:
    def __init__(self, frame: Frame, key: Key, parent: "Called | None") -> None:
        self.fqn, self.type, self.key, self.parent = frame.fqn, frame.type, key, parent
        self.inputs: list[Seen] = []
        self.outputs: list[Seen] = []
        self.is_leaf = True

    @property
    def main_input(self) -> int:
        """The place of the first float among the inputs. The rest may be masks and positions."""
        return next((n for n, seen in enumerate(self.inputs) if seen.is_float), 0)

    @property
    def passes_through(self) -> bool:
        """Whether it returns its input's values, as Identity, Flatten and an idle Dropout do."""
        both = self.is_leaf and self.inputs and self.outputs
        return bool(both) and self.inputs[0].summary == self.outputs[0].summary

    def callers(self) -> Iterator["Called"]:
        call = self
        while call.parent is not None:
            yield (call := call.parent)

    def feeds(self, other: "Called") -> bool:
        both = self.outputs and other.inputs
        return bool(both) and self.outputs[0].summary == other.inputs[0].summary


class Activations:
    """The first model's activations, each distinct value once."""

    def __init__(self) -> None:
        self._values: list[Tensor] = []
        self._by_size: dict[int, list[int]] = defaultdict(list)
        self._by_summary: dict[Summary, list[int]] = defaultdict(list)
        self._summaries: list[Summary] = []

    def keep(self, name: str | None, tensor: Tensor) -> Seen:
        summary = summary_of(tensor)
        alike = (n for n in self._by_summary[summary] if self._values[n].numel() == tensor.numel())
        same = (n for n in alike if all(map(identical, chunks(self._values[n]), chunks(tensor))))
        if (number := next(same, None)) is None:
            number = len(self._values)
            self._by_size[tensor.numel()].append(number)
            self._by_summary[summary].append(number)
            self._summaries.append(summary)
            self._values.append(tensor.clone(memory_format=torch.contiguous_format))
        return Seen(name, tensor.shape, tensor.is_floating_point(), summary, frozenset([number]))

    @cached_property
    def _table(self) -> NDArray[np.float64]:
        """Asked for only once all is kept."""
        return np.array(self._summaries).reshape(-1, 4)

    def value(self, seen: Seen) -> Tensor:
        """The stored values of a tensor that was kept."""
        return self._values[min(seen.twins)].view(seen.shape)

    def look_up(self, name: str | None, tensor: Tensor, tolerance: Tolerance) -> Seen:
        """For a tensor of the second model."""
        summary, known = summary_of(tensor), self._by_size.get(tensor.numel(), [])
        distances = distance(self._table[known], summary)
        gaps = {
            known[at]: closest(self._values[known[at]], tensor, tolerance)[0]
            for at in distances.argsort(kind="stable")[:_CANDIDATES]
            if distances[at] <= 4 * max(tolerance.rtol, 1e-4)
        }
        least = min((gap.size for gap in gaps.values()), default=0)
        twins = frozenset(n for n, gap in gaps.items() if gap.agrees and gap.size <= 1.5 * least)
        return Seen(name, tensor.shape, tensor.is_floating_point(), summary, twins)


def distance(summaries: ArrayLike, other: Summary) -> NDArray[np.float64]:
    """Of one summary, or of each row, as a share of the other's largest value."""
    largest = max(map(abs, other)) or 1
    return np.abs(np.subtract(summaries, other)).max(axis=-1) / largest  # type: ignore[no-any-return]


def summary_of(tensor: Tensor) -> Summary:
    if not tensor.numel():
        return (0.0,) * 4
    parts = (chunk.float().nan_to_num(0, 0, 0) for chunk in chunks(tensor))
    table = torch.stack([torch.stack([*p.aminmax(), p.sum(), p.abs().sum()]) for p in parts])
    least, most, total, size = table.cpu().double().T
    means = (float(column.sum()) / tensor.numel() for column in (total, size))
    return float(least.min()), float(most.max()), *means


class Ran(NamedTuple):
    """An operation, without its tensors."""

    name: str
    settings: str
    shapes: tuple[torch.Size, ...]  # of its operands
    weights: tuple[str, ...]  # the names of those that the model holds
    width: int  # the last size of its result


class Edge(NamedTuple):
    """The entry to a call, or its exit."""

    call: Called
    is_exit: bool
    operations: int  # how many had run


class ForwardPass:
    """`identify` describes each tensor at an edge. `visit` may write to a call's tensors.

    `then` gets the output, inside the step.
    """

    def __init__(
        self,
        step: Step,
        prepared: Inputs,
        identify: Callable[[str | None, Tensor], Seen] | None = None,
        visit: Callable[[Called, bool, list[Tensor]], None] | None = None,
        then: Callable[[Step, Any], None] | None = None,
    ) -> None:
        self.calls: list[Called] = []  # in the order in which they end
        self.edges: list[Edge] = []
        self.operations: list[Ran] = []
        self.signs_of_precision: set[str] = set()
        self.unfilled: set[tuple[int, ...]] = set()  # the last two sizes of each `torch.empty`
        self._identify, self._visit = identify, visit
        self._open: dict[int, Called] = {}
        self._counts: Counter[str] = Counter()
        self._weights = {id(t): name for name, _, t in reversed(list(step.tree.tensors()))}
        output = observed_call(step, prepared, self)
        if then and step.error is None:
            then(step, output)

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        parent = self._open.get(frame.parent.id) if frame.parent else None
        if parent:
            parent.is_leaf = False
        call = self._open[frame.id] = Called(frame, (frame.fqn, self._counts[frame.fqn]), parent)
        self._counts[frame.fqn] += 1
        call.inputs = self._at_edge(call, False, named_tensors((args, kwargs)))

    def exited(self, frame: Frame, output: Any) -> None:
        call = self._open.pop(frame.id)
        tensors = named_tensors(output) if call.parent else returned_by(output).outputs
        call.outputs = self._at_edge(call, True, tensors)
        self.calls.append(call)

    def _at_edge(self, call: Called, is_exit: bool, named: Named) -> list[Seen]:
        self.edges.append(Edge(call, is_exit, len(self.operations)))
        with private.unwatched(), torch.no_grad():
            named = [(name, tensor) for name, tensor in named if not tensor.is_meta]
            seen = [self._identify(n, comparable(t)) for n, t in named] if self._identify else []
            if self._visit:
                self._visit(call, is_exit, [tensor for _, tensor in named])
        return seen

    def ran(self, operation: Operation) -> None:
        results = tensors_among(operation.result)
        operands = operation.operands()
        held = [(self._weights[id(t)], t) for t in operands if id(t) in self._weights]
        self.signs_of_precision.update(signs_of(operation, held))
        if operation.name in ("empty", "new_empty"):
            self.unfilled.update(t.shape[-2:] for t in results if not t.is_nested and t.numel())
        idle = "dropout" in operation.name and operation.result is operands[0]
        weights = tuple(name for name, _ in held)
        if results and operands and (weights or operation.name not in LAYOUT) and not idle:
            name = operation.name.removesuffix("_dynamic")
            shapes = tuple(tensor.shape for tensor in operands if not tensor.is_nested)
            width = results[0].size(-1) if results[0].dim() and not results[0].is_nested else 0
            self.operations.append(Ran(name, operation.settings(), shapes, weights, width))
