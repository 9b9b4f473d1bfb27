"""Why a parameter that forward reads gets no gradient."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from modinspect.report.observations import Cause, Cut
from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.probes.dataflow import Dataflow, Operation
from modinspect.runtime.recording.backward import loss_in, named_losses

_Ending = tuple[Cause, Operation]
_REGIONS = ("no_grad", "checkpoint")


class CutFinder:
    """For each operation, the first cut on its way to the output, or else where its way ends."""

    def __init__(self, flow: Dataflow, modules: list[Any]) -> None:
        self._in_side_loss = flow.leading_to(_side_losses(flow.output, modules))
        self._useful = flow.useful
        loss = _loss(flow.output)
        self._in_loss = self._useful if loss is None else flow.leading_to([loss])
        self._endings: dict[Operation, _Ending] = {}
        starts = _region_starts(flow.operations)
        for operation in reversed(flow.operations):
            cause, where = self._ending_of(operation)
            self._endings[operation] = cause, starts.get(where, where)

    def cuts(self, readers: Mapping[str, list[Operation]]) -> tuple[Cut, ...]:
        names = defaultdict(list)
        for name, operations in readers.items():
            cause, where = self._endings[self._likeliest(operations)]
            if cause in ("discarded", "not-in-loss") and self._in_side_loss.intersection(
                operations
            ):
                cause = "side-loss"
            names[cause, where.fqn, where.name].append(name)
        return tuple(
            Cut(cause=cause, fqn=fqn, operator=operator, names=tuple(each))
            for (cause, fqn, operator), each in names.items()
        )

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
