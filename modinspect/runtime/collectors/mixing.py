"""Whether a sample's output depends on the other samples or on its place, and from which call."""

import re

import torch
from torch import Tensor, nn

from modinspect.facts import CannotCheck
from modinspect.facts.behaviour import Mixing
from modinspect.runtime.collectors.draws import samples
from modinspect.runtime.inputs.signature import signature_of
from modinspect.runtime.model.equality import changed, differ
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import is_inexact
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.model.tree import type_name, unwrap
from modinspect.runtime.probes.edges import Edges
from modinspect.runtime.probes.experiment import Experiment, is_own_code
from modinspect.runtime.probes.first_step import FirstStep
from modinspect.runtime.probes.runs import Runs, from_steps
from modinspect.runtime.probes.variation import (
    with_one_more_sample,
    with_one_sample_repeated,
    with_sample_changed,
    with_samples_rotated,
)
from modinspect.runtime.recording.recorder import Frame

_SCALED_BY_BATCH = re.compile(r"_dynamic|fake_quant|moving_avg_obs|quantized_(lstm|gru)")
_SHORTEST_SEQUENCE = 4
_PLACE_TOLERANCE = 1e-3  # a kernel may round the last rows of a batch in another way
_EDGES = re.compile(r"^(edge|adj|dst$)")
_UNBATCHED = "the input has no batch axis"
# torch's own layers, for which sequence first is the documented default.
_SEQUENCE_FIRST = {
    name for name in nn.modules.__all__ if re.match("Transformer|Multihead|LSTM|GRU|RNN", name)
}


@from_steps("eval")
def mixing(runs: Runs) -> Mixing | None:
    """A sound model costs two runs: one with a sample changed, and one in another order."""
    experiment, first = runs.experiment, runs.in_eval()
    leading = _batch(experiment)
    before = _predictions(experiment, experiment.inputs) or []
    if experiment.batch_axis == 1:
        if not _outputs_mixed_by(experiment, before, 0):
            return None
        experiment.require_repeatable(experiment.inputs)
        call = _first_call(experiment, 0)
        return Mixing(fqn=call.fqn if call else "", sure=True, samples=samples(first))
    index: int | None = 0
    mixed = _outputs_mixed_by(experiment, before, 0)
    if not on_any_rank(bool(mixed)):
        if not on_any_rank(_minds_the_order(experiment, before)):
            return None
        index = len(leading) - 1
        mixed = _outputs_mixed_by(experiment, before, index)
    if not on_any_rank(bool(mixed)):
        index, mixed = None, _outputs_bound_to_places(experiment, first, before)
    if not on_any_rank(bool(mixed)):
        return None
    if any(_SCALED_BY_BATCH.search(operation.name) for operation in first.flow.operations):
        raise CannotCheck("quantization takes its scale from the whole batch")
    experiment.require_repeatable(experiment.inputs)

    more = with_one_more_sample(experiment)
    larger = _predictions(experiment, more)
    if larger is not None and len(larger) == len(before):
        # An axis that is as long as the batch by chance does not grow with it.
        mixed = {n: old for n, old in mixed.items() if len(larger[n]) == len(leading) + 1}
    if not on_any_rank(bool(mixed)):
        return None

    either = experiment.batch_axis is None and _independent_along_second(experiment, leading, mixed)
    stock, guessed = _is_stock_sequence_layer(experiment), experiment.inputs.guess is not None
    longer_first = either and leading.shape[0] + stock > leading.shape[1]
    # 32 x 10 may be 32 samples in a layer that wants the sequence first. 10 x 2 hardly is.
    # A guess follows the layer, so it tells nothing of the user's data.
    telling = longer_first and not guessed and leading.shape[1] <= _SHORTEST_SEQUENCE
    if on_any_rank(telling or (longer_first and stock)):
        runs.notes.append("The batch was taken to be the second axis of the input.")
        return None
    if larger is not None and len(leading) in leading.shape[1:]:
        # With two axes of one length, a transpose would look like a sample's own row.
        experiment = experiment.with_inputs(more)
    call = _first_call(experiment, index)
    fqn, layer = (call.fqn, call.type) if call else ("", "")
    one_sequence = layer in _SEQUENCE_FIRST and leading.dim() == 2 and leading.is_floating_point()
    if re.fullmatch(rf"Conv\w*{leading.dim() - 1}d", layer) or (one_sequence and guessed):
        raise CannotCheck(_UNBATCHED)
    sure = not (longer_first or (either and (stock or guessed)))
    found = Mixing(fqn=fqn, sure=sure, by_place=index is None, samples=samples(first))
    return found if mixed else None


