"""What a script's targets tell of a model's batch, for the experiments that follow the watch."""

from weakref import WeakKeyDictionary

from torch import Tensor, jit

from modinspect.facts.behaviour import BatchLayout
from modinspect.runtime.collectors.losses import Losses
from modinspect.runtime.events.bus import on
from modinspect.runtime.probes.experiment import named_inputs
from modinspect.runtime.probes.positions import shifted_among
from modinspect.runtime.watching.batches import Batch
from modinspect.runtime.watching.events import AfterBackward
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.models import Model


class Layouts(LoopCollector):
    def start(self) -> None:
        self._losses = self.using(Losses)
        self.found: WeakKeyDictionary[Model, BatchLayout] = WeakKeyDictionary()

    @on(AfterBackward)
    def passed(self, event: AfterBackward) -> None:
        """A model keeps the batch of its first backward pass."""
        for model in (use.model for use in event.uses if use.model not in self.found):
            self.found[model] = _layout_of(model.batch, self._losses.class_targets)


@from_loop
def layout(layouts: Layouts, model: Model) -> BatchLayout:
    return layouts.found.get(model, BatchLayout())


def _layout_of(batch: Batch | None, targets: Tensor | None) -> BatchLayout:
    if batch is None or type(targets) is not Tensor or isinstance(batch.module, jit.ScriptModule):
        return BatchLayout()
    inputs = named_inputs(batch.module, "forward", batch.inputs)
    if (leading := next(iter(inputs.values()), None)) is None:
        return BatchLayout()
    if found := shifted_among(inputs, [targets]):
        axis = found.layout.batch if found.ids is leading else None
        return BatchLayout(causal=True, batch_axis=axis)
    # One label for each sample.
    axes = [axis for axis, size in enumerate(leading.shape[:2]) if targets.shape == (size,)]
    is_sequence = leading.dim() > 1 + leading.is_floating_point()
    return BatchLayout(batch_axis=axes[0] if len(axes) == 1 and is_sequence else None)
