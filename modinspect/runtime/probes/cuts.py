"""Why a parameter that forward reads gets no gradient."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from modinspect.facts.gradients import Cause, Cut, CutOffLoss
from modinspect.runtime.model.nested import all_tensors, is_inexact
from modinspect.runtime.model.source import class_source, is_installed
from modinspect.runtime.probes.dataflow import Dataflow, Operation
from modinspect.runtime.recording.backward import loss_in, named_losses
from modinspect.runtime.recording.recorder import Frame

_Ending = tuple[Cause, Operation]
_SAMPLING_OPERATORS = 4  # between the start of a no_grad block and its draw
_REGIONS = ("no_grad", "sample", "checkpoint")


class CutFinder:
    """For each operation, the first cut on its way to the output, or else where its way ends.

    `loss`, `floats`, `scalars` and `side_losses` hold the operations that lead to such outputs.
    """

    def __init__(
        self,
        flow: Dataflow,
        modules: list[Any],
        *,
        loss: set[Operation],
        floats: set[Operation],
        scalars: set[Operation],
        side_losses: Collection[Operation] = (),
    ) -> None:
        self._flow, self._useful = flow, flow.useful
        kinds = {id(module): type(module) for module in modules}
        self._installed = {key for key, kind in kinds.items() if _is_third_party(kind)}
        self._in_loss, self._in_floats, self._in_scalars = loss, floats, scalars
        self._in_side_loss = set(side_losses)
        self._endings: dict[Operation, _Ending] = {}
        starts = _region_starts(flow.operations)
        for operation in reversed(flow.operations):
            cause, where = self._ending_of(operation)
            self._endings[operation] = cause, starts.get(where, where)
        weights = (each for each in flow.sources.values() if each.tensor.requires_grad)
        readers = (op for each in weights if each.tensor.dim() > 1 for op in each.readers)
        layers = (op for r in readers for op in (r.users if r.name == "aten.t" else [r]))
        self._trained_layers = {op for op in layers if self._endings[op][0] == "other"}

    @classmethod
    def of_output(cls, flow: Dataflow, output: Any, modules: list[Any]) -> "CutFinder":
        floats, loss = list(filter(is_inexact, all_tensors(output))), _loss(output)
        return cls(
            flow,
            modules,
            loss=flow.useful if loss is None else flow.leading_to([loss]),
            floats=flow.leading_to(floats),
            scalars=flow.leading_to(tensor for tensor in floats if not tensor.dim()),
            side_losses=flow.leading_to(_side_losses(output, modules)),
        )

    def ending(self, name: str, readers: list[Operation]) -> _Ending:
        """Why the parameter that these operations read gets no gradient, and where."""
        cause, where = self._endings[self._likeliest(readers)]
        if cause in ("discarded", "not-in-loss") and self._in_side_loss.intersection(readers):
            return "side-loss", where
        if cause == "discarded" and (call := self._partly_used_call(name, readers)):
            return "spare-output", Operation(0, "", call)
        if cause in ("number", "no_grad", "sample") and self._is_decision(where):
            return "decision", where
        if cause in ("no_grad", "sample") and (call := self._library_behind(where)):
            return "library", Operation(0, "", call)
        if cause == "not-in-loss":
            around = readers[-1].frame.lineage() if readers[-1].frame else []
            call = next((each for each in around if each.source in self._installed), None)
            return ("spare-output", Operation(0, "", call)) if call else (cause, where)
        return cause, where

    def makes_target(self, readers: Iterable[Operation]) -> bool:
        """Whether their result goes into no layer that trains, or only into its own adapter.

        A mask or a choice that is made from it does not count: no gradient could pass through that.
        """
        fed = self._trained_layers & self._flow.reached_from(*readers, past_choices=False)
        student = self._flow.reached_from(*self._trained_layers - fed)
        return not fed or (bool(student) and student.isdisjoint(fed))

    def _library_behind(self, cut: Operation) -> Frame | None:
        """The call that switched gradients off, if its code is an installed library's."""
        around = cut.frame.lineage() if cut.frame else []
        call = next((each for each in around if each not in self._flow.without_grad), None)
        return call if call and call.source in self._installed else None

    def _is_decision(self, cut: Operation) -> bool:
        """Whether the model returns a choice or a sample, as a policy does when it acts."""
        if cut not in self._in_floats:
            return True
        draws = [draw for draw in self._flow.draws if draw.index >= cut.index and draw.cut]
        return (
            bool(draws)
            and draws[0].index <= cut.index + _SAMPLING_OPERATORS
            and cut not in self._in_scalars
            and not any(op.tracked for op in self._flow.reached_from(draws[0]))
        )

    def _partly_used_call(self, name: str, readers: list[Operation]) -> Frame | None:
        """A call that returns what the parameter made, and of whose work something else is used."""
        around = readers[-1].frame.lineage() if readers[-1].frame else []
        reached = self._flow.reached_from(readers[-1])
        for call in around[:-1]:
            returns_it = not reached.isdisjoint(self._flow.returned.get(call, ()))
            if returns_it and call in self._useful_calls and name.startswith(f"{call.fqn}."):
                return call
        return None

    @cached_property
    def _useful_calls(self) -> set[Frame]:
        frames = {op.frame for op in self._useful if op.frame and op.tracked}
        return {call for frame in frames for call in frame.lineage()}

    def _ending_of(self, operation: Operation) -> _Ending:
        later = operation.users and self._endings[self._likeliest(operation.users)]
        if operation in self._useful:
            if operation.cut:
                return operation.cut, operation
            if later and later[0] not in ("discarded", "other"):
                return later
            return "other" if operation in self._in_loss else "not-in-loss", operation
        if operation.name == "aten._local_scalar_dense":
            return "number", operation
        return later or ("discarded", operation)

    def _likeliest(self, operations: list[Operation]) -> Operation:
        """Autograd itself detaches what it saves, so a detach that leads nowhere means nothing."""
        return max(
            operations,
            key=lambda op: (op in self._in_loss, op in self._useful, op.cut is None, op.index),
        )


