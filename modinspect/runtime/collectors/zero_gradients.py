"""Which gradients are exactly zero, whether they would stay so, and where they die.

Most zero gradients are harmless: they come from this batch, or from a weight that starts at zero
and moves with the first update. So only a cause that can be named is reported.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modinspect.facts import CannotCheck
from modinspect.facts.gradients import ZeroGradient
from modinspect.names import parent
from modinspect.runtime import private
from modinspect.runtime.events import Ended
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.autograd_graph import inputs_of, kind, nodes_between, producer
from modinspect.runtime.model.equality import plain
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors, is_inexact
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.probes.experiment import is_plain
from modinspect.runtime.probes.first_step import FirstStep, StepCollector, trainable
from modinspect.runtime.probes.runs import Runs, from_steps
from modinspect.runtime.probes.variation import seeded_generator, varied
from modinspect.runtime.recording.operators import OperatorRan, OperatorWatch, operator_name
from modinspect.runtime.step import Step

_MOST_UPDATES = 5  # adaLN-zero behind a zero output layer needs two
_NUDGE = 0.02
STEP_FUNCTIONS = ("Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn")
_NORMALISING = ("Softmax", "LogSoftmax")
_RECTIFIERS = ("aten.relu", "aten.relu_", "aten.hardtanh", "aten.hardtanh_")
_LAYERS = ("Addmm", "Mm", "Convolution")
# A narrow layer may be off for one batch by chance, unless it is far from switching on.
_WIDE, _FAR_BELOW = 16, -1.0


class _Gradients:
    """Of one step: the parameters whose gradient is all zero, and those whose gradient is not."""

    def __init__(self, step: Step) -> None:
        self.zero: set[str] = set()
        self.moving: set[str] = set()
        with private.unwatched():
            for name, tensor in trainable(step.tree).items() if step.fake_mode is None else ():
                if tensor.grad is not None:
                    (self.zero if _is_zero(tensor.grad) else self.moving).add(name)


class _FirstGradients(StepCollector):
    @on(Ended)
    def ended(self, event: Ended) -> None:
        self.gradients = _Gradients(self.first.step)


@from_steps("train", watching=_FirstGradients)
def zero_gradients(runs: Runs) -> tuple[ZeroGradient, ...]:
    first = runs.ran("train")
    experiment, gradients = first.experiment, first.bus.collected(_FirstGradients).gradients
    experiment.require_values()
    if not on_any_rank(bool(gradients.zero)):
        return ()
    weights = _weights(first.step)
    if any(type(tensor) is not nn.Parameter for tensor in weights.values()):
        raise CannotCheck("a zero gradient cannot be followed through sharded or packed weights")
    at_zero = {name for name, tensor in weights.items() if _is_zero(tensor)}

    # An input of zeros or ones stands in for data, and switches off what data would switch on.
    is_dummy = on_any_rank(_is_constant(experiment.leading))
    inputs = varied(experiment, 0) if is_dummy else experiment.inputs
    nudged: set[str] = set()
    for _ in range(_MOST_UPDATES):
        nudged |= at_zero & gradients.moving
        trial = _Trial(first, inputs, nudged)
        gradients = trial.gradients
        if not on_any_rank(bool(gradients.zero)):
            return ()
        if not on_any_rank(bool(at_zero & gradients.moving - nudged)):
            break
    else:
        return ()

    deadlocked: set[str] = set()
    if on_any_rank(bool(at_zero - nudged)):
        deadlocked = gradients.zero & _Trial(first, inputs, at_zero).gradients.moving
    if all(name.endswith("bias") for name in deadlocked):
        deadlocked = set()  # a bias before a norm gets only rounding errors, which may be zero
    trusted = not (experiment.inputs.synthetic and experiment.loaded.stored is not None)
    found = _explained(trial.deaths, list(weights), gradients.zero, deadlocked, trusted)
    if is_dummy and inputs is experiment.inputs:  # ids that may all stand for padding
        return tuple(each for each in found if each.cause in ("step-function", "one-element"))
    return tuple(found)


class _Death(NamedTuple):
    """A node that was given a gradient, and passed only zeros towards these parameters."""

    fqn: str
    operator: str
    cause: Any
    names: set[str]


def _explained(
    deaths: list[_Death], order: list[str], stuck: set[str], deadlocked: set[str], trusted: bool
) -> Iterator[ZeroGradient]:
    if names := tuple(name for name in order if name in deadlocked):
        death = next((death for death in deaths if death.names & deadlocked), None)
        fqn, operator = (death.fqn, death.operator) if death else (parent(names[-1]), "")
        yield ZeroGradient(cause="zero-weights", fqn=fqn, operator=operator, names=names)
    left = stuck - deadlocked
    for fqn, operator, cause, behind in deaths:
        if cause and (names := tuple(name for name in order if name in behind and name in left)):
            left -= behind
            sure = trusted or cause != "dead-relu"
            yield ZeroGradient(cause=cause, fqn=fqn, operator=operator, names=names, sure=sure)


class _Trial:
    """A training step in which the `nudged` weights have left zero, as after an update."""

    def __init__(self, first: FirstStep, inputs: Inputs, nudged: Collection[str]) -> None:
        experiment = first.experiment
        experiment.require_operators()
        self.deaths: list[_Death] = []
        self._highest_input: dict[int, float] = {}  # of each rectifier, by its node's number
        self._dying: list[tuple[Any, Any, torch.Size]] = []
        with experiment.step("train") as step, ExitStack() as undo:
            weights, generator = _weights(step), seeded_generator(experiment, 0)
            for name in filter(nudged.__contains__, weights):
                tensor = weights[name]
                undo.callback(setattr, tensor, "data", tensor.data)
                noise = torch.randn(tensor.shape, generator=generator, device="cpu")
                tensor.data = (_NUDGE * noise).to(tensor)
            prepared = step.prepare(inputs)
            with OperatorWatch(step.recorder, before=[self._rectifying], only=_is_rectifier):
                output = step.call(prepared)
            for node in nodes_between(all_tensors(output)):
                undo.enter_context(node.register_hook(partial(self._passed, node)))
            step.backward(output, keep_graph=first.keeps_graph)
            self.gradients = _Gradients(step)
            if self.gradients.zero:
                names = {id(weights[name]): name for name in self.gradients.zero}
                self.deaths = [self._death(step, names, *each) for each in self._dying]
            self._dying.clear()
        if on_any_rank(step.error is not None):
            raise CannotCheck("the model failed once its zero weights had moved")

    def _rectifying(self, running: OperatorRan) -> None:
        if (given := running.args[0]).numel() and not given.is_nested:
            number = private.next_sequence_number() - 1
            self._highest_input[number] = float(plain(given).max())

    def _passed(self, node: Any, passed: Any, given: Any) -> None:
        edges = zip(node.next_functions, passed, strict=False)
        dead = [edge[0] for edge, each in edges if each is not None and _is_zero(each)]
        if dead and any(each is not None and not _is_zero(each) for each in given):
            shape = next(plain(each).shape for each in given if each is not None)
            self._dying += [(node, earlier, shape) for earlier in dead if earlier is not None]

    def _death(
        self, step: Step, names: dict[int, str], node: Any, earlier: Any, shape: torch.Size
    ) -> _Death:
        frame, behind, pending = step.recorder.owner(node), set(), [earlier]
        while pending:
            if (each := pending.pop()) not in behind:
                behind.add(each)
                pending.extend(inputs_of(each))
        leaves = (id(each.variable) for each in behind if type(each) is private.AccumulateGrad)
        found = {names[key] for key in leaves if key in names}
        cause = self._cause(node, kind(producer(earlier)), shape)
        return _Death(frame.fqn if frame else "", kind(node).lower(), cause, found)

    def _cause(self, node: Any, made_by: str, shape: torch.Size) -> str | None:
        if kind(node) in STEP_FUNCTIONS:
            return "step-function"
        channels_first = made_by == "Convolution" or "BatchNorm" in made_by
        width = shape[1 if channels_first else -1] if shape else 1
        # Attention over one key is left alone: there the length comes from the inputs.
        if kind(node) in _NORMALISING and width == 1 and made_by in (*_LAYERS, "Topk"):
            return "one-element"
        highest = self._highest_input.get(private.sequence_number(node), 1.0)
        is_layer = made_by in _LAYERS or "Norm" in made_by
        if is_layer and highest <= (0 if width >= _WIDE else _FAR_BELOW):
            return "dead-relu"
        return None


def _weights(step: Step) -> dict[str, Tensor]:
    """Frozen ones too, each under its first name."""
    named = step.tree.parameters().items()
    return {name: t for name, t in named if not nn.parameter.is_lazy(t) and is_inexact(t)}


def _is_rectifier(operator: Any) -> bool:
    return operator_name(operator) in _RECTIFIERS


def _is_constant(tensor: Tensor | None) -> bool:
    return tensor is not None and is_plain(tensor) and bool((tensor == tensor.flatten()[0]).all())


def _is_zero(tensor: Tensor) -> bool:
    values = plain(tensor)
    if not values.numel():
        return False
    # The first element nearly always settles it, without a pass over the rest.
    return not (values[(0,) * values.dim()] != 0 or values.any())
