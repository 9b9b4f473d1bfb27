"""The loss, the rate and the gradient norm of each step."""

from math import log
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from modinspect.report.training import Update
from modinspect.runtime.collectors.clips import BeforeClip, Clipping
from modinspect.runtime.collectors.losses import BINARY, OVER_CLASSES
from modinspect.runtime.collectors.scaling import Scaling
from modinspect.runtime.events import BeforeBackward, FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.autograd_graph import inputs_of, kind
from modinspect.runtime.model.equality import plain
from modinspect.runtime.watching.events import AfterBackward, BeforeUpdate
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.optimizers import Tracked
from modinspect.runtime.watching.parameters import gradients_of
from modinspect.runtime.watching.readings import Reading, has_values

_LARGE = 1 << 14  # from here on, a CPU's dot product is faster than its norm, and rounds less


class _Classified(NamedTuple):
    """Kept on the autograd node of a classifier's loss. Both are sums over its elements."""

    loss: Reading
    chance: Reading


class _Loss(NamedTuple):
    value: Reading
    terms: list[_Classified]  # if it is a multiple of their sum


class _Step(NamedTuple):
    epoch: int
    tracked: Tracked | None
    losses: list[_Loss]
    rate: float | None
    norm: Reading


class History(LoopCollector):
    def start(self) -> None:
        self._scaling = self.using(Scaling)
        self.using(Clipping)
        self._unclipped: dict[frozenset[int], Tensor | None] = {}  # the norm before a clip
        self.steps: list[_Step] = []
        self.passes: list[_Step] = []  # each is a step, in a loop that has no optimizer
        self._losses: list[_Loss] = []
        self._waiting: list[tuple[list[_Loss], set[int]]] = []  # with the tensors that they reach
        self._has_stepped = False

    @on(FunctionRan, *OVER_CLASSES, *BINARY)
    def classified(self, ran: FunctionRan) -> None:
        loss, named = ran.result, ran.kwargs
        if loss.grad_fn is None or len(ran.args) != 2 or not all(map(has_values, ran.args)):
            return
        (scores, target), is_mean = ran.args, named.get("reduction", "mean") == "mean"
        is_weighted = named.get("weight") is not None or named.get("pos_weight") is not None
        if is_weighted and (ran.name in BINARY or not is_mean or target.is_floating_point()):
            return
        classes = 2 if ran.name in BINARY else scores.shape[min(1, scores.dim() - 1)]
        count: Any = target.numel() // (1 if ran.name in BINARY else classes)
        if is_mean:
            count = 1
        elif ran.name in OVER_CLASSES and not target.is_floating_point():
            count = (target != named.get("ignore_index", -100)).sum()
        total = loss.detach().sum() if loss.dim() else loss
        chance = count * log(classes)
        loss.grad_fn.metadata[_Classified] = _Classified(Reading(total), Reading(chance))

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        # An attack, an overflow or a line search has its gradients cleared before any step.
        if self._has_stepped or not self.loop.ledger.any_waiting():
            self._waiting, self._has_stepped = [], False
        self._losses = []
        for root in event.roots:
            value = _unscaled(root if root.numel() == 1 else None, self._scaling.factor)
            self._losses.append(_Loss(Reading(value), _terms(root.grad_fn)))

    @on(AfterBackward)
    def passed(self, event: AfterBackward) -> None:
        tensors = [entry.tensor for entry in event.reached]
        reached = set(map(id, tensors))
        self._waiting.append((self._losses, reached))
        self._unclipped = {k: n for k, n in self._unclipped.items() if k.isdisjoint(reached)}
        if self.loop.steps.are_passes:
            self.passes.append(self._step(None, self._losses, self._norm(tensors)))

    @on(BeforeClip)
    def clipping(self, event: BeforeClip) -> None:
        """An optimizer that is older than the watch is not known before its first step."""
        clipped, held = _key(event.parameters), (t.tensors() for t in self.loop.optimizers.all)
        for tensors in [each for each in held if clipped & _key(each)] or [event.parameters]:
            if (key := _key(tensors)) and key not in self._unclipped:
                self._unclipped[key] = _unscaled(self._norm(tensors), event.scale)

    @on(BeforeUpdate)
    def updating(self, event: BeforeUpdate) -> None:
        tracked, tensors = event.tracked, event.tracked.tensors()
        own = [each for each in self._waiting if not each[1].isdisjoint(tracked.ids)]
        losses = [loss for each, _ in own or self._waiting for loss in each]
        if (norm := self._unclipped.pop(_key(tensors), None)) is None:
            # A fused step unscales by itself.
            norm = _unscaled(self._norm(tensors), getattr(event.optimizer, "grad_scale", None))
        self.steps.append(self._step(tracked, losses, norm))
        self._has_stepped = True

    def _step(self, tracked: Tracked | None, losses: list[_Loss], norm: Tensor | None) -> _Step:
        rate = tracked.rate if tracked else None
        return _Step(max(1, self.loop.passes.epoch), tracked, losses, rate, Reading(norm))

    def _norm(self, tensors: list[Tensor]) -> Tensor | None:
        """None for shards, whose whole norm only a collective could give."""
        found = gradients_of(tensors)
        hidden = (model.hidden for model in self.loop.models.all if model.has_backward)
        if not found or any(hidden) or any(type(each) is not Tensor for each in found):
            return None
        return None if found[0].is_meta else get_total_norm(list(map(_shortened, found)))


