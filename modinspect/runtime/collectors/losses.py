"""What goes into a loss."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from modinspect.facts import CannotCheck
from modinspect.facts.losses import Broadcast, LossInput, LossSite
from modinspect.runtime import private
from modinspect.runtime.events import BeforeBackward, FunctionRan
from modinspect.runtime.events.bus import Collector, on
from modinspect.runtime.model.autograd_graph import inputs_of, is_move, kind, moves_behind, producer
from modinspect.runtime.model.storages import is_hollow
from modinspect.runtime.private.operators import view_base
from modinspect.runtime.probes.runs import Runs, from_steps
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.loop import Loop, from_loop
from modinspect.runtime.watching.models import Model

_OF_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits", "log_softmax")
_OF_LOG_PROBABILITIES = ("nll_loss", "kl_div")
OVER_CLASSES = ("cross_entropy", "nll_loss")
BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
ELEMENTWISE = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss")
_ARITHMETIC = ("add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide")
_EXPORTED = {"cross_entropy_loss": "cross_entropy", "nll_loss_nd": "nll_loss"}
_PROBABILITIES: dict[str, Any] = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
_SQUASHED: dict[str, Any] = _PROBABILITIES | {"Relu": "ReLU"}
# What a loss is written with, once the predictions and the targets have met.
_IN_A_LOSS = re.compile(
    r"Mean|Sum|(Linalg)?(Vector)?Norm|Add|Sub|Rsub|Mul|Div|Neg|Pow|Abs|Sqrt|Exp|Log(1P)?|Relu"
    r"|Clamp(Min|Max)?|Minimum|Maximum|Where|Softplus|LogSigmoid|Cosh|\w+Loss"
)
_AVERAGING = ("Mean", "Neg", "Add", "Sub", "Rsub")
_LOSS_OPERATORS = re.compile(r"aten\.(\w+_loss(2d)?(_forward)?|binary_cross_entropy\w*)")


class Losses(Collector):
    def start(self) -> None:
        self.inputs: dict[LossInput, None] = {}
        self.broadcasts: dict[Broadcast, None] = {}
        self._has_suspects = False
        self._unrecorded: set[torch.Size] = set()  # of broadcasts with no gradient, as in a target
        self.saw_loss = False

    @on(FunctionRan, *_OF_LOGITS, *_OF_LOG_PROBABILITIES, *ELEMENTWISE, *_ARITHMETIC, *_EXPORTED)
    def ran(self, ran: FunctionRan) -> None:
        name, result = _EXPORTED.get(ran.name, ran.name), ran.result
        first, second = operands(ran)
        if not (isinstance(first, Tensor) and isinstance(result, Tensor)) or first.is_nested:
            return
        self.saw_loss |= name not in (*_ARITHMETIC, "log_softmax")
        if name in _OF_LOGITS:
            self._check_logits(name, first)
        elif name in _OF_LOG_PROBABILITIES:
            self._check_log_probabilities(name, first)
        elif isinstance(second, Tensor) and not second.is_nested and first.shape != second.shape:
            self._check_shapes(name, first, second, result)

    @on(BeforeBackward)
    def before_backward(self, event: BeforeBackward) -> None:
        """A broadcast in plain arithmetic is a fault only if it goes straight into a loss."""
        if not self._has_suspects:
            return
        pending: list[tuple[Any, bool]] = [(r.grad_fn, True) for r in event.roots if r.numel() == 1]
        seen = set()
        while pending:
            node, only_averaged = visit = pending.pop()
            if node is not None and visit not in seen:
                seen.add(visit)
                # The mean of every pair's difference is the mean of the samples' own differences.
                only_averaged = only_averaged and (is_move(node) or kind(node) in _AVERAGING)
                if not only_averaged and (suspect := node.metadata.get(Broadcast)):
                    self.broadcasts[suspect] = None
                if is_move(node) or _IN_A_LOSS.fullmatch(kind(node)):
                    pending += [(earlier, only_averaged) for earlier in inputs_of(node)]

    def _check_logits(self, name: str, logits: Tensor) -> None:
        node = producer(logits.grad_fn)
        if kind(node) == "LogSoftmax" and name != "log_softmax":
            node = producer(next(inputs_of(node)))
        given = _SQUASHED.get(kind(node))
        # Outside a loss, a softmax may well be given bounded scores, as in attention.
        is_told = given == "softmax" and node is not producer(logits.grad_fn)
        if given and not is_told and (given == "softmax" or name != "log_softmax"):
            site = self.site(name, logits)
            self.inputs[LossInput(site=site, given=given, takes="logits")] = None

    def _check_log_probabilities(self, name: str, prediction: Tensor) -> None:
        made_by = kind(producer(prediction.grad_fn))
        if made_by == "LogSoftmax":
            self._check_logits(name, prediction)
        given = _PROBABILITIES.get(made_by)
        if given is None and made_by and not made_by.startswith("Log"):
            if is_hollow(prediction):
                positive = made_by in ("Addmm", "Mm", "Convolution")
            else:
                with private.unwatched():
                    positive = bool((prediction.detach() > 1e-2).any())
            given = "logits" if positive else None
        if given:
            site = self.site(name, prediction)
            self.inputs[LossInput(site=site, given=given, takes="log-probabilities")] = None

    def _check_shapes(self, name: str, first: Tensor, second: Tensor, result: Tensor) -> None:
        is_loss = name in ELEMENTWISE
        reduced = is_loss and result.dim() == 0
        if differ_by_an_axis_of_one(first, second):
            suspect = reduced or not pairs_are_meant(name, first, second)
        else:
            square = _is_square_of(second, first) or _is_square_of(first, second)
            suspect = square and (reduced or result.shape in self._unrecorded)
        if not suspect:
            return
        node: Any = result.grad_fn
        if node is None:
            self._unrecorded.add(result.shape)
            return
        broadcast = Broadcast(
            site=self.site(name, first if first.grad_fn else second),
            shapes=(tuple(first.shape), tuple(second.shape)),
            result=broadcast_shape(first, second),
        )
        if is_loss:
            self.broadcasts[broadcast] = None
        else:
            node.metadata[Broadcast] = broadcast
            self._has_suspects = True

    def site(self, function: str, prediction: Tensor) -> LossSite:
        node = producer(prediction.grad_fn)
        made_in, frame = node and self.recorder.owner(node), self.recorder.open_frame()
        return LossSite(
            function=function,
            fqn=frame.fqn if frame else None,
            place=stack.user_place(),
            producer=made_in.fqn if made_in else None,
            producer_id=made_in.source if made_in else None,
        )


def operands(ran: FunctionRan) -> tuple[Any, Any]:
    """A loss's prediction and target, or the two sides of arithmetic, however they were passed."""
    args, named = ran.args, ran.kwargs
    second = args[1] if len(args) > 1 else named.get("target", named.get("other"))
    return args[0] if args else named.get("input"), second


