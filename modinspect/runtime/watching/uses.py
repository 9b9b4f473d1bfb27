"""The script's calls of its models, and the call tree that is kept for each model."""

import weakref
from collections.abc import Iterable
from threading import get_ident
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from modinspect.facts import Place
from modinspect.report.calls import Call
from modinspect.report.trace import Run, Trace
from modinspect.runtime.model.autograd_graph import node_of
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.private.operators import view_base
from modinspect.runtime.recording.recorder import Frame, Recorder
from modinspect.runtime.recording.stats import CallValues
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.batches import Batch, DirectCalls, batch_of, best_of
from modinspect.runtime.watching.models import Model

# Calls are forgotten beyond the first number if no backward pass can still need them, and beyond
# the second in any case.
_FRAMES_KEPT = 5_000, 300_000


class Use:
    """A call of a model, or of a part of it, from outside every model."""

    def __init__(self, model: Model, frame: Frame, module: nn.Module, place: Place | None) -> None:
        self.model, self.frame, self.place = model, frame, place
        self.is_whole = module is model.root
        self.frames: list[Frame] = []
        self.with_grad = torch.is_grad_enabled()
        self.training: bool = getattr(model.root, "training", False)
        self.batch: Batch | None = None
        self.mark: weakref.ref[Mark] | None = None

    @property
    def graph_is_alive(self) -> bool:
        return self.mark is not None and self.mark() is not None


class Mark:
    """Held only by the autograd nodes of a use's outputs, so it lives as long as their graph."""

    def __init__(self, use: Use) -> None:
        self.use = use


class Uses:
    """Keeps the recent uses. Each node that a use returns has a Mark in its metadata."""

    def __init__(self, recorder: Recorder, *, stats: bool) -> None:
        self._recorder = recorder
        self._values = CallValues(recorder).__enter__() if stats else None
        self._open: dict[int, Use] = {}  # by thread
        self._recent: list[Use] = []
        self._key = object()
        self.direct = DirectCalls()

    def running(self) -> Use | None:
        return self._open.get(get_ident())

    def begin(self, model: Model, frame: Frame, module: nn.Module, given: Inputs) -> Use:
        use = Use(model, frame, module, _place_of_call(model, module))
        self._open[get_ident()] = use
        self._recent.append(use)
        model.used_with_grad |= use.with_grad
        if not (model.has_backward or frame.recompute) and (use.with_grad or not model.batch):
            use.batch = batch_of(model.root, module, given, self.direct)
        return use

    def end(self, use: Use, output: Any) -> None:
        del self._open[get_ident()]
        mark = Mark(use)
        use.mark = weakref.ref(mark)
        for tensor in all_tensors(output):
            # A view that is then changed in place loses its node, and its base's stays.
            for node in (node_of(tensor), node_of(view_base(tensor))):
                if node is not None:
                    node.metadata.setdefault(self._key, []).append(mark)
        if use.model.batch is None and use.batch is not None:
            use.model.batch = best_of(use.model.root, [use.batch])
        del mark
        if not use.graph_is_alive:
            use.batch = None

    def behind(self, nodes: Iterable[Any]) -> list[Use]:
        marks = (mark for node in nodes for mark in node.metadata.get(self._key, ()))
        return list(dict.fromkeys(mark.use for mark in marks))

    def keep_traces(self, trained: list[Use], backward: list[Frame | None]) -> None:
        """After a backward pass through these uses, whose nodes belonged to these calls."""
        for model in dict.fromkeys(use.model for use in trained if not use.model.has_backward):
            own = [use for use in trained if use.model is model]
            model.called_at = own[0].place
            parts = [use for use in self._recent if use.model is model and not use.is_whole]
            # A part that ran beside them may have no path to the loss, as a frozen one has not.
            beside = {use.frame.source: use for use in parts if use.training == own[0].training}
            reached = {use.frame.source for use in own}
            shown = {*own, *(use for source, use in beside.items() if source not in reached)}
            if uses := [use for use in self._recent if use in shown]:
                model.trace = self._trace(model, uses, backward)
            batches = [use.batch for use in own if use.batch is not None]
            model.batch = best_of(model.root, batches) or model.batch
        self.forget(force=False)

    def keep_unseen(self, model: Model, place: Place | None) -> None:
        """For a model that was trained without any call of a module."""
        run = Run(
            mode="train" if model.root.training else "eval", backward=True, fake=False, guess=None
        )
        model.trace = Trace(calls=(_unseen_root(model, 0),), backward=(0,), run=run)
        model.used_with_grad, model.called_at = True, place
        model.called.add(id(model.root))

    def keep_failure(self, failed: Frame, cause: str, backward: list[Frame | None]) -> Model | None:
        """Show the use that holds this call, and return its model."""
        use = next((use for use in reversed(self._recent) if failed in use.frames), None)
        if use is not None:
            failed.error = cause
            use.model.trace = self._trace(use.model, [use], backward)
        return use.model if use else None

    def tidy(self) -> None:
        """Call between uses. A script that only infers would otherwise fill the memory."""
        few, most = _FRAMES_KEPT
        count = len(self._recorder.frames)
        if count > few:
            self.forget(force=count > most)

    def forget(self, *, force: bool) -> None:
        """Free the recorder's frames, unless a model's first backward pass may be still to come."""
        waiting = (use for use in reversed(self._recent) if not use.model.has_backward)
        if not force and (self._open or any(use.graph_is_alive for use in waiting)):
            return
        for model in dict.fromkeys(use.model for use in self._recent if use.model.trace is None):
            model.trace = self._trace(
                model, _first_round([u for u in self._recent if u.model is model])
            )
        for use in self._recent:
            use.frames, use.batch = [], None
        self._recent.clear()
        self._recorder.clear()
        if self._values is not None:  # it knows calls by their numbers, which start again
            self._values.__exit__()
            self._values = CallValues(self._recorder).__enter__()

    def close(self) -> None:
        try:
            self.forget(force=True)
        finally:
            if self._values is not None:
                self._values.__exit__()

    def _trace(
        self, model: Model, uses: list[Use], backward: list[Frame | None] | None = None
    ) -> Trace:
        calls = [frame.call() for use in uses for frame in use.frames]
        measured = self._values.added_to(calls) if self._values else calls
        return trace_of(model, uses, measured, backward or [])


