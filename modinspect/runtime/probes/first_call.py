"""The first call in which a fault shows, found by comparing the values at each call's edges."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from modinspect.runtime.model.equality import plain
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import named_tensors
from modinspect.runtime.probes.experiment import Experiment
from modinspect.runtime.recording.recorder import Frame

_SMALL = 1 << 14  # elements
_KEPT = 11  # along an axis; a prime, which is seldom the size of a batch


def first_call_where(
    experiment: Experiment, inputs: Inputs, shows: Callable[[Tensor], bool]
) -> str:
    edges = _edges(experiment, inputs, lambda tensor: tensor if shows(tensor) else None)
    return next((edge.worker for edge in edges if edge.tensors), "")


def first_call_that_differs(
    experiment: Experiment, inputs: Inputs, differs: Callable[[Tensor, Tensor], bool]
) -> str:
    """Between a run with the experiment's own inputs and one with these."""
    before = _edges(experiment, experiment.inputs, _thinned)
    for old, new in zip(before, _edges(experiment, inputs, _thinned), strict=False):
        if old.call != new.call or any(map(differs, old.tensors, new.tensors)):
            return old.worker
    return ""


def _thinned(tensor: Tensor) -> Tensor:
    """A copy with fewer positions and features. The first two axes may be samples, and stay."""
    for axis in range(2, tensor.dim()):
        if tensor.numel() > _SMALL and (stride := tensor.shape[axis] // _KEPT) > 1:
            tensor = tensor.movedim(axis, 0)[::stride][:_KEPT].movedim(0, axis)
    return tensor.clone()


class _Edge(NamedTuple):
    worker: str  # the call whose own work came just before it
    call: str  # the one that begins or ends
    tensors: list[Tensor]


class _Edges(list[_Edge]):
    def __init__(self, keep: Callable[[Tensor], Tensor | None]) -> None:
        self._keep = keep

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._add(frame.parent or frame, frame, (args, kwargs))

    def exited(self, frame: Frame, output: Any) -> None:
        self._add(frame, frame, output)

    def _add(self, worker: Frame, frame: Frame, values: Any) -> None:
        kept = (self._keep(plain(tensor)) for _, tensor in named_tensors(values))
        self.append(_Edge(worker.fqn, frame.fqn, [each for each in kept if each is not None]))


def _edges(
    experiment: Experiment, inputs: Inputs, keep: Callable[[Tensor], Tensor | None]
) -> list[_Edge]:
    edges = _Edges(keep)
    with experiment.step("eval") as step:
        step.recorder.listeners.append(edges)
        step.forward(inputs)
    return edges
