"""The values that torch's losses are given, in the first calls from each line."""

from collections.abc import Iterator
from itertools import permutations
from math import exp, isnan
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from modinspect.facts import Place
from modinspect.facts.losses import LossSite, LossValues
from modinspect.runtime import private
from modinspect.runtime.collectors.losses import BINARY, OVER_CLASSES, Losses
from modinspect.runtime.events import FunctionRan
from modinspect.runtime.events.bus import Collector, on
from modinspect.runtime.model.autograd_graph import inputs_of, kind, moves_behind, producer
from modinspect.runtime.probes.runs import Runs, from_steps
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.loop import Loop, from_loop
from modinspect.runtime.watching.models import Model
from modinspect.runtime.watching.readings import Reading, has_values

_OVER_CLASSES = (*OVER_CLASSES, "kl_div")
_OF_PAIRS = ("cosine_embedding_loss", "margin_ranking_loss")
_OF_DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_OTHERS = (*BINARY, *_OF_DISTANCES, "soft_margin_loss", "hinge_embedding_loss")
_KEEPING_ALL = {"View", "UnsafeView", "Reshape", "ReshapeAlias", "Permute", "Transpose", "T"}
_KEEPING_ALL |= {"Squeeze", "Unsqueeze", "Clone", "ToCopy", "Alias"}
_PICKING = {"Slice", "Select", "Index", "IndexSelect"}
_CALLS = 8


class _Line:
    def __init__(self, site: LossSite, activation: str, named: dict[str, Any]) -> None:
        self.site, self.activation, self.calls = site, activation, 0
        self.is_masked = named.get("weight") is not None or named.get("reduction") == "none"
        self.log_target = bool(named.get("log_target"))
        self.first: list[Reading] = []
        self.target: list[Reading] = []
        self.log_sums: list[Reading] = []
        self.softmax_at: Place | None = None


class _Arguments(Collector):
    def start(self) -> None:
        self._losses = self.using(Losses)
        self._lines: dict[tuple[str, Place | None, bool], _Line] = {}
        self._constants = WeakIdKeyDictionary()  # of a log_softmax with no gradient, its input

    @on(FunctionRan, *_OVER_CLASSES, *_OF_PAIRS, *_OTHERS)
    def ran(self, ran: FunctionRan) -> None:
        tensors = [each for each in ran.args if isinstance(each, Tensor)]
        if len(tensors) != 2 + (ran.name in _OF_PAIRS) or not ran.result.requires_grad:
            return
        self._given(ran.name, tensors[0], tensors[-1], ran.kwargs)

    @on(FunctionRan, "mul")
    def multiplied(self, ran: FunctionRan) -> None:
        """A cross-entropy written by hand multiplies the targets by a log_softmax."""
        if self._constants and all(isinstance(each, Tensor) for each in ran.args):
            for logarithm, target in permutations(ran.args, 2):
                if target.requires_grad and (first := self._constants.get(logarithm)) is not None:
                    self._given("log_softmax", first, target, {})

    def _given(self, name: str, first: Tensor, target: Tensor, named: dict[str, Any]) -> None:
        if not all(has_values(each) and each.numel() for each in (first, target)):
            return
        is_reversed = target.requires_grad and not first.requires_grad
        prediction = target if is_reversed else first
        key = name, stack.user_place(), is_reversed
        if (line := self._lines.get(key)) is None:
            site, made_by = self._losses.site(name, prediction), producer(prediction.grad_fn)
            is_fixed = not target.requires_grad
            line = self._lines[key] = _Line(site, kind(made_by) * is_fixed, named)
        if line.calls < _CALLS:
            line.calls += 1
            with private.unwatched():
                self._measure(line, first, target, is_reversed=is_reversed)

    @on(FunctionRan, "softmax", "log_softmax")
    def normalised(self, ran: FunctionRan) -> None:
        if ran.result.grad_fn is not None:
            ran.result.grad_fn.metadata[_Arguments] = stack.user_place()
        elif ran.name == "log_softmax" and ran.args and torch.is_grad_enabled():
            self._constants[ran.result] = ran.args[0]

    def described(self) -> Iterator[LossValues]:
        for line in self._lines.values():
            worst = max((each.value or 0.0 for each in line.log_sums), key=abs, default=0.0)
            yield LossValues(
                site=line.site,
                first=_range(line.first),
                target=_range(line.target),
                activation=line.activation,
                is_masked=line.is_masked,
                log_target=line.log_target,
                wrong_sum=exp(min(worst, 99)) if abs(worst) > 0 else None,
                softmax_at=line.softmax_at,
            )

    def _measure(self, line: _Line, first: Tensor, target: Tensor, *, is_reversed: bool) -> None:
        name = line.site.function
        if target.is_floating_point() or name not in _OVER_CLASSES:
            line.target += map(Reading, target.detach().aminmax())
        if is_reversed:
            line.first += map(Reading, first.aminmax())
        elif name in _OVER_CLASSES and first.dim() > 1 and (name != "kl_div" or first.dim() == 2):
            softmax, moves = _softmax_behind(first)
            if softmax is not None and moves <= _KEEPING_ALL | _PICKING:
                line.softmax_at = softmax.metadata.get(_Arguments)
                is_exact = first.itemsize >= 4 and kind(softmax) == "LogSoftmax"
                slack = 1e-3 if is_exact and "ToCopy" not in moves else 0.1
                line.log_sums.append(Reading(_wrong_log_sum(first, target.detach(), moves, slack)))


def _softmax_behind(scores: Tensor) -> tuple[Any, set[str]]:
    """The node of whose probabilities these are the logarithm, and how they were moved since."""
    *moves, node = [*moves_behind(scores.grad_fn)] or [None]
    wanted = "LogSoftmax"
    if kind(node) == "Log":
        wanted, node = "Softmax", next(inputs_of(node))
        if kind(node) in ("Add", "Clamp") and len(earlier := [*inputs_of(node)]) == 1:
            node = earlier[0]  # an epsilon
    return node if kind(node) == wanted else None, set(map(kind, moves))


def _wrong_log_sum(scores: Tensor, target: Tensor, moves: set[str], slack: float) -> Tensor:
    """Zero where the probabilities sum to 1 over the classes, but for rounding."""
    count = 16 if scores.dim() == 2 else 1
    sums = scores.detach()[:count].float().logsumexp(1).flatten()
    if moves & _PICKING:
        sums = sums.clamp(min=0)  # some classes may have been left out
    worst = sums.gather(0, sums.abs().argmax()[None])[0]
    is_wrong = worst.abs() > slack
    if target.is_floating_point() and target.dim() == 2:
        is_wrong &= ((target[:count].sum(1) - 1).abs() < 0.01).all()
    elif target.dim() == 1 and scores.shape == (len(target),) * 2:
        # A contrastive loss takes the diagonal, which is the same along either axis.
        is_wrong &= (target != torch.arange(len(target), device=target.device)).any()
    return torch.where(is_wrong, worst, 0)


def _range(ends: list[Reading]) -> tuple[float, float] | None:
    values = [each.value for each in ends if each.value is not None and not isnan(each.value)]
    return (min(values), max(values)) if values else None


@from_steps("train", watching=_Arguments)
def in_a_step(runs: Runs) -> tuple[LossValues, ...]:
    return tuple(runs.ran("train").bus.collected(_Arguments).described())


@from_loop
def in_a_loop(arguments: _Arguments, loop: Loop, model: Model) -> tuple[LossValues, ...]:
    return tuple(v for v in arguments.described() if loop.home_of(v.site.producer_id) is model)