def broadcast_shape(first: Tensor, second: Tensor) -> tuple[int, ...]:
    rank = max(first.dim(), second.dim())
    padded = ((1,) * (rank - tensor.dim()) + tuple(tensor.shape) for tensor in (first, second))
    return tuple(map(max, *padded))


def differ_by_an_axis_of_one(first: Tensor, second: Tensor) -> bool:
    """As N×1 and N do, or B×1×H×W and B×H×W: equal but for it, and out of line because of it."""
    if first.dim() == second.dim() or first.numel() != second.numel():
        return False
    sizes = ([size for size in tensor.shape if size != 1] for tensor in (first, second))
    grows = torch.Size(broadcast_shape(first, second)).numel() > first.numel()
    return grows and next(sizes) == next(sizes)


def _is_square_of(target: Tensor, prediction: Tensor) -> bool:
    """An N×N target for N predictions was broadcast earlier, where no gradient is recorded."""
    count = prediction.numel()
    is_column = count > 1 and prediction.shape[:1] == (count,)
    return is_column and target.shape == (count, count) and not target.requires_grad


def pairs_are_meant(name: str, first: Tensor, second: Tensor) -> bool:
    """Someone who wants every pair adds the axis by hand, as in `a[:, None] - b`."""
    if isinstance(first, nn.Parameter) or isinstance(second, nn.Parameter):
        return True
    column = max(first, second, key=Tensor.dim)
    moves = [kind(node) for node in moves_behind(column.grad_fn)]
    base = view_base(column)
    if "Unsqueeze" in moves or (base is not None and 1 not in base.shape and "Slice" not in moves):
        return True
    sources = [producer(tensor.grad_fn) for tensor in (first, second)]
    if sources[0] is not None and sources[0] is sources[1]:
        return True
    # The squared norms of a distance matrix: (a**2).sum(1, keepdim=True) + (b**2).sum(1).
    return name == "add" and "Sum" in moves


@from_steps("train", watching=Losses)
def inputs_in_a_step(runs: Runs) -> tuple[LossInput, ...]:
    return tuple(_of_step(runs).inputs)


@from_steps("train", watching=Losses)
def broadcasts_in_a_step(runs: Runs) -> tuple[Broadcast, ...]:
    return tuple(_of_step(runs).broadcasts)


@from_loop
def inputs_in_a_loop(losses: Losses, loop: Loop, model: Model) -> tuple[LossInput, ...]:
    loop.require_backward()
    return tuple(each for each in losses.inputs if loop.home_of(each.site.producer_id) is model)


def _of_step(runs: Runs) -> Losses:
    first = runs.ran("train")
    losses = first.bus.collected(Losses)
    ran_loss = any(_LOSS_OPERATORS.fullmatch(each.name) for each in first.flow.operations)
    if ran_loss and not losses.saw_loss and runs.experiment.has_graphs:
        raise CannotCheck("the arguments of a loss inside a saved graph cannot be seen")
    return losses