def _key(tensors: list[Tensor]) -> frozenset[int]:
    return frozenset(id(tensor) for tensor in tensors if tensor.grad is not None)


def _unscaled(value: Tensor | None, factor: Tensor | None) -> Tensor | None:
    return value if value is None or factor is None else value / factor.to(value.device)


def _shortened(gradient: Tensor) -> Tensor:
    """A dense tensor of the same norm."""
    if gradient.layout != torch.strided:
        return plain(gradient)
    is_large = gradient.numel() >= _LARGE and gradient.is_cpu and gradient.dtype == torch.float32
    if is_large and gradient.is_contiguous():
        return gradient.view(-1).dot(gradient.view(-1)).sqrt()
    return gradient


def _terms(node: Any, depth: int = 0) -> list[_Classified]:
    """The classifiers' losses, if this is a multiple of the plain sum of a few."""
    may_scale = not depth
    while node is not None and _Classified not in node.metadata:
        name, earlier = kind(node), list(inputs_of(node))
        if name == "Add" and len(earlier) == 2 and depth < 4:
            first, second = (_terms(each, depth + 1) for each in earlier)
            return first + second if first and second else []
        linear = ("Mean", "Sum", "Clone", "ToCopy", *(("Mul", "Div") if may_scale else ()))
        if name not in linear or len(earlier) != 1:
            return []
        node, may_scale = earlier[0], may_scale and name not in ("Mean", "Sum")
    return [] if node is None else [node.metadata[_Classified]]


def _total(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known and len(known) == len(values) else None


def _chance(loss: _Loss) -> float | None:
    found = _total([term.loss.value for term in loss.terms])
    chance, value = _total([term.chance.value for term in loss.terms]), loss.value.value
    return chance * value / found if chance and found and value and value > 0 else None


@from_loop
def updates(history: History) -> tuple[Update, ...]:
    numbers = {tracked: at for at, tracked in enumerate(history.loop.optimizers.distinct())}
    return tuple(
        Update(
            epoch=step.epoch,
            loss=_total([loss.value.value for loss in step.losses]),
            lr=step.rate,
            grad_norm=step.norm.value,
            optimizer=numbers[step.tracked] if step.tracked else None,
            chance=_total([_chance(loss) for loss in step.losses]),
        )
        for step in history.steps or history.passes
    )
