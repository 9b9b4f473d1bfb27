"""Noting what a rank does, in terms that can be compared with another's."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from modinspect.errors import causes
from modinspect.report.inventory import Entry
from modinspect.report.ranks import Activity, Issued
from modinspect.runtime.model.autograd_graph import leaves_of, nodes_between
from modinspect.runtime.model.nested import all_tensors, dtype_name
from modinspect.runtime.model.parallel import stand_ins
from modinspect.runtime.model.tree import Tree, type_name
from modinspect.runtime.private import distributed as private
from modinspect.runtime.recording.collectives import Request
from modinspect.runtime.recording.recorder import Frame, Listener
from modinspect.runtime.step import Step
from modinspect.text import shape_text


class Deadlock(RuntimeError):
    """Raised inside the model, in place of a collective that would never end."""


class ActivityLog(Listener):
    """Notes one step, or the work between two. Another thread may read it meanwhile."""

    def __init__(self, step: Step | None = None) -> None:
        self.step = step
        self.collectives: list[Issued] = []
        self.blocked = False
        self._parameters: dict[str, str] = {}
        self._names: dict[int, str] = {}
        self._trained: tuple[str, ...] | None = None
        if step is not None:
            self._note_parameters(step.tree)
            step.recorder.listeners.append(self)

    def issued(self, request: Request) -> None:
        frame = self.step and self.step.recorder.current()
        self.collectives.append(Issued(request.name, request.bytes, frame.fqn if frame else None))
        if not self._parameters and (ddp := private.issuer(private.is_ddp)) is not None:
            # Its constructor fails on ranks that differ, and names no parameter.
            self._note_parameters(Tree(ddp))

    def listed(self, entries: Iterable[Entry]) -> None:
        """Note the parameters of a model that is only counted, and so has no step."""
        if self.step is None:
            weights = (entry for entry in entries if entry.kind == "parameter")
            self._parameters = {e.name: _describe(e.shape, e.dtype, e.trainable) for e in weights}

    def exited(self, frame: Frame, output: Any) -> None:
        """Read from the graph: a backward pass that is cut short leaves no gradients to go by."""
        if self.step is None or frame.id != 0 or (output is None and sys.exception()):
            return
        own = stand_ins(self.step.tree)
        leaves = leaves_of(nodes_between(all_tensors(output)))
        reached = {id(own.get(id(leaf), leaf)) for leaf in leaves}
        if self.step.fake_mode is not None:
            self._note_parameters(self.step.tree, own)
        self._trained = tuple(name for key, name in self._names.items() if key in reached)

    def activity(self, error: str | None = None) -> Activity:
        frames = list(self.step.recorder.frames) if self.step else []
        blocked = self.blocked
        if self.step is not None and self.step.exception is not None:
            blocked = any(isinstance(each, Deadlock) for each in causes(self.step.exception))
            error = self.step.error
        return Activity(
            root=type_name(self.step.tree.modules[0]) if self.step else "",
            parameters=self._parameters,
            calls=tuple(frame.fqn for frame in frames if not frame.recompute),
            trained=self._trained,
            collectives=tuple(self.collectives),
            blocked=blocked,
            error=None if blocked else error,
        )

    def _note_parameters(self, tree: Tree, own: dict[int, Tensor] | None = None) -> None:
        self._names = {}
        for name, kind, held in tree.tensors():
            tensor = own.get(id(held), held) if own else held
            if kind == "parameter" and self._names.setdefault(id(tensor), name) == name:
                shape = None if is_lazy(tensor) else tuple(tensor.shape)
                described = _describe(shape, dtype_name(tensor.dtype), tensor.requires_grad)
                self._parameters[name] = described


def _describe(shape: tuple[int, ...] | None, dtype: str | None, trainable: bool | None) -> str:
    size = "lazy" if shape is None else shape_text(shape)
    return f"{size} {dtype}" + (" and frozen" if trainable is False else "")
