"""One step under `make_fx`, with a note of where each node was made."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, fx, nn

from modinspect.errors import InspectError, describe
from modinspect.patching import attribute_set
from modinspect.report.cost import Phase
from modinspect.runtime.events import FunctionRan
from modinspect.runtime.events.bus import Bus
from modinspect.runtime.events.functions import Functions
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.model.randomness import python_random_state
from modinspect.runtime.model.storages import storages_of
from modinspect.runtime.private import graphs as private
from modinspect.runtime.private import in_backward
from modinspect.runtime.recording.operators import Owners
from modinspect.runtime.recording.recomputing import Attribution, Recomputing
from modinspect.runtime.recording.recorder import Frame
from modinspect.runtime.step import Step

_READS = ("tolist", "numpy", "__array__", "__dlpack__")  # of values, with no operator


class Origin(NamedTuple):
    attribution: Attribution | None  # None outside every call
    phase: Phase
    by_autograd: bool  # in forward too, if the model asks for a gradient
    without_grad: bool
    in_function: bool  # in the forward of a custom autograd Function

    @property
    def frame(self) -> Frame | None:
        return self.attribution.frame if self.attribution else None


class Tape:
    """A raw graph from `sources` to `results`, which are the output's tensors, then gradients.

    The model's own tensors go in as inputs, so each is one node however it is reached.
    """

    def __init__(self, step: Step, prepared: Inputs, *, backward: bool) -> None:
        self._step, self._prepared, self._backward = step, prepared, backward
        self._phase: Phase = "forward"
        self._owners, self._recomputing = Owners(step.recorder), Recomputing()
        self.origins: dict[fx.Node, Origin] = {}
        self.value_readers: list[Frame | None] = []  # calls that read values with no operator
        self.python_drew = False
        self.reassigned: list[str] = []  # parameters and buffers
        self.output: Any = None
        self.results: list[Tensor] = []
        self.gradients: list[tuple[Tensor, Tensor]] = []

        state = [tensor for _, _, tensor in step.tree.tensors()]
        self.sources = all_tensors((prepared.tensors(), state))
        try:
            self.raw = private.make_fx(lambda *_: self._traced(), self.sources)
        except InspectError:
            raise
        except Exception as error:
            raise InspectError(
                f"torch's make_fx cannot capture this model: {describe(error)}\n"
                "`modinspect trace --ops` lists its operators without a graph."
            ) from error

    def _traced(self) -> list[Tensor]:
        tracer = private.running_tracer()
        # Node hooks live on a GraphModule, and the graph has none until it is finished.
        owner = fx.GraphModule(nn.Module(), fx.Graph())
        private.hooks(owner, "create_node").append(self._created)
        with attribute_set(tracer.graph, "owning_module", owner):
            self._run(tracer.root)
        return self.results

    def _run(self, lifted: nn.Module) -> None:
        step = self._step
        drawn, held = python_random_state(), _state_of(step)
        bus = Bus(step.recorder, step.names, step)
        bus.subscribe(
            FunctionRan, lambda _: self.value_readers.append(self._owners.now()[0]), *_READS
        )
        with Functions(bus):
            self.output = step.call(self._prepared)
        self.python_drew = python_random_state() != drawn
        self.reassigned = [
            name for name, was in _state_of(step).items() if held.get(name, was) != was
        ]
        self.results = all_tensors(self.output)
        if self._backward:
            strays = [v for v in (*lifted.parameters(), *vars(lifted).values()) if _is_leaf(v)]
            trained = [tensor for tensor in (*self.sources, *strays) if tensor.requires_grad]
            for tensor in trained:
                tensor.retain_grad()
            self._phase = "backward"
            step.recorder.listeners.append(self._recomputing)
            step.backward(self.output)
            if step.ran_backward:
                self.gradients = [(t, t.grad) for t in trained if t.grad is not None]
            self.results += [gradient for _, gradient in self.gradients]
        if step.error is not None:
            raise InspectError("\n".join(filter(None, (step.error, self._prepared.advice))))

    def _created(self, node: fx.Node) -> None:
        frame, phase = self._owners.now()
        custom = not (private.forward_ad_enabled() or torch.is_inference_mode_enabled())
        self.origins[node] = Origin(
            attribution=self._recomputing.attribute(frame, phase) if frame else None,
            phase=self._phase,
            by_autograd=in_backward(),
            without_grad=self._phase == phase == "forward"
            and not (torch.is_grad_enabled() or custom),
            in_function=self._phase == "forward" and custom,
        )


def _state_of(step: Step) -> dict[str, list[UntypedStorage]]:
    return {name: storages_of(tensor) for name, _, tensor in step.tree.tensors()}


def _is_leaf(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_leaf
