"""The first loss or gradient of a loop that is NaN or infinite, and where that began.

By then it is too late to look. So the range of each risky function's result is noted as it runs,
and stays on its device unless something goes wrong.
"""

from collections import deque
from functools import partial
from math import inf, isfinite, isnan
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from modinspect.facts import Place
from modinspect.facts.losses import NonFiniteLoss
from modinspect.runtime import private
from modinspect.runtime.collectors.non_finite import is_finite
from modinspect.runtime.events import BeforeBackward, FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.autograd_graph import node_of, nodes_between
from modinspect.runtime.model.nested import all_tensors, tensors_among
from modinspect.runtime.recording.recorder import Frame
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import (
    AfterBackward,
    BeforeUpdate,
    ModelCalled,
    ModelReturned,
    UpdatedByHand,
)
from modinspect.runtime.watching.fingerprints import are_finite, on_host, ranges, seem_finite
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.parameters import gradients_of
from modinspect.runtime.watching.readings import has_values

# These may well give an infinity that does no harm, as under a mask.
_NAN_ONLY = ("softmax", "log_softmax", "logsumexp", "multi_head_attention_forward", "")
_RISKY = (
    *("log", "log2", "log10", "log1p", "logit", "exp", "sqrt", "rsqrt", "pow", "__rpow__"),
    *("div", "div_", "true_divide", "__rdiv__", "reciprocal", "acos", "asin", "atanh", "atan2"),
    *("mean", "std", "var", "norm", "cdist", "normalize", "logdet", "kl_div", *_NAN_ONLY[:-1]),
    *(name for name in dir(torch.nn.functional) if name.endswith("_loss") or "entropy" in name),
)
_MOST_SUSPECTS = 4096
_MOST_OVERFLOWS = 32  # halving from 65,536 has long passed any scale that could be at fault

_Found = tuple[NonFiniteLoss, Frame | None]  # with the call in which it began


class _Suspect(NamedTuple):
    ends: tuple[Tensor, Tensor]  # the least and the largest of its values
    origin: Any
    function: str
    frame: Frame | None
    place: Place | None
    node: int | None  # the number of its autograd node

    def is_bad(self, least: float, largest: float) -> bool:
        if self.function in _NAN_ONLY and self.origin != "backward":
            return isnan(largest) or largest == inf
        return not (isfinite(least) and isfinite(largest))


class _Values(LoopCollector):
    def start(self) -> None:
        self.first: _Found | None = None
        self.applied: _Found | None = None
        self.bad_losses = self.bad_passes = 0
        self._waiting: _Found | None = None  # for a step to apply it
        self._in_loss: _Found | None = None
        self._suspects: deque[_Suspect] = deque(maxlen=_MOST_SUSPECTS)

    @on(ModelCalled)
    def called(self, event: ModelCalled) -> None:
        for tensor in all_tensors((event.args, event.kwargs)) if event.use.with_grad else ():
            self._note(tensor, "input", "", event.use.frame, event.use.place)

    @on(ModelReturned)
    def returned(self, event: ModelReturned) -> None:
        for tensor in all_tensors(event.output)[:1] if event.use.with_grad else ():
            self._note(tensor, "model", "", event.use.frame, event.use.place)

    @on(FunctionRan, *_RISKY)
    def ran(self, ran: FunctionRan) -> None:
        use = self.loop.uses.running()
        if self.applied or (use and not use.with_grad):
            return
        frame, place = self.recorder.open_frame() if use else None, stack.user_place()
        for tensor in tensors_among(ran.result)[:1]:
            if self._note(tensor, "function", ran.name, frame, place) and node_of(tensor):
                hook = partial(self._passed_on, ran.name, frame, place)
                node_of(tensor).register_hook(self.guarded(hook))

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        if self._waiting and not self.loop.ledger.any_waiting():
            self._waiting = None  # a GradScaler, or the script, has dropped those gradients
        self._in_loss = None
        losses = [r for r in event.roots if r.numel() == 1 and not private.is_inside_transform(r)]
        if not self.applied and (bad := [loss for loss in losses if not is_finite(loss)]):
            nodes = {None, *map(private.sequence_number, nodes_between(bad))}
            self._in_loss = self._found("loss", bad, [s for s in self._suspects if s.node in nodes])
            self.bad_losses += 1
        self._suspects.clear()

    @on(AfterBackward)
    def passed(self, event: AfterBackward) -> None:
        gradients = gradients_of(entry.tensor for entry in event.reached)
        found = self._in_loss
        if not (found or self.applied or seem_finite(gradients)):
            found = self._found("gradient", gradients, list(self._suspects))
        self._suspects.clear()
        self.bad_passes += found is not None
        self.first, self._waiting = self.first or found, self._waiting or found

    @on(BeforeUpdate)
    def updating(self, event: BeforeUpdate) -> None:
        """The script may have cleared or mended the gradients."""
        if self._waiting and event.outcome in ("gradients", "zeros"):
            gradients = gradients_of(event.tracked.tensors())
            if self._waiting[0].of == "loss" or not seem_finite(gradients):
                self.applied = self.applied or self._waiting

    @on(UpdatedByHand)
    def updated(self, event: UpdatedByHand) -> None:
        self.applied = self.applied or self._waiting

    def _note(self, tensor: Tensor, origin: str, name: str, frame: Any, place: Any) -> bool:
        is_real = type(tensor) is Tensor and tensor.is_floating_point() and tensor.itemsize > 1
        if not (is_real and has_values(tensor) and tensor.numel()):
            return False
        node = private.sequence_number(node_of(tensor)) if node_of(tensor) else None
        self._suspects.append(_Suspect(tensor.detach().aminmax(), origin, name, frame, place, node))
        return True

    def _passed_on(self, name: str, frame: Any, place: Any, passed: Any, given: Any) -> None:
        for gradient in tensors_among(*passed) if self.loop.running_pass else ():
            self._note(gradient, "backward", name, frame, place)

    def _found(self, of: Any, bad: list[Tensor], suspects: list[_Suspect]) -> _Found:
        has_nan = any(isnan(end) for ends in ranges(bad) for end in ends)
        value: Any = "NaN" if has_nan else "infinite"
        step, place = self.loop.steps.taken + 1, self.loop.backward_at
        found = NonFiniteLoss(value=value, of=of, step=step, applied=True, origin=None, place=place)
        if not are_finite(entry.tensor for entry in self.loop.ledger.entries.values()):
            return replace(found, origin="weight"), None
        read = zip(suspects, on_host(torch.stack(each.ends) for each in suspects), strict=True)
        if (first := next((s for s, ends in read if s.is_bad(*ends.tolist())), None)) is None:
            return found, None
        found = replace(found, origin=first.origin, function=first.function)
        return replace(found, place=first.place or place), first.frame


@from_loop
def non_finite_loss(values: _Values) -> NonFiniteLoss | None:
    loop, steps = values.loop, values.loop.steps
    loop.require_backward()
    is_finding_scale = 0 < steps.overflows < _MOST_OVERFLOWS and values.bad_losses < steps.passes
    updated = loop.optimizers.stepping() or steps.by_hand
    always = values.bad_passes == steps.passes and not (is_finding_scale or updated)
    if not (seen := values.applied or (values.first if always else None)):
        return None
    found, frame = replace(seen[0], applied=values.applied is not None), seen[1]
    if frame is None:
        return found
    model = loop.home_of(frame.lineage()[-1].source)
    return replace(found, model=loop.titles[model], fqn=model.tree.names.get(frame.source, [""])[0])