def cut_off_loss(
    flow: Dataflow, output: Any, inputs: list[Tensor], readers: Mapping[str, list[Operation]]
) -> CutOffLoss | None:
    """A loss that trains nothing, beside other outputs whose gradients would hide that."""
    outputs = all_tensors(output)
    scalars = [tensor for tensor in outputs if is_inexact(tensor) and not tensor.dim()]
    others = [tensor for tensor in outputs if tensor.dim()]
    if not scalars or _loss(output) is not None:
        return None  # the backward pass starts from that loss alone, and finds the cut itself

    def trained_by(tensors: list[Tensor]) -> list[str]:
        passing = flow.passing_gradient_from(tensors)
        return [name for name, each in readers.items() if not passing.isdisjoint(each)]

    if trained_by(scalars + named_losses(output)):
        return None
    if not flow.passing_gradient_from(others).isdisjoint(flow.losses):
        return None  # the loss is returned for each sample, and the scalar is for a log
    behind_others = flow.leading_to(others)
    targets = [
        flow.sources[id(tensor)].readers
        for tensor in inputs
        if id(tensor) in flow.sources and behind_others.isdisjoint(flow.sources[id(tensor)].readers)
    ]
    for scalar in scalars:
        behind = flow.leading_to([scalar])
        cuts = (op for op in behind - behind_others if op.cut)
        cut = min(cuts, key=lambda operation: operation.index, default=None)
        names = [name for name in trained_by(others) if not behind.isdisjoint(readers[name])]
        named = scalar is loss_in(output) or scalar.requires_grad
        sure = named or not behind.isdisjoint(flow.losses)
        compared = any(not behind.isdisjoint(each) for each in targets)
        if cut and cut.cut and names and (sure or (compared and cut.cut != "number")):
            where = Cut(cause=cut.cut, fqn=cut.fqn, operator=cut.name, names=tuple(names))
            return CutOffLoss(cut=where, sure=sure)
    return None


def _is_third_party(kind: type) -> bool:
    """torch's layers never switch gradients off, and a saved graph may be anyone's code."""
    is_torchs = kind.__module__.startswith(("torch.", "modinspect."))
    return not is_torchs and is_installed(kind) and class_source(kind)[0] is not None


def _loss(output: object) -> Tensor | None:
    return next((tensor for tensor in all_tensors(loss_in(output)) if tensor.requires_grad), None)


def _side_losses(output: object, modules: list[Any]) -> list[Tensor]:
    """Such as `self.aux_loss`, or an `aux_loss` beside the output's `loss`."""
    attributes = (value for module in modules for value in getattr(module, "__dict__", {}).values())
    kept = all_tensors([value for value in attributes if isinstance(value, Tensor | list)])
    return [t for t in named_losses(output) + kept if t.grad_fn is not None and t.numel() == 1]


def _region_starts(operations: list[Operation]) -> dict[Operation, Operation]:
    """All the layers under one `no_grad` are one fault, which is placed at the first."""
    starts: dict[Operation, Operation] = {}
    start = None
    for operation in operations:
        if operation.cut in _REGIONS:
            start = start if start and start.cut == operation.cut else operation
            starts[operation] = start
        elif operation.tracked:
            start = None
    return starts
