"""The targets of a loss over tokens, beside the ids that the model embedded."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from modinspect.facts.data import Tokens
from modinspect.runtime.collectors.feeds import RECURRENT
from modinspect.runtime.collectors.losses import OVER_CLASSES, operands
from modinspect.runtime.events import FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.feeding.sequences import Batch, measure
from modinspect.runtime.libraries import is_causal
from modinspect.runtime.model.autograd_graph import inputs_of, kind, moves_behind, producer
from modinspect.runtime.private.watching import slice_start
from modinspect.runtime.recording.drivers.data_parallel import SCATTER
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import AfterBackward, ModelCalled
from modinspect.runtime.watching.fingerprints import on_host
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.readings import has_values

_LOSSES, _MOST_IDS, _EMBEDDINGS = 16, 1 << 18, 6
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
_BLOCKED = -1e3  # and below, in a mask that is added


class _Forward:
    """What has happened since the last backward pass, or the last loss."""

    def __init__(self) -> None:
        self.ids: list[Tensor] = []
        self.tables: Counter[int] = Counter()
        self.mask: Tensor | None = None
        self.ends: tuple[int, ...] = ()
        self.corner: Tensor | None = None  # of the last attention: where it is blocked
        self.recurrences = 0
        self.share = 1.0  # of the batch, that was embedded on the device which is watched
        self.is_causal = self.is_moved = self.is_scored = False


class _Sequences(LoopCollector):
    def start(self) -> None:
        self.losses: list[tuple[Batch, _Forward, Tensor]] = []
        self._now = _Forward()

    @on(ModelCalled)
    def called(self, event: ModelCalled) -> None:
        module, mask = self.bus.module_of(event.use.frame), event.kwargs.get("attention_mask")
        if self._is_on() and (config := vars(module).get("config")) is not None:
            now, ends = self._begun(), getattr(config, "__dict__", {}).get("eos_token_id")
            now.is_causal |= is_causal(module)
            now.ends = (ends,) if isinstance(ends, int) else tuple(ends or ())
        if self._is_on() and isinstance(mask, Tensor) and _is_small(mask):
            self._begun().mask = mask.detach() != 0

    @on(FunctionRan, SCATTER)
    def scattered(self, ran: FunctionRan) -> None:
        if (use := self.loop.uses.running()) and use.with_grad and len(ran.args[0]):
            self._begun().share = len(ran.result[0]) / len(ran.args[0])

    @on(FunctionRan, "embedding")
    def embedded(self, ran: FunctionRan) -> None:
        if self._is_on() and len(ran.args) > 1 and not ran.args[0].is_floating_point():
            now, (ids, table) = self._begun(), ran.args[:2]
            if len(table) > 3:  # the others tell segments apart
                now.tables[id(table)] += 1
                if ids.dim() == 2 and _is_small(ids) and len(now.ids) < _EMBEDDINGS:
                    now.ids.append(ids.clone())

    @on(FunctionRan, *RECURRENT)
    def recurred(self, ran: FunctionRan) -> None:
        is_packed = len(ran.args) > 3 and isinstance(ran.args[3], list)
        if self._now.ids and len(ran.args) == 9 and not ran.args[8 if is_packed else 7]:
            self._now.recurrences += 1

    @on(FunctionRan, *_ATTENTION, "softmax")
    def attended(self, ran: FunctionRan) -> None:
        now = self._now
        if not now.ids or now.is_causal or now.is_scored:
            return
        now.is_causal = ran.kwargs.get("is_causal") is True
        given = ran.args[3:4] if ran.name == _ATTENTION[0] else ()
        mask = (
            ran.result if ran.name == "softmax" else ran.kwargs.get("attn_mask", *given or [None])
        )
        if not isinstance(mask, Tensor) or not has_values(mask):
            return
        if mask.dim() > 1 and mask.size(-1) == mask.size(-2) >= 3:
            corner = mask.detach()[..., :3, :3]
            is_added = corner.is_floating_point() and ran.name != "softmax"
            now.corner = corner < _BLOCKED if is_added else corner == 0

    @on(FunctionRan, "cat", "concat", "pad", "roll", "__setitem__")
    def moved(self, ran: FunctionRan) -> None:
        """A model may put something before the embeddings, and so do the shifting itself."""
        if self._now.ids and ran.args:
            first = ran.args[0][-1] if isinstance(ran.args[0], list | tuple) else ran.args[0]
            result = first if ran.result is None else ran.result
            if has_values(result) and result.dim() == first.dim() == 3:
                is_along = result.is_floating_point() and result.size(-1) == first.size(-1)
                self._now.is_moved |= is_along

    @on(FunctionRan, *OVER_CLASSES)
    def scored(self, ran: FunctionRan) -> None:
        logits, targets = operands(ran)
        if not self._is_on() or targets is None or not logits.requires_grad:
            return
        if _is_small(targets) and not targets.is_floating_point():
            batch = Batch(
                place=stack.user_place(),
                ignored=ran.kwargs.get("ignore_index", -100),
                is_masked_here=ran.kwargs.get("reduction") != "none"
                and ran.kwargs.get("weight") is None,
                start=_first_position(logits.grad_fn),
            )
            self._keep(batch, targets)

    @on(FunctionRan, "gather")
    def picked(self, ran: FunctionRan) -> None:
        """A loss written by hand picks each target's entry from a log_softmax."""
        if not (self._now.ids and self._is_on() and ran.args and ran.result.shape[2:] == (1,)):
            return
        node, targets = ran.args[0].grad_fn, ran.kwargs.get("index", ran.args[-1])
        if kind(node) == "Neg":
            node = next(inputs_of(node))
        if kind(producer(node)) == "LogSoftmax" and _is_small(targets):
            batch = Batch(
                place=stack.user_place(),
                ignored=0,  # gather takes no -100, so such code puts 0 in its place
                is_masked_here=False,
                start=_first_position(node),
                is_by_hand=True,
            )
            self._keep(batch, targets)

    @on(AfterBackward)
    def passed(self, event: AfterBackward) -> None:
        self._now = _Forward()

    def _keep(self, batch: Batch, targets: Tensor) -> None:
        now = self._now
        now.is_scored = True
        if now.share < 1 and not self.loop.uses.running():
            targets = targets[: round(len(targets) * now.share)]
        self.losses.append((batch, now, targets.clone()))

    def _is_on(self) -> bool:
        is_training = torch.is_grad_enabled() and self.loop.running_pass is None
        return is_training and len(self.losses) < _LOSSES

    def _begun(self) -> _Forward:
        if self._now.is_scored:
            self._now = _Forward()
        return self._now


