"""Other inputs of the same shapes, which the model should take as well."""

from collections.abc import Mapping

import torch
from torch import Tensor

from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import is_inexact
from modinspect.runtime.probes.experiment import Experiment, is_plain


def varied(experiment: Experiment, number: int) -> Inputs:
    """With other values in the first tensor, so that routing may take other ways."""
    leading = experiment.leading
    if leading is None or not experiment.has_values or not is_plain(leading):
        return experiment.inputs
    generator = seeded_generator(experiment, number)
    if leading.is_floating_point():
        size = float(leading.detach().float().square().mean().sqrt()) or 1.0
        other = torch.randn(leading.shape, generator=generator, device="cpu") * size
    elif experiment.inputs.synthetic and leading.dtype in (torch.int32, torch.int64):
        low, high = int(leading.min()), int(leading.max()) + 1
        other = torch.randint(low, high, leading.shape, generator=generator, device="cpu")
    else:
        return experiment.inputs  # real token ids follow rules that we do not know
    return swapped(experiment.inputs, {id(leading): other.to(leading)})


def with_sample_changed(experiment: Experiment, axis: int, index: int) -> Inputs:
    """In the first tensor, and in the other arguments that have that axis too."""
    leading, generator = experiment.leading, seeded_generator(experiment, 0)
    assert leading is not None
    changes = {}
    arguments = (leading, *experiment.inputs.args, *experiment.inputs.kwargs.values())
    for tensor in (argument for argument in arguments if isinstance(argument, Tensor)):
        if is_plain(tensor) and _goes_with(tensor, leading, axis):
            other = changes[id(tensor)] = tensor.detach().clone()
            sample, neighbour = other.select(axis, index), other.select(axis, index - 1).clone()
            if tensor is not leading:
                sample.copy_(neighbour)  # it may be a mask, which noise would spoil
            elif is_inexact(tensor):
                noise = torch.rand(sample.shape, generator=generator, device="cpu").to(sample)
                sample.copy_(neighbour * (1 + noise) + noise)
            elif torch.equal(sample, neighbour):
                sample.copy_(torch.where(sample > 0, sample.long() - 1, 1))
            else:
                sample.copy_(neighbour)
    return swapped(experiment.inputs, changes)


def with_samples_rotated(experiment: Experiment) -> Inputs:
    """Each sample one place later, and the last one first."""
    return swapped(experiment.inputs, {id(t): t.detach().roll(1, 0) for t in _batched(experiment)})


def with_one_sample_repeated(experiment: Experiment) -> Inputs | None:
    """None if some argument may tell the samples apart in a way that we cannot copy."""
    batched, inputs = _batched(experiment), experiment.inputs
    if not batched or len(batched) < sum(tensor.numel() > 1 for tensor in experiment.tensors):
        return None
    arguments = (*inputs.args, *inputs.kwargs.values())
    values = [
        v for each in arguments for v in (each.values() if isinstance(each, Mapping) else [each])
    ]
    if any(isinstance(v, list | tuple) and len(v) == len(batched[0]) for v in values):
        return None
    return swapped(inputs, {id(t): t.detach()[:1].expand_as(t).contiguous() for t in batched})


def with_one_more_sample(experiment: Experiment) -> Inputs:
    larger = {id(t): torch.cat([t, t[-1:]]).detach() for t in _batched(experiment)}
    return swapped(experiment.inputs, larger)


def _batched(experiment: Experiment) -> list[Tensor]:
    assert experiment.leading is not None
    size = experiment.leading.shape[:1]
    return [t for t in experiment.tensors if is_plain(t) and t.shape[:1] == size]


def _goes_with(tensor: Tensor, leading: Tensor, axis: int) -> bool:
    """A square one may be an attention mask, or a recurrent state with its batch second."""
    if (tensor.shape, tensor.dtype) == (leading.shape, leading.dtype):
        return True
    oblong = tensor.dim() > 1 and tensor.shape[0] != tensor.shape[1]
    return oblong and tensor.shape[: axis + 1] == leading.shape[: axis + 1]


def seeded_generator(experiment: Experiment, number: int) -> torch.Generator:
    return torch.Generator().manual_seed((experiment.options.seed + 1000 + number) % 2**64)


def swapped(inputs: Inputs, changes: dict[int, Tensor]) -> Inputs:
    def swap(tensor: Tensor) -> Tensor:
        other = changes.get(id(tensor))
        return tensor if other is None else other.requires_grad_(tensor.requires_grad)

    return inputs.mapped(swap)
