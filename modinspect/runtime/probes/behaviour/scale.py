"""How the size of activations and gradients changes from one end of a model to the other."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from math import log10, sqrt
from typing import Any, Literal

from torch import Tensor, nn

from modinspect.names import parent
from modinspect.report.behaviour import ScaleChange
from modinspect.report.observations import CannotCheck
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.storages import storages_of
from modinspect.runtime.model.summaries import norm_of
from modinspect.runtime.probes.behaviour.forgiving import Watcher, forgiven, watched
from modinspect.runtime.probes.runs import Runs
from modinspect.runtime.recording.recorder import Frame
from modinspect.runtime.step import Step

_EXTREME = 1e6

Sizes = list[tuple[str, float]]  # by call, in the order in which the values flow


class _Sizes(Watcher):
    """A recorder's listener, for the calls of layers with a matrix or a kernel of their own."""

    def __init__(self, step: Step, hooks: ExitStack) -> None:
        self._hooks = hooks
        weights = ((n, t) for n, role, t in step.tree.tensors() if role == "parameter")
        self._layers = {parent(n) for n, t in weights if nn.parameter.is_lazy(t) or t.dim() > 1}
        self.activations: Sizes = []
        self.gradients: Sizes = []

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        pass

    @forgiven
    def exited(self, frame: Frame, output: Any) -> None:
        if frame.fqn not in self._layers or frame.recompute or type(output) is not Tensor:
            return
        if not storages_of(output):
            return  # inside vmap, a tensor gives no number
        if output.is_floating_point() and (norm := norm_of(output)):
            self.activations.append((frame.fqn, norm / sqrt(output.numel())))
        if output.grad_fn is not None:
            self._hooks.enter_context(output.register_hook(partial(self._reached, frame.fqn)))

    @forgiven
    def _reached(self, fqn: str, gradient: Tensor | None) -> None:
        if gradient is not None and (norm := norm_of(gradient)):
            self.gradients.append((fqn, norm))


@contextmanager
def watching(step: Step, prepared: Inputs) -> Iterator[_Sizes]:
    with ExitStack() as hooks:
        sizes = _Sizes(step, hooks)
        if step.fake_mode is None:
            step.recorder.listeners.append(sizes)
            hooks.callback(step.recorder.listeners.remove, sizes)
        yield sizes


def answer(runs: Runs) -> ScaleChange | None:
    if not runs.experiment.has_values:
        raise CannotCheck("--fake has no values")
    first = runs.ran("train")
    sizes: _Sizes = watched(first, "scale")
    if first.experiment.norms_in_eval:
        return None  # fresh statistics normalise nothing, so this is not how the model trains
    return _change("activations", sizes.activations) or _change("gradients", sizes.gradients)


def _change(of: Literal["activations", "gradients"], sizes: Sizes) -> ScaleChange | None:
    """Each end counts by its largest few layers, as a branch may be scaled down on purpose."""
    if len(sizes) < 2:
        return None
    few = max(1, len(sizes) // 6)
    start, end = (max(size for _, size in part) for part in (sizes[:few], sizes[-few:]))
    if 1 / _EXTREME < end / start < _EXTREME:
        return None
    last_alike = max(i for i, (_, size) in enumerate(sizes[:-1]) if abs(log10(size / start)) < 1)
    return ScaleChange(of=of, factor=end / start, fqn=sizes[last_alike + 1][0])
