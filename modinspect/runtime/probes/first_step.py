"""The one closely watched step in each mode, from which the other probes start."""

import random
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from modinspect.runtime.model.attributes import attributes_of
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.model.parallel import stand_ins
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.model.storages import storages_of
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.probes.attributes import Attributes, parameters_behind
from modinspect.runtime.probes.cuts import CutFinder, cut_off_loss
from modinspect.runtime.probes.dataflow import Dataflow, Operation
from modinspect.runtime.probes.experiment import Experiment
from modinspect.runtime.probes.idle import handed_out
from modinspect.runtime.probes.non_finite import is_finite
from modinspect.runtime.probes.strays import strays_read
from modinspect.runtime.recording.backward import backward_roots
from modinspect.runtime.step import Step
from modinspect.settings.options import Mode

# Given a step and the very tensors that the model gets, it watches the step's passes. If what it
# enters as has a method `before_backward(output, roots)`, that is called after forward.
Observer = Callable[[Step, Inputs], AbstractContextManager[Any]]


class FirstStep:
    """Forward, and in train mode backward too. It keeps no activation alive.

    `finite` and `python_drew` are the same on every rank.
    """

    forward_ran: bool
    python_drew: bool

    def __init__(
        self,
        experiment: Experiment,
        mode: Mode,
        observers: Mapping[str, Observer],
        *,
        keep_graph: bool = False,
    ) -> None:
        self.experiment, self.mode = experiment, mode
        self.later_failure: Step | None = None  # of another step with the same inputs
        with experiment.step(mode) as step, ExitStack() as observing:
            self.step = step
            attributes, prepared = Attributes(step.tree), step.prepare(experiment.inputs)
            entered = {
                observer: observing.enter_context(observer(step, prepared))
                for observer in dict.fromkeys(observers.values())
            }
            self.observed = {question: entered[each] for question, each in observers.items()}
            output = self._forward(prepared)
            given = all_tensors((prepared.args, prepared.kwargs))
            self.strays = tuple(strays_read(step, attributes, self.flow, given))
            finite = not experiment.has_values or all(map(is_finite, all_tensors(output)))
            start = backward_roots(output) if mode == "train" else ([], [])
            for each in entered.values():
                if hasattr(each, "before_backward"):
                    each.before_backward(output, start[0])
            if mode == "train":
                self._note_gradient_paths(output, given)
                self.keeps_graph = keep_graph or self.flow.reads_older_graph(given)
                self.arrivals = _backward_counting(step, output, start, self.keeps_graph)
                self.trained = with_gradients(step)
                gradients = (t.grad for t in trainable(step).values() if t.grad is not None)
                finite = finite and (not experiment.has_values or all(map(is_finite, gradients)))
            elif self.forward_ran:
                experiment.remember(output)
            self.flow.sources.clear()
        self.finite, self.python_drew = not on_any_rank(not finite), on_any_rank(self.python_drew)

    def _forward(self, prepared: Inputs) -> Any:
        step, random_state = self.step, python_random_state()
        memory = {name: storages_of(tensor) for name, _, tensor in step.tree.tensors()}
        settings = _settings(step.tree)
        with Dataflow(step.recorder) as self.flow:
            output = step.call(prepared)
        self.flow.end_at(all_tensors(output))
        self.python_drew = python_random_state() != random_state
        self.forward_ran, self.has_outputs = step.error is None, bool(all_tensors(output))
        is_sharded = bool(stand_ins(step.tree))  # FSDP itself writes the parameters that it gathers
        self.written = {
            name
            for name, kind, tensor in step.tree.tensors()
            if not (is_sharded and kind == "parameter")
            and (self.flow.wrote_to(tensor) or storages_of(tensor) != memory.get(name))
        }
        self.changed_state = bool(self.written) or settings != _settings(step.tree)
        return output

    def _note_gradient_paths(self, output: Any, given: list[Tensor]) -> None:
        step = self.step
        self.readers = _readers(step, self.flow)
        self.cut_finder = CutFinder(self.flow, output, step.tree.modules)
        self.cut_off_loss = cut_off_loss(self.flow, output, given, self.readers)
        self.handed_out = handed_out(output, step.tree)
        self.route = route(step, output)
        self.may_take_other_routes = _may_be_steered(self.flow, given)


def trainable(step: Step) -> dict[str, Tensor]:
    """Each under its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, kind, tensor in step.tree.tensors():
        if kind == "parameter" and tensor.requires_grad and (is_lazy(tensor) or tensor.numel()):
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def with_gradients(step: Step) -> set[str]:
    return {name for name, tensor in trainable(step).items() if tensor.grad is not None}


def route(step: Step, output: Any) -> frozenset[str]:
    """The calls made and the parameters in the graph, which settle what gets a gradient."""
    behind = set(parameters_behind(all_tensors(output)))
    names = [name for name, tensor in trainable(step).items() if id(tensor) in behind]
    return frozenset([*names, *(frame.fqn for frame in step.recorder.frames)])


def python_random_state() -> tuple[Any, ...]:
    """The state of Python's and numpy's global generators."""
    numpys: Any = np.random.get_state()
    return random.getstate(), numpys[1].tobytes(), numpys[2:]


def _settings(tree: Tree) -> list[Any]:
    """The flags, counters and empty places by which a module can tell its first call."""
    values = (value for module in tree.modules for value in attributes_of(module).values())
    return [value for value in values if value is None or isinstance(value, int)]


def _may_be_steered(flow: Dataflow, given: list[Tensor]) -> bool:
    """By what later steps vary: the seed and the first input. A test of a mask never changes."""
    leading = next((tensor for tensor in given if not tensor.is_nested and tensor.dim()), None)
    source = flow.sources.get(id(leading))
    varying = [*flow.draws, *(source.readers if source else ())]
    learned = any(choice.learned for choice in flow.choices)
    return flow.drew_few_numbers or learned or not flow.behind({*flow.choices}).isdisjoint(varying)


def _readers(step: Step, flow: Dataflow) -> dict[str, list[Operation]]:
    """The operations that read each trainable parameter."""
    gathered = stand_ins(step.tree)
    by_id = {
        id(gathered.get(key, source.tensor)): source.readers for key, source in flow.sources.items()
    }
    return {name: by_id.get(id(tensor), []) for name, tensor in trainable(step).items()}


def _backward_counting(
    step: Step, output: Any, start: tuple[list[Tensor], list[Tensor]], keep_graph: bool
) -> Counter[str]:
    """Run the backward pass, and count the gradients that arrive at each parameter."""
    arrivals: Counter[str] = Counter()

    def arrived(name: str, gradients: tuple[Tensor | None, ...]) -> None:
        arrivals[name] += gradients[0] is not None

    # On the nodes and not on the tensors, where a hook would leave its table behind.
    nodes = {
        name: torch.autograd.graph.get_gradient_edge(tensor).node
        for name, tensor in trainable(step).items()
        if tensor.layout == torch.strided and not is_lazy(tensor)
    }
    with ExitStack() as hooks:
        for name, node in nodes.items():
            hooks.enter_context(node.register_prehook(partial(arrived, name)))
        step.backward(output, start, keep_graph=keep_graph)
    return arrivals
