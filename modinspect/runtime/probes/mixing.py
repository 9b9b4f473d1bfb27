"""Whether one sample of a batch changes the output for another, and in which call."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modinspect.report.observations import CannotCheck, Mixing
from modinspect.runtime.inputs.signature import signature_of
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import named_tensors
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.model.tree import type_name, unwrap
from modinspect.runtime.probes.experiment import Experiment, changed, is_own_code, plain
from modinspect.runtime.probes.first_step import FirstStep
from modinspect.runtime.probes.variation import with_one_more_sample, with_sample_changed
from modinspect.runtime.recording.recorder import Frame

_SCALED_BY_BATCH = re.compile(r"_dynamic|fake_quant|moving_avg_obs|quantized_(lstm|gru)")
_SHORTEST_SEQUENCE = 4
_EDGES = re.compile(r"^(edge|adj|dst$)")
_UNBATCHED = "the input has no batch axis"
# torch's own layers, for which sequence first is the documented default.
_SEQUENCE_FIRST = {
    name for name in nn.modules.__all__ if re.match("Transformer|Multihead|LSTM|GRU|RNN", name)
}


def mixing(experiment: Experiment, first: FirstStep, notes: list[str]) -> Mixing | None:
    leading = _batch(experiment)
    before = _predictions(experiment, experiment.inputs) or []
    for index in (0, len(leading) - 1):
        mixed = _outputs_mixed_by(experiment, before, index)
        if on_any_rank(bool(mixed)):
            break
    else:
        return None
    if any(_SCALED_BY_BATCH.search(operation.name) for operation in first.flow.operations):
        raise CannotCheck("quantization takes its scale from the whole batch")

    more = with_one_more_sample(experiment)
    again, larger = _predictions(experiment, experiment.inputs), _predictions(experiment, more)
    if on_any_rank(again is None or any(changed(old, again[n]).any() for n, old in mixed.items())):
        raise CannotCheck("the output differs from run to run, even with one seed")
    if larger is not None and len(larger) == len(before):
        # An axis that is as long as the batch by chance does not grow with it.
        mixed = {n: old for n, old in mixed.items() if len(larger[n]) == len(leading) + 1}
    if not on_any_rank(bool(mixed)):
        return None

    either = _independent_along_second(experiment, leading, mixed)
    stock = _is_stock_sequence_layer(experiment)
    longer_first = either and leading.shape[0] + stock > leading.shape[1]
    # 32 x 10 may be 32 samples in a layer that wants the sequence first. 10 x 2 hardly is.
    # A guess follows the layer, so it tells nothing of the user's data.
    telling = (
        longer_first and experiment.inputs.guess is None and leading.shape[1] <= _SHORTEST_SEQUENCE
    )
    if on_any_rank(telling or (longer_first and stock)):
        notes.append("The batch was taken to be the second axis of the input.")
        return None
    if larger is not None and len(leading) in leading.shape[1:]:
        # With two axes of one length, a transpose would look like a sample's own row.
        experiment = Experiment(experiment.loaded, experiment.options, more)
    fqn = _first_call(experiment, index)
    layer = next((frame.type for frame in first.step.recorder.frames if frame.fqn == fqn), "")
    one_sequence = layer in _SEQUENCE_FIRST and leading.dim() == 2 and leading.is_floating_point()
    guessed = experiment.inputs.guess is not None
    if re.fullmatch(rf"Conv\w*{leading.dim() - 1}d", layer) or (one_sequence and guessed):
        raise CannotCheck(_UNBATCHED)
    sure = not (longer_first or (either and (stock or experiment.inputs.guess is not None)))
    return Mixing(fqn=fqn, sure=sure) if mixed else None


def _predictions(experiment: Experiment, inputs: Inputs) -> list[Tensor] | None:
    """A loss may well compare samples, or give each the mean of all."""
    return experiment.outputs(inputs, losses=False)


def _outputs_mixed_by(
    experiment: Experiment, before: list[Tensor], index: int
) -> dict[int, Tensor]:
    """Those of the outputs `before`, by number, in which this sample reaches another."""
    after = _predictions(experiment, with_sample_changed(experiment, 0, index))
    if on_any_rank(after is None):
        raise CannotCheck("the model failed when one sample was changed")
    size = len(_batch(experiment))
    return {
        number: old
        for number, (old, new) in enumerate(zip(before, after or (), strict=False))
        if old.shape[:1] == (size,) and _spreads(old, new, size, index)
    }


def _is_stock_sequence_layer(experiment: Experiment) -> bool:
    root = unwrap(experiment.loaded.module)
    return type_name(root) in _SEQUENCE_FIRST and not is_own_code(root)


def _batch(experiment: Experiment) -> Tensor:
    leading = experiment.leading
    if not experiment.has_values:
        raise CannotCheck("--fake has no values")
    if leading is None or (leading.dim() < 2 and leading.is_floating_point()):
        raise CannotCheck(_UNBATCHED)
    if leading.dim() < 3 and _is_stock_sequence_layer(experiment):
        raise CannotCheck(_UNBATCHED)
    if on_any_rank(len(leading) < 2):
        raise CannotCheck("the batch has one sample")
    others = (tensor for tensor in experiment.tensors if tensor is not leading)
    arguments = signature_of(unwrap(experiment.loaded.module), experiment.options.method).arguments
    edges = any(_EDGES.match(argument.name) for argument in arguments)
    if leading.dim() == 2 and (edges or any(_is_graph(tensor, len(leading)) for tensor in others)):
        raise CannotCheck("the inputs look like the nodes and edges of a graph")
    return leading


def _is_graph(tensor: Tensor, nodes: int) -> bool:
    if tensor.is_nested or tensor.dim() != 2 or nodes == 2:
        return False
    return tensor.shape == (nodes, nodes) or (len(tensor) == 2 and tensor.dtype == torch.int64)


def _spreads(before: Tensor, after: Tensor, size: int, index: int) -> bool:
    """Whether anything changed outside the sample's own row, whichever axis is the batch."""
    if before.shape != after.shape:
        return False
    moved = changed(before, after)
    for axis, length in enumerate(moved.shape):
        if length == size:
            moved.select(axis, index).fill_(False)
    return bool(moved.any())


