"""The most memory that a step holds at once, in a step that frees what torch frees.

The step is that of `model(**batch).loss.backward(); optimizer.step(); optimizer.zero_grad()`,
from the second time on, when the optimizer has its state.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, get_args

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from modinspect.report.cost import AtPeak, Part
from modinspect.runtime import private
from modinspect.runtime.cost.allocations import Allocations, Place
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.autograd_graph import nodes_between
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.model.storages import dense_parts, is_dense
from modinspect.runtime.model.tree import own_tensors, type_name
from modinspect.runtime.private.distributed import is_ddp
from modinspect.runtime.recording.backward import loss_in
from modinspect.runtime.recording.operators import OperatorWatch
from modinspect.runtime.step import Step
from modinspect.settings.options import Options
from modinspect.text import size_text

_STATES_PER_WEIGHT = {"adam": 2, "sgd": 1, "none": 0}
_CACHE = re.compile(r"cache|past|present|mems")


class StepFailed(Exception):
    """The model failed in a step that was to be measured. The message is its error."""


class Peak(Struct, frozen=True, kw_only=True):
    bytes: int
    at: AtPeak
    in_passes: int  # the most in forward and backward, which is what grows with the batch
    in_update: int
    kept: int  # what forward made and left for backward, or as its output
    highs: dict[Place, int]


def measure_peak(loaded: Loaded, inputs: Inputs, options: Options) -> Peak:
    with Step(loaded, options) as step:
        prepared = step.prepare(inputs)
        follower = Follower(step, prepared)
        with OperatorWatch(step.recorder, after=[follower.memory.ran]):
            peak = follower.finish([step.call(prepared)])
    if peak is None:
        raise StepFailed(step.error)
    return peak


class Follower:
    """Make it just before forward, and let `memory.ran` listen to every operator."""

    def __init__(self, step: Step, prepared: Inputs) -> None:
        self._step = step
        self.memory = memory = Allocations()
        self._remarks: list[str] = []
        self._given = prepared.tensors()
        memory.hold(self._given, "inputs")
        memory.hold(self._weights(), "weights")
        self._first_node = private.next_sequence_number()

    def reaches_all_of(self, output: Any) -> bool:
        """Whether backward from the loss runs all that a trace's own backward pass would."""
        own = loss_in(output)
        if not self._step.options.backward or (_is_scalar(own) and own.requires_grad):
            return True
        roots = self._roots(output)[0]
        behind = set(nodes_between(roots))
        return all(t.grad_fn in behind for t in all_tensors(output) if t.requires_grad)

    def finish(self, held: list[Any]) -> Peak | None:
        """Run backward. `held` has the only reference to the output. None if the model failed."""
        step, memory = self._step, self.memory
        self._forward_ended, kept = memory.now, memory.parts_now()["activations"]
        if not step.options.backward:
            memory.hold(_cached(held[0]), "cache")
        elif step.error is None:
            loss = self._loss(held.pop())
            step.backward({"loss": loss}, keep_graph=self._must_keep(loss))
        trained = [t for t in self._weights() if t.is_leaf and t.grad is not None]
        memory.hold((t.grad for t in trained if t.grad is not None), "gradients")
        return None if step.error else self._peak(trained, kept)

    def _peak(self, trained: list[Tensor], kept: int) -> Peak:
        memory, options = self.memory, self._step.options
        sizes = [sum(part.nbytes for part in dense_parts(t)) for t in trained]
        always: Counter[Part] = Counter()
        always["optimizer_state"] = _STATES_PER_WEIGHT[options.optimizer] * sum(sizes)
        always["gradients"] = sum(sizes) if self._has_buckets() else 0
        parts = memory.parts_at_peak() + always
        in_passes = parts.total()
        in_loss = self._forward_ended < memory.peak_moment < memory.back_in_model
        phase: Any = "loss" if in_loss else memory.peak_phase
        fqn = memory.peak_frame.fqn if memory.peak_frame else None

        update = memory.parts_now() + always
        if options.optimizer == "adam":
            all_at_once = update.total() + sum(sizes)
            on_cpu = self._step.device.type == "cpu"
            update["temporaries"] += _one_by_one(sizes) if on_cpu else sum(sizes)
            if all_at_once > 1.02 * max(in_passes, update.total()):
                self._remarks.append(
                    f"On a GPU, Adam's update reaches {size_text(all_at_once)} unless it is made "
                    "with fused=True."
                )
        if update.total() > in_passes:
            parts, phase, fqn = update, "update", None
        if "aten._safe_softmax" in memory.operators.values():
            self._remarks.append(
                "Attention ran unfused here and held all its scores. A GPU's fused kernel would "
                "hold less."
            )
        at = AtPeak(
            phase=phase,
            fqn=fqn,
            parts={part: parts[part] for part in get_args(Part) if parts[part]},
            optimizer=options.optimizer if options.backward else None,
            remarks=tuple(self._remarks),
        )
        return Peak(
            bytes=parts.total(),
            at=at,
            in_passes=in_passes,
            in_update=update.total(),
            kept=kept,
            highs={place: size + always.total() for place, size in memory.highs.items()},
        )

    def _weights(self) -> list[Tensor]:
        return list({id(tensor): tensor for _, _, tensor in self._step.tree.tensors()}.values())

    def _has_buckets(self) -> bool:
        """DDP keeps a second copy of the gradients, in which it reduces them."""
        ddps = filter(is_ddp, self._step.tree.wrappers)
        return any(not ddp.gradient_as_bucket_view for ddp in ddps)

    def _roots(self, output: Any) -> tuple[list[Tensor], bool]:
        """What the loss is made from, and whether that is a language model's logits."""
        own = [tensor for tensor in all_tensors(loss_in(output)) if tensor.requires_grad]
        roots = own or [tensor for tensor in all_tensors(output) if tensor.requires_grad]
        if scalars := list(filter(_is_scalar, roots)):
            return scalars, False  # as in `return logits, loss`
        logits = None if own else self._logits(roots)
        return (roots, False) if logits is None else ([logits], True)

    def _loss(self, output: Any) -> Tensor | None:
        roots, are_logits = self._roots(output)
        if are_logits:
            self._remarks.append("The model returned no loss, so a cross-entropy was added.")
            flat = roots[0].float().flatten(0, -2)
            return F.cross_entropy(flat, flat.new_zeros(len(flat), dtype=torch.int64))
        return _AnyLoss.apply(*roots) if roots else None  # type: ignore[no-untyped-call]

    def _logits(self, outputs: list[Tensor]) -> Tensor | None:
        """The output with a score for each row of the largest embedding, if ids went in."""
        embeddings = (m for m in self._step.tree.modules if "Embedding" in type_name(m))
        tables = (t for module in embeddings for t in own_tensors(module) if t.dim() == 2)
        vocabulary = max(map(len, tables), default=None)
        if all(tensor.is_floating_point() for tensor in self._given):
            return None
        dense = (tensor for tensor in outputs if not tensor.is_nested and tensor.dim() > 1)
        return next((tensor for tensor in dense if tensor.shape[-1] == vocabulary), None)

    def _must_keep(self, loss: Tensor | None) -> bool:
        """Freeing a part of the graph that the model holds would break its next backward pass."""
        nodes = nodes_between(all_tensors(loss))
        if older := any(private.sequence_number(node) < self._first_node for node in nodes):
            self._remarks.append(
                "The model holds part of a graph, so backward freed nothing and the peak is high."
            )
        return older