@from_loop
def tokens(seen: _Sequences) -> tuple[Tokens, ...]:
    held = [t for _, f, y in seen.losses for t in (y, f.mask, f.corner, *f.ids) if t is not None]
    arrays: dict[int, Any] = {
        id(t): each.numpy() for t, each in zip(held, on_host(held), strict=True)
    }
    found = []
    for batch, forward, targets in seen.losses:
        # A decoder that goes step by step embeds again and again.
        ids = forward.ids if max(forward.tables.values(), default=0) <= 2 else []
        # With more recurrences than inputs, one may decode what another has summed up.
        is_recurrent = 0 < forward.recurrences <= len(ids)
        mask = arrays.get(id(forward.mask))
        batch = batch._replace(
            ids=[arrays[id(each)] for each in reversed(ids)],
            mask=mask if mask is None else mask[: round(len(mask) * forward.share)],
            corner=arrays.get(id(forward.corner)),
            ends=forward.ends,
            is_causal=forward.is_causal or is_recurrent,
            is_moved=forward.is_moved,
        )
        measured = measure(batch, arrays[id(targets)])
        if measured.offsets or not batch.is_by_hand:
            found.append(measured)
    return tuple(found)


def _is_small(tensor: Tensor) -> bool:
    return has_values(tensor) and 0 < tensor.numel() <= _MOST_IDS


def _first_position(logits: Any) -> int | None:
    """Where the slice begins that was taken behind this node, if one was."""
    nodes = list(moves_behind(logits))
    if kind(last := producer(logits)) == "LogSoftmax":
        nodes += moves_behind(next(inputs_of(last), None))
    return max((slice_start(node) for node in nodes if kind(node) == "Slice"), default=None)
