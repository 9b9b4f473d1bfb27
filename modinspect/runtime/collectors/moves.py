"""How far the weights move in each step, and between two steps, from samples of a few."""

from collections import defaultdict
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from modinspect.facts import Place
from modinspect.facts.updates import Jump, Moves
from modinspect.runtime.events import BeforeBackward, FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.nested import tensors_among
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import AfterUpdate, ModelCalled
from modinspect.runtime.watching.fingerprints import sample
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.optimizers import Tracked
from modinspect.runtime.watching.readings import Reading, has_values
from modinspect.runtime.watching.rehearsal.events import CheckpointSaved, PassEnded

_SAMPLED = 4  # of an optimizer's tensors
_REPLACING = ("copy_", "_foreach_copy_", "set data", "set_", "__setitem__")


class _Probe:
    """A few of one optimizer's weights."""

    def __init__(self, tracked: Tracked) -> None:
        self.optimizer = tracked.optimizer
        tensors = [t for t in tracked.tensors() if t.requires_grad and has_values(t) and t.numel()]
        tensors = [t for t in tensors if t.device == tensors[0].device and t.is_floating_point()]
        tensors = [tensor for tensor in tensors if tensor.dim() > 1] or tensors
        self.tensors = tensors[:: -(-len(tensors) // _SAMPLED) or 1]
        self.first = self.last = self.values()
        self.written_at: Place | None = None
        self.is_written = False
        self.then: Any = None

    def values(self) -> Tensor:
        samples = [sample(tensor).float() for tensor in self.tensors]
        return torch.cat([each.to(samples[0].device) for each in samples] or [torch.zeros(0)])

    def is_among(self, tensors: list[Tensor]) -> bool:
        """`p.data` and a state dict's tensors share a weight's memory."""
        own = {tensor.data_ptr() for tensor in self.tensors}
        return any(has_values(tensor) and tensor.data_ptr() in own for tensor in tensors)


class _Moving(LoopCollector):
    def start(self) -> None:
        self.sizes: defaultdict[Tracked, list[Reading]] = defaultdict(list)
        self.jumps: list[tuple[Jump, list[Reading]]] = []  # each with its three measures
        self._probes: dict[Tracked, _Probe] = {}

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        for tracked in self.loop.optimizers.all:
            probe = self._probes.get(tracked)
            if probe is None or probe.optimizer is not tracked.optimizer:
                self._probes[tracked] = _Probe(tracked)
            elif probe.is_written:
                self._compare(probe, tracked)

    @on(AfterUpdate)
    def updated(self, event: AfterUpdate) -> None:
        if probe := self._probes.get(event.tracked):
            before, probe.last = probe.last, probe.values()
            probe.is_written, probe.then = False, None
            if (before.shape, before.device) == (probe.last.shape, probe.last.device):
                size = torch.dist(probe.last, before) / torch.linalg.vector_norm(before)
                self.sizes[event.tracked].append(Reading(size))

    @on(FunctionRan, *_REPLACING)
    def ran(self, ran: FunctionRan) -> None:
        if self.loop.uses.running() or not self.loop.steps.passes:
            return
        for probe in self._probes.values():
            if probe.is_among(tensors_among(ran.args[0])):
                # A wrapper such as Lookahead is an optimizer, whatever it inherits from.
                kinds = map(type, stack.selves())
                is_own = any(hasattr(kind, "zero_grad") and hasattr(kind, "step") for kind in kinds)
                probe.is_written, probe.then = True, None
                probe.written_at = None if is_own else stack.user_place()

    @on(ModelCalled)
    def called(self, event: ModelCalled) -> None:
        for probe in self._probes.values() if not event.use.with_grad else ():
            if probe.is_written and not probe.then:
                own = event.use.model.parameter_ids()
                probe.then = "validated" if id(probe.tensors[0]) in own else None

    @on(CheckpointSaved)
    def saved(self, event: CheckpointSaved) -> None:
        for probe in self._probes.values():
            probe.then = "saved" if probe.is_written else None

    @on(PassEnded)
    def ended(self, event: PassEnded) -> None:
        """What is written in an epoch's last step only seems to be for the validation after it."""
        is_prompt = not event.of.ahead and not event.of.is_trainers
        for probe in self._probes.values() if event.of.role == "training" and is_prompt else ():
            probe.written_at = probe.written_at if probe.then else None

    def _compare(self, probe: _Probe, tracked: Tracked) -> None:
        before, probe.last, probe.is_written = probe.last, probe.values(), False
        if len({(t.shape, t.device) for t in (probe.first, before, probe.last)}) > 1:
            return
        jump, way = probe.last - before, before - probe.first
        along, share = jump.dot(way), ((jump != 0) & (probe.last != 0)).float().mean()
        numbers = share, -along / way.dot(way), along / (jump.norm() * way.norm())
        then = probe.then if probe.written_at else None
        self.jumps.append((Jump(tracked.steps, probe.written_at, then), [*map(Reading, numbers)]))


@from_loop
def moves(moving: _Moving) -> Moves:
    optimizers = moving.loop.optimizers
    moving.loop.require_backward()
    jumps = []
    for jump, numbers in moving.jumps:
        share, undone, cosine = (number.value or 0.0 for number in numbers)
        jumps.append(replace(jump, share=share, undone=undone, cosine=cosine))
    places = [tracked.place for tracked in optimizers.all]
    return Moves(
        sizes={
            number: tuple(size.value or 0.0 for size in moving.sizes[tracked])
            for number, tracked in enumerate(optimizers.distinct())
        },
        jumps=tuple(jumps),
        has_clients=len(set(places)) < len(places),
    )