def _independent_along_second(
    experiment: Experiment, leading: Tensor, mixed: dict[int, Tensor]
) -> bool:
    if leading.dim() < 2 + leading.is_floating_point():
        return False
    if on_any_rank(any(old.shape[:2] != leading.shape[:2] for old in mixed.values())):
        return False
    after = _predictions(experiment, with_sample_changed(experiment, 1, 0))
    if after is None or not mixed:
        return False
    return not any(changed(old, after[number])[:, 1:].any() for number, old in mixed.items())


class _Event(NamedTuple):
    fqn: str  # the call whose own work came just before it
    call: str  # the one that begins or ends
    tensors: list[Tensor]


class _Events(list[_Event]):
    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._add(frame.parent or frame, frame, (args, kwargs))

    def exited(self, frame: Frame, output: Any) -> None:
        self._add(frame, frame, output)

    def _add(self, worker: Frame, frame: Frame, values: Any) -> None:
        tensors = [plain(tensor).clone() for _, tensor in named_tensors(values)]
        self.append(_Event(worker.fqn, frame.fqn, tensors))


def _first_call(experiment: Experiment, index: int) -> str:
    size, inputs = len(_batch(experiment)), with_sample_changed(experiment, 0, index)

    def events(inputs: Inputs) -> Iterator[_Event]:
        seen = _Events()
        with experiment.step("eval") as step:
            step.recorder.listeners.append(seen)
            step.forward(inputs)
        return iter(seen)

    def mixed(before: Tensor, after: Tensor) -> bool:
        if before.shape != after.shape or not before.dim():
            return False
        if len(before) == size:
            return _spreads(before, after, size, index)
        # However the batch is folded into other axes, one sample has only its share of them.
        folded = any(length % size == 0 for length in before.shape[:2])
        return folded and int(changed(before, after).sum()) * size > before.numel()

    for old, new in zip(events(experiment.inputs), events(inputs), strict=False):
        if old.call != new.call or any(map(mixed, old.tensors, new.tensors)):
            return old.fqn
    return ""