def _minds_the_order(experiment: Experiment, before: list[Tensor]) -> bool:
    size = len(_batch(experiment))
    after = _predictions(experiment, with_samples_rotated(experiment))
    if after is None or len(after) != len(before):
        return True
    batched = (
        (old, new) for old, new in zip(before, after, strict=True) if old.shape[:1] == (size,)
    )
    return any(differ(old.roll(1, 0), new) for old, new in batched)


def _outputs_bound_to_places(
    experiment: Experiment, first: FirstStep, before: list[Tensor]
) -> dict[int, Tensor]:
    """Those of the outputs `before` that differ between the copies of one sample."""
    size = len(_batch(experiment))
    # At another batch size, a recurrent model drops the state that it kept for each place.
    inputs = with_one_sample_repeated(experiment.with_inputs(with_one_more_sample(experiment)))
    if inputs is None or on_any_rank(bool(first.flow.draws) or first.python_drew):
        return {}
    after = _predictions(experiment.with_inputs(inputs), inputs) or ()
    return {
        number: old
        for number, (old, new) in enumerate(zip(before, after, strict=False))
        if old.shape[:1] == (size,) and _rows_differ(new, size + 1)
    }


def _rows_differ(tensor: Tensor, size: int) -> bool:
    """Whole numbers may be indices into the batch."""
    if tensor.shape[:1] != (size,) or not is_inexact(tensor):
        return False
    tolerance = max(_PLACE_TOLERANCE, 8 * torch.finfo(tensor.dtype).eps)
    return bool(changed(tensor[:1].expand_as(tensor), tensor, tolerance).any())


def _predictions(experiment: Experiment, inputs: Inputs) -> list[Tensor] | None:
    """A loss may well compare samples, or give each the mean of all."""
    return experiment.outputs(inputs, losses=False)


def _outputs_mixed_by(
    experiment: Experiment, before: list[Tensor], index: int
) -> dict[int, Tensor]:
    """Those of the outputs `before`, by number, in which this sample reaches another."""
    axis = experiment.batch_axis or 0
    after = _predictions(experiment, with_sample_changed(experiment, axis, index))
    if after is None:
        raise CannotCheck("the model failed when one sample was changed")
    size = _batch(experiment).shape[axis]
    return {
        number: old
        for number, (old, new) in enumerate(zip(before, after, strict=False))
        if size in old.shape[: axis + 1] and _spreads(old, new, size, index)
    }


def _is_stock_sequence_layer(experiment: Experiment) -> bool:
    root = unwrap(experiment.loaded.module)
    return type_name(root) in _SEQUENCE_FIRST and not is_own_code(root)


def _batch(experiment: Experiment) -> Tensor:
    leading = experiment.leading
    experiment.require_values()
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


def _first_call(experiment: Experiment, index: int | None) -> Frame | None:
    """Where the sample at `index` first reaches another or, with None, where places first tell."""
    axis = experiment.batch_axis or 0
    size = _batch(experiment).shape[axis]
    edges, others = Edges(), Edges()

    def mixed(before: Tensor, after: Tensor) -> bool:
        if index is None:
            return _rows_differ(before, size)
        if before.shape != after.shape or not before.dim():
            return False
        if size in before.shape[: axis + 1]:
            return _spreads(before, after, size, index)
        # However the batch is folded into other axes, one sample has only its share of them.
        folded = any(length % size == 0 for length in before.shape[:2])
        return folded and int(changed(before, after).sum()) * size > before.numel()

    if index is None:
        experiment.rerun(with_one_sample_repeated(experiment) or experiment.inputs, edges=edges)
        return edges.first_call(edges, mixed)
    experiment.rerun(experiment.inputs, edges=edges)
    experiment.rerun(with_sample_changed(experiment, axis, index), edges=others)
    return edges.first_call(others, mixed)
