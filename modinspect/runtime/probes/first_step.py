"""The one closely watched step in each mode, whose events the collectors get."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from msgspec import Struct
from torch import Tensor
from torch.nn.parameter import is_lazy

from modinspect.runtime.events import BeforeBackward, Ended, FunctionRan
from modinspect.runtime.events.bus import Bus, Collector
from modinspect.runtime.events.functions import Functions
from modinspect.runtime.model.attributes import attributes_of
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.model.parallel import stand_ins
from modinspect.runtime.model.randomness import python_random_state
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.model.storages import storages_of
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.probes.dataflow import Dataflow, FunctionFlow, OperatorFlow
from modinspect.runtime.probes.experiment import Experiment
from modinspect.runtime.recording.backward import backward_roots
from modinspect.runtime.recording.operators import OperatorWatch
from modinspect.runtime.step import Step
from modinspect.settings.options import Mode


class Forwarded(Struct):
    output: Any  # None if the model has failed


class FirstStep:
    """Forward, and in train mode backward too. It keeps no activation alive."""

    def __init__(
        self,
        experiment: Experiment,
        mode: Mode,
        collectors: Collection[type[Collector]],
        *,
        keep_graph: bool = False,
    ) -> None:
        self.experiment, self.mode = experiment, mode
        self.later_failure: Step | None = None  # of another step with the same inputs
        self.cold = self  # the model's very first call, if this is its second
        with experiment.step(mode) as self.step, ExitStack() as undo:
            step, prepared = self.step, self.step.prepare(experiment.inputs)
            self.given = prepared.tensors()  # the very tensors it gets
            bus = self.bus = Bus(step.recorder, step.names, self)
            undo.push(bus.undo)
            self._flow = bus.add(OperatorFlow if experiment.takes_watching else FunctionFlow)
            for kind in collectors:
                bus.add(kind)
            bus.send(Forwarded(output := self._forward(prepared)))
            if mode == "train":
                start = backward_roots(output)
                bus.send(BeforeBackward(start[0]))
                self.keeps_graph = keep_graph or self._flow.reads_older_graph(self.given)
                step.backward(output, start, keep_graph=self.keeps_graph)
            elif self.forward_ran:
                experiment.remember(output)
            bus.send(Ended())
            self._flow.sources.clear()
            self.given = []
        self.python_drew: bool = on_any_rank(self.python_drew)

    @property
    def flow(self) -> Dataflow:
        """If following it has crashed, only the facts that ask for it are lost."""
        self._flow.require_sound()
        return self._flow

    def _forward(self, prepared: Inputs) -> Any:
        step, random_state = self.step, python_random_state()
        memory = {name: storages_of(tensor) for name, _, tensor in step.tree.tensors()}
        settings = _settings(step.tree)
        with ExitStack() as sending:
            sending.enter_context(step.recorder.listening(self.bus))
            if any(topic is FunctionRan or isinstance(topic, str) for topic in self.bus.handlers):
                sending.enter_context(Functions(self.bus))
            if self.experiment.takes_watching:
                sending.enter_context(
                    OperatorWatch(step.recorder, after=[self.bus.send], desugar=False)
                )
            output = step.call(prepared)
        self._flow.contained(self._flow.end_at)(all_tensors(output))
        self.operators = len(self._flow.operations)
        self.python_drew = python_random_state() != random_state
        self.forward_ran, self.has_outputs = step.error is None, bool(all_tensors(output))
        is_sharded = bool(stand_ins(step.tree))  # FSDP itself writes the parameters that it gathers
        self.written = {
            name
            for name, kind, tensor in step.tree.tensors()
            if not (is_sharded and kind == "parameter")
            and (self._flow.wrote_to(tensor) or storages_of(tensor) != memory.get(name))
        }
        self.changed_state = bool(self.written) or settings != _settings(step.tree)
        return output


class StepCollector(Collector):
    """One that only lint's own steps can feed."""

    @property
    def first(self) -> FirstStep:
        first: FirstStep = self.bus.driver
        return first


def trainable(tree: Tree) -> dict[str, Tensor]:
    named = tree.parameters().items()
    return {name: t for name, t in named if t.requires_grad and (is_lazy(t) or t.numel())}


def _settings(tree: Tree) -> list[Any]:
    """The flags, counters and empty places by which a module can tell its first call."""
    values = (value for module in tree.modules for value in attributes_of(module).values())
    return [value for value in values if value is None or isinstance(value, int)]
