"""The most memory that a step holds at once, in a step of its own that frees what torch frees.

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
from modinspect.runtime.cost.allocations import Allocations
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.autograd_graph import nodes_between
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.model.storages import dense_parts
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


def measure_peak(loaded: Loaded, inputs: Inputs, options: Options) -> Peak:
    with Step(loaded, options) as step:
        followed = _FollowedStep(step, inputs)
        peak = None if step.error else followed.peak()
    if peak is None:
        raise StepFailed(step.error)
    return peak


class _FollowedStep:
    def __init__(self, step: Step, inputs: Inputs) -> None:
        self._step = step
        self._memory = memory = Allocations()
        self._remarks: list[str] = []
        prepared = step.prepare(inputs)
        given = all_tensors((prepared.args, prepared.kwargs))
        memory.hold(given, "inputs")
        memory.hold(self._weights(), "weights")
        with OperatorWatch(step.recorder, after=[memory.ran]):
            first_node = private.next_sequence_number()
            output = step.call(prepared)
            self._forward_ended = memory.now
            if not step.options.backward:
                memory.hold(_cached(output), "cache")
            elif step.error is None:
                loss = self._loss(output, given)
                del output
                step.backward({"loss": loss}, keep_graph=self._must_keep(loss, first_node))
        self._trained = [t for t in self._weights() if t.is_leaf and t.grad is not None]
        memory.hold((t.grad for t in self._trained if t.grad is not None), "gradients")

    def peak(self) -> Peak:
        memory, options = self._memory, self._step.options
        sizes = [sum(part.nbytes for part in dense_parts(t)) for t in self._trained]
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
        if "aten._safe_softmax" in memory.operators:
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
        return Peak(bytes=parts.total(), at=at, in_passes=in_passes)

    def _weights(self) -> list[Tensor]:
        return list({id(tensor): tensor for _, _, tensor in self._step.tree.tensors()}.values())

    def _has_buckets(self) -> bool:
        """DDP keeps a second copy of the gradients, in which it reduces them."""
        ddps = filter(is_ddp, self._step.tree.wrappers)
        return any(not ddp.gradient_as_bucket_view for ddp in ddps)

    def _loss(self, output: Any, given: list[Tensor]) -> Tensor | None:
        """The model's own, or a language model's cross-entropy, or one that holds nothing."""
        own = [tensor for tensor in all_tensors(loss_in(output)) if tensor.requires_grad]
        roots = own or [tensor for tensor in all_tensors(output) if tensor.requires_grad]
        if scalars := [root for root in roots if root.dim() == 0]:
            roots = scalars  # as in `return logits, loss`
        elif not own and (logits := self._logits(roots, given)) is not None:
            self._remarks.append("The model returned no loss, so a cross-entropy was added.")
            flat = logits.float().flatten(0, -2)
            return F.cross_entropy(flat, flat.new_zeros(len(flat), dtype=torch.int64))
        return _AnyLoss.apply(*roots) if roots else None  # type: ignore[no-untyped-call]

    def _logits(self, outputs: list[Tensor], given: list[Tensor]) -> Tensor | None:
        """The output with a score for each row of the largest embedding, if ids went in."""
        embeddings = (m for m in self._step.tree.modules if "Embedding" in type_name(m))
        tables = (t for module in embeddings for t in own_tensors(module) if t.dim() == 2)
        vocabulary = max(map(len, tables), default=None)
        if all(tensor.is_floating_point() for tensor in given):
            return None
        dense = (tensor for tensor in outputs if not tensor.is_nested and tensor.dim() > 1)
        return next((tensor for tensor in dense if tensor.shape[-1] == vocabulary), None)

    def _must_keep(self, loss: Tensor | None, first_node: int) -> bool:
        """Freeing a part of the graph that the model holds would break its next backward pass."""
        nodes = nodes_between(all_tensors(loss))
        if older := any(private.sequence_number(node) < first_node for node in nodes):
            self._remarks.append(
                "The model holds part of a graph, so backward freed nothing and the peak is high."
            )
        return older


class _AnyLoss(torch.autograd.Function):
    """Keeps no output alive, and gives each a gradient of its size, as every loss must."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        ctx.blanks = [_blank(output) for output in outputs]
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(blank() for blank in ctx.blanks)


def _blank(output: Tensor) -> Callable[[], Tensor]:
    dense = output.layout == torch.strided and not output.is_nested
    if dense and type(output) in (Tensor, private.FakeTensor):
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
