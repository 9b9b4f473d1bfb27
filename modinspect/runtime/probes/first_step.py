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

from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.model.parallel import stand_ins
from modinspect.runtime.probes.attributes import Attributes, parameters_behind
from modinspect.runtime.probes.cuts import CutFinder
from modinspect.runtime.probes.dataflow import Dataflow, Operation
from modinspect.runtime.probes.experiment import Experiment
from modinspect.runtime.probes.non_finite import is_finite
from modinspect.runtime.probes.strays import strays_read
from modinspect.runtime.recording.backward import backward_roots
from modinspect.runtime.step import Step
from modinspect.settings.options import Mode

# Given a step and the very tensors that the model gets, it watches the step's passes.
Observer = Callable[[Step, Inputs], AbstractContextManager[Any]]


class FirstStep:
    """Forward, and in train mode backward too. It keeps no tensor alive."""

    def __init__(
        self, experiment: Experiment, mode: Mode, observers: Mapping[str, Observer]
    ) -> None:
        self.mode: Mode = mode
        with experiment.step(mode) as step, ExitStack() as observing:
            self.step = step
            attributes, prepared = Attributes(step.tree), step.prepare(experiment.inputs)
            entered = {
                observer: observing.enter_context(observer(step, prepared))
                for observer in dict.fromkeys(observers.values())
            }
            self.observed = {question: entered[each] for question, each in observers.items()}
            state = python_random_state()
            self.flow = flow = Dataflow(step, prepared)
            self.python_drew = python_random_state() != state
            self.forward_ran = step.error is None
            given = prepared.args, prepared.kwargs
            self.strays = tuple(strays_read(step, attributes, flow, given))
            checked = outputs = all_tensors(flow.output)
            self.has_outputs = bool(outputs)
            roots = backward_roots(flow.output)[0] if mode == "train" else []
            for each in entered.values():
                if hasattr(each, "before_backward"):
                    each.before_backward(flow.output, roots)
            if mode == "train":
                self.cut_finder, self.readers = (
                    CutFinder(flow, step.tree.modules),
                    _readers(step, flow),
                )
                self.route = route(step, flow.output)
                self.arrivals = _backward_counting(step, flow.output)
                self.trained = with_gradients(step)
                checked = outputs + [t.grad for t in trainable(step).values() if t.grad is not None]
            observing.close()
            self.finite = not experiment.has_values or all(map(is_finite, checked))
            flow.output = None
            flow.sources.clear()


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


def _readers(step: Step, flow: Dataflow) -> dict[str, list[Operation]]:
    """For every trainable parameter."""
    gathered = stand_ins(step.tree)
    by_id = {
        id(gathered.get(key, source.tensor)): source.readers for key, source in flow.sources.items()
    }
    return {name: by_id.get(id(tensor), []) for name, tensor in trainable(step).items()}


def _backward_counting(step: Step, output: Any) -> Counter[str]:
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
        step.backward(output)
    return arrivals


def python_random_state() -> tuple[Any, ...]:
    """Of Python's and numpy's global generators."""
    numpys: Any = np.random.get_state()
    return random.getstate(), numpys[1].tobytes(), numpys[2:]