def _place_of_call(model: Model, module: nn.Module) -> Place | None:
    """For a part, the line that called the model's method, and not the line inside that."""
    inside = None
    if module is not model.root:
        methods = {name for base in type(model.root).__mro__ for name in vars(base)}
        for frame in stack.frames():
            code = frame.f_code
            if code.co_name in methods and code.co_qualname.startswith(f"{model.type}."):
                inside = frame
    return stack.user_place(inside and inside.f_back) or stack.user_place()


def _first_round(uses: list[Use]) -> list[Use]:
    """The first use or, if the model runs in parts, those until a part comes again."""
    first: dict[int, Use] = {}
    for use in uses:
        if use.frame.source in first or (first and (use.is_whole or uses[0].is_whole)):
            break
        first[use.frame.source] = use
    return list(first.values())


def _unseen_root(model: Model, number: int) -> Call:
    return replace(Frame(number, None, "", model.type, id(model.root), False).call(), inferred=True)


def trace_of(
    model: Model, uses: list[Use], recorded: Iterable[Call], backward: list[Frame | None]
) -> Trace:
    """The `recorded` calls of these uses, numbered anew and named from the model's root."""
    by_number = {call.id: call for call in recorded}
    calls: list[Call] = []
    ids: dict[Frame | None, int] = {}
    unseen_root: int | None = None
    for use in uses:
        if not use.is_whole and unseen_root is None:
            unseen_root = len(calls)
            calls.append(_unseen_root(model, unseen_root))
        outside = None if use.is_whole else unseen_root
        for frame in use.frames:
            ids[frame] = len(calls)
            names = model.tree.names.get(frame.source) or [frame.fqn or f"<{frame.type}>"]
            parent = ids.get(frame.parent, outside)
            calls.append(replace(by_number[frame.id], id=len(calls), parent=parent, fqn=names[0]))
    order: dict[int, None] = {}
    for owner in backward:
        fresh, number = [], ids.get(owner)
        while number is not None and number not in order:
            fresh.append(number)
            number = calls[number].parent
        order |= dict.fromkeys(reversed(fresh))
    mode = "train" if uses[0].training else "eval"
    run = Run(mode=mode, backward=bool(backward), fake=False, guess=None)
    return Trace(calls=tuple(calls), backward=tuple(order), run=run)