class _AnyLoss(torch.autograd.Function):
    """Gives each output a gradient. For the largest it takes what the usual losses take.

    A squared error holds the output and four tensors of its size, and a cross-entropy fewer.
    """

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        ctx.blanks = [_blank(output) for output in outputs]
        ctx.held = dense_parts(max(outputs, key=lambda output: output.numel()).detach())
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        ctx.held += [torch.empty_like(part) for part in ctx.held * 3]
        gradients = tuple(blank() for blank in ctx.blanks)
        ctx.held = []
        return gradients


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0


def _blank(output: Tensor) -> Callable[[], Tensor]:
    if is_dense(output) and type(output) in (Tensor, private.FakeTensor):
        return partial(torch.ones, output.shape, dtype=output.dtype, device=output.device)
    return output.detach().clone  # sharded, sparse or ragged: only the tensor says how


def _one_by_one(sizes: list[int]) -> int:
    """On a CPU, Adam makes two temporaries for a weight while it still has one of the last."""
    return max((last + 2 * size for last, size in pairwise([0, *sizes])), default=0)


def _cached(output: Any) -> Iterator[Tensor]:
    """The tensors of a returned key-value cache."""
    named = output.items() if isinstance(output, Mapping) else ()
    members = ((type(each).__name__, each) for each in output) if type(output) is tuple else named
    for name, member in members:
        if _CACHE.search(str(name).lower()):
            yield from all_tensors(member)
