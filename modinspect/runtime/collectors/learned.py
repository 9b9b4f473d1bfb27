"""Which tensors without a graph were computed from trainable ones, and where they lost it."""

import weakref
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from modinspect.facts import Place
from modinspect.runtime import private
from modinspect.runtime.events import FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.autograd_graph import inputs_of, kind, node_of
from modinspect.runtime.model.nested import all_tensors, tensors_among
from modinspect.runtime.probes.dataflow import as_operator
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import BeforeUpdate, ModelReturned
from modinspect.runtime.watching.loop import LoopCollector

Value = TypeVar("Value")


class Tags(Generic[Value]):
    """A value for each of some tensors, while they live. It is quicker than torch's weak dict."""

    def __init__(self) -> None:
        self.by_id: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._most = 1024

    def get(self, tensor: object) -> Value | None:
        found = self.by_id.get(id(tensor))
        return found[1] if found and found[0]() is tensor else None

    def set(self, tensor: Tensor, value: Value) -> None:
        self.by_id[id(tensor)] = weakref.ref(tensor), value
        if len(self.by_id) > self._most:
            self.by_id = {key: each for key, each in self.by_id.items() if each[0]() is not None}
            self._most = 1024 + 2 * len(self.by_id)


class Origin:
    """Stands for an autograd node, without keeping its graph alive."""

    is_in_loss = False


class Cut(NamedTuple):
    by: str
    place: Place | None
    origins: tuple[Origin, ...] = ()  # of the number that was cut off
    is_trained: bool = True  # False for a teacher's output, or that of any model that only scores


class Learned(LoopCollector):
    def start(self) -> None:
        self.cuts: Tags[Cut] = Tags()
        self._held: set[int] | None = None

    def is_learned(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or self.cuts.get(tensor) is not None

    def cut_of(self, tensor: Tensor, by: str) -> Cut | None:
        """If `by` makes something without a graph from this tensor."""
        if (earlier := self.cuts.get(tensor)) or not tensor.requires_grad:
            return earlier
        node = node_of(tensor)
        origins: tuple[Origin, ...] = ()
        if node is not None and (tensor.numel() == 1 or tensor.dim() == 1):
            # A straight-through estimator cuts off a difference, as in `(hard - soft).detach()`.
            nodes = [node, *(inputs_of(node) if kind(node) in ("Sub", "Rsub") else ())]
            origins = tuple(each.metadata.setdefault(Origin, Origin()) for each in nodes)
        is_trained = node is not None or self._is_held(tensor)
        return Cut(
            by if torch.is_grad_enabled() else "no_grad", stack.user_place(), origins, is_trained
        )

    @on(FunctionRan)
    def ran(self, ran: FunctionRan) -> None:
        result = ran.args[0] if ran.name == "__setitem__" else ran.result
        if isinstance(result, Tensor):
            if result.requires_grad and ran.name != "tensor":
                return
        elif not isinstance(result, tuple):
            return
        use = self.loop.uses.running()
        if (use and not use.with_grad) or private.in_backward():
            return
        outputs = [each for each in tensors_among(result) if node_of(each) is None]
        inputs = tensors_among(*ran.args, *ran.kwargs.values()) if outputs else []
        cuts = [
            cut for t in inputs[: as_operator(ran.name)[1]] if (cut := self.cut_of(t, ran.name))
        ]
        if cuts:
            cut = max(cuts, key=lambda each: each.is_trained)
            if "sub" in ran.name:
                cut = cut._replace(origins=tuple(o for each in cuts for o in each.origins)[:4])
            for tensor in outputs:
                self.cuts.set(tensor, cut)

    @on(FunctionRan, "autograd grad")
    def differentiated(self, ran: FunctionRan) -> None:
        for gradient in tensors_among(*ran.result):
            if not gradient.requires_grad and not ran.kwargs.get("create_graph"):
                self.cuts.set(gradient, Cut("autograd.grad", stack.user_place()))

    @on(ModelReturned)
    def returned(self, event: ModelReturned) -> None:
        use = event.use
        if not use.with_grad:
            weights = use.model.parameters().values()
            is_trained = any(each.requires_grad and self._is_held(each) for each in weights)
            for tensor in all_tensors(event.output):
                self.cuts.set(tensor, Cut("no_grad", use.place, is_trained=is_trained))

    @on(BeforeUpdate)
    def updating(self, event: BeforeUpdate) -> None:
        self._held = None

    def _is_held(self, tensor: Tensor) -> bool:
        if not self._held:
            self._held = self.loop.optimizers.held_now()
        return id(tensor) in self._held
