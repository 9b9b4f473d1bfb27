"""The values of each call's output, and of the gradient that reaches it. No tensor is kept."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from modinspect.report.calls import Call, CallStats
from modinspect.report.model import ModelReport
from modinspect.report.tensors import TensorRow
from modinspect.runtime import private
from modinspect.runtime.model.nested import is_inexact, named_tensors
from modinspect.runtime.model.storages import is_hollow
from modinspect.runtime.model.summaries import norm_of, summary_of
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.private.operators import view_base
from modinspect.runtime.recording.recorder import Frame, Listener, Recorder
from modinspect.tensors.values import Summary


class _Output:
    """One floating tensor that a call returned, with the gradients that came back to it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = weakref.ref(tensor), _version(tensor)
        self.values = summary_of(tensor)
        self.gradient: Summary | None = None
        self.gradient_of_base: Summary | None = None


class CallValues(Listener):
    """An observer of a recorder. It changes no value and no gradient.

    with CallValues(recorder) as values:
        ...  # forward and backward
    calls = values.added_to(recorder.calls())
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._outputs: defaultdict[int, list[_Output]] = defaultdict(list)
        self._latest: dict[int, _Output] = {}  # by id: a parent often returns what its child did
        self._hooks: list[RemovableHandle] = []

    def __enter__(self) -> "CallValues":
        self._recorder.listeners.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._recorder.listeners.remove(self)
        for hook in self._hooks:
            hook.remove()

    def exited(self, frame: Frame, output: Any) -> None:
        tensors = {id(tensor): tensor for _, tensor in named_tensors(output) if _has_values(tensor)}
        for key, tensor in tensors.items():
            known = self._latest.get(key)
            if known is None or known.tensor() is not tensor or known.version != _version(tensor):
                known = self._latest[key] = _Output(tensor)
                self._await_gradient(known, tensor, frame)
            self._outputs[frame.id].append(known)

    def added_to(self, calls: Iterable[Call]) -> tuple[Call, ...]:
        """The calls with their `stats`. They must be those that the recorder made meanwhile."""
        return tuple(replace(call, stats=self._stats(call.id)) for call in calls)

    def _stats(self, call: int) -> CallStats:
        outputs = self._outputs.get(call, [])
        gradients = [found for o in outputs if (found := o.gradient or o.gradient_of_base)]
        values = reduce(Summary.merged, (output.values for output in outputs), Summary())
        gradient = reduce(Summary.merged, gradients, Summary())
        return CallStats(
            output=values.stats() if outputs else None,
            gradient=gradient.stats() if gradients else None,
            output_elements=values.elements,
            gradient_elements=gradient.elements,
        )

    def _await_gradient(self, output: _Output, tensor: Tensor, frame: Frame) -> None:
        if not tensor.requires_grad:
            return
        self._hook(tensor, output, is_base=False)
        # A later in-place change of a view cuts its node out of the graph. Where the view only
        # reshapes what this call has made, the same gradient arrives at its base.
        base = view_base(tensor)
        if base is not None and base.grad_fn is not None and base.numel() == tensor.numel():
            maker = self._recorder.owner(base.grad_fn)
            if maker is not None and frame in maker.lineage():
                self._hook(base, output, is_base=True)

    def _hook(self, tensor: Tensor, output: _Output, *, is_base: bool) -> None:
        with private.unwatched(), torch.enable_grad():
            node, position, *_ = torch.autograd.graph.get_gradient_edge(tensor)

        def arrived(gradients: tuple[Tensor | None, ...]) -> None:
            try:
                if (gradient := gradients[position]) is None or not _has_values(gradient):
                    return
                if not is_base:
                    output.gradient = summary_of(gradient)
                elif output.gradient is None:
                    output.gradient_of_base = summary_of(gradient)
            except Exception as error:
                self._recorder.blame_observer(error)

        self._hooks.append(node.register_prehook(arrived))


def with_gradient_norms(report: ModelReport, tree: Tree) -> ModelReport:
    """Call while the model's gradients are those of the step.

    A tensor whose own values are not finite also gets its `stats`.
    """
    tensors = {name: tensor for name, _, tensor in tree.tensors() if tensor.is_leaf}

    def measured(row: TensorRow) -> TensorRow:
        tensor = tensors[row.name]
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not row.layout
        if is_plain and _has_values(tensor) and norm_of(tensor) is None:
            row = replace(row, stats=summary_of(tensor).stats())
        return row if tensor.grad is None else replace(row, grad_norm=norm_of(tensor.grad))

    rows = (measured(row) if row.name in tensors else row for row in report.tensors)
    return replace(report, tensors=tuple(rows))


def _version(tensor: Tensor) -> object:
    """An inference tensor keeps no count, so it never passes for unchanged."""
    return object() if tensor.is_inference() else private.version(tensor)


def _has_values(tensor: Tensor) -> bool:
    floating = is_inexact(tensor) or tensor.is_quantized
    return floating and not is_hollow(tensor) and not private.is_inside_transform(tensor)
