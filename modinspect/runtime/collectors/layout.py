"""What a script's targets tell of a model's batch, for the experiments that follow the watch."""

from collections import deque
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, jit

from modinspect.facts.behaviour import BatchLayout
from modinspect.runtime.collectors.losses import BINARY, ELEMENTWISE, OVER_CLASSES
from modinspect.runtime.events import FunctionRan
from modinspect.runtime.events.bus import Collector, on
from modinspect.runtime.model.nested import tensors_among
from modinspect.runtime.probes.experiment import is_plain, named_inputs
from modinspect.runtime.probes.positions import shifted_among
from modinspect.runtime.watching.batches import Batch
from modinspect.runtime.watching.events import AfterBackward
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.models import Model

_LOSSES = (*OVER_CLASSES, *BINARY, *ELEMENTWISE, "cross_entropy_loss", "nll_loss_nd")
_PICKING = ("gather", "take_along_dim")  # with which a likelihood is written by hand
_MOST_KEPT = 4


class Targets(Collector):
    """The last few that losses were given, and the last few indices that picked from scores."""

    def start(self) -> None:
        self.of_losses: deque[Tensor] = deque(maxlen=_MOST_KEPT)
        self.picks: deque[Tensor] = deque(maxlen=_MOST_KEPT)

    @on(FunctionRan, *_LOSSES, *_PICKING)
    def ran(self, ran: FunctionRan) -> None:
        for target in tensors_among(*ran.args, *ran.kwargs.values())[1:2]:
            if torch.is_grad_enabled() and is_plain(target) and not target.requires_grad:
                (self.picks if ran.name in _PICKING else self.of_losses).append(target)

    def labels(self) -> list[Tensor]:
        return [each for each in (*self.of_losses, *self.picks) if not each.is_floating_point()]


class Layouts(LoopCollector):
    def start(self) -> None:
        self._targets = self.using(Targets)
        self.found: WeakKeyDictionary[Model, BatchLayout] = WeakKeyDictionary()

    @on(AfterBackward)
    def passed(self, event: AfterBackward) -> None:
        """A model keeps the batch of its first backward pass."""
        for model in (use.model for use in event.uses if use.model not in self.found):
            self.found[model] = _layout_of(model.batch, self._targets)
        self._targets.start()


@from_loop
def layout(layouts: Layouts, model: Model) -> BatchLayout:
    return layouts.found.get(model, BatchLayout())


def _layout_of(batch: Batch | None, targets: Targets) -> BatchLayout:
    if batch is None or isinstance(batch.module, jit.ScriptModule):
        return BatchLayout()
    inputs = named_inputs(batch.module, "forward", batch.inputs)
    if (leading := next(iter(inputs.values()), None)) is None:
        return BatchLayout()
    if found := shifted_among(inputs, targets.labels()):
        axis = found.layouts[0].batch if found.data is leading else None
        return BatchLayout(causal=True, batch_axis=axis)
    if leading.dim() < 2 + leading.is_floating_point():
        return BatchLayout()
    # One target for each sample. One that has both axes does not tell them apart.
    sizes = leading.shape[:2]
    telling = [t for t in targets.of_losses if t.dim() and sorted(t.shape[:2]) != sorted(sizes)]
    # Nor does a regression in a loop over the first axis, which may well go sample by sample.
    regressed = [t for t in telling if t.is_floating_point() and len(t) == sizes[1]]
    if len(regressed) >= min(sizes[0], _MOST_KEPT):
        telling = [target for target in telling if not target.is_floating_point()]
    lengths = set(map(len, telling))
    axes = [axis for axis, size in enumerate(sizes) if size in lengths]
    return BatchLayout(batch_axis=axes[0] if len(axes) == 1 else None)
