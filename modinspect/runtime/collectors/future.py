"""Whether a later position of a causal model's input changes an earlier output."""

import re

import torch
from torch import Tensor

from modinspect.facts import CannotCheck, NotAsked
from modinspect.facts.behaviour import FutureLeak
from modinspect.runtime.collectors.layout import Targets
from modinspect.runtime.libraries import is_causal
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.model.tree import unwrap
from modinspect.runtime.probes.experiment import Experiment
from modinspect.runtime.probes.first_step import FirstStep
from modinspect.runtime.probes.positions import (
    BATCH_FIRST,
    CHANNELS_FIRST,
    TIME_FIRST,
    Layout,
    Positions,
    Sequences,
    moved,
    shifted_among,
    with_other_values,
)
from modinspect.runtime.probes.runs import Runs, from_steps

_LABELS = re.compile(r"(^|[._])(labels?|targets?|y)$")
_NO_SEQUENCE = re.compile(r"mask|position|token_type|segment|label")
_ROUTING = ("aten.topk", "aten.argmax", "aten.sort", "aten.max")


@from_steps("train", "eval", watching=Targets)
def future_leak(runs: Runs) -> FutureLeak | None:
    experiment = runs.experiment
    declared = experiment.options.causal or is_causal(unwrap(experiment.loaded.module))
    shifted = _shifted_by_labels(runs) if experiment.has_values else None
    if not declared and on_any_rank(shifted is None):
        raise NotAsked("nothing says that the model is causal; add --causal")
    experiment.require_values()
    first = runs.in_eval()
    experiment, sequence = shifted or (first.experiment, _main_sequence(first))
    layouts = [each for each in sequence.layouts if sequence.data.shape[each.time] > 1]
    if on_any_rank(all(sequence.data.shape[each.time] < 3 for each in layouts)):
        raise CannotCheck("the input has fewer than three positions")
    return next(filter(None, (_leak(first, experiment, sequence, each) for each in layouts)), None)


def _leak(
    first: FirstStep, experiment: Experiment, sequence: Sequences, layout: Layout
) -> FutureLeak | None:
    data = sequence.data
    later = _later_positions(layout.first(data).shape, sequence.used)
    changes = {id(data): with_other_values(data, layout, later)}
    before, after = (Positions(experiment, data, layout, each) for each in ({}, changes))
    # A model may return the last position alone, or all of them flattened.
    ends = [
        run.outputs or next((kept for _, kept in reversed(run.sketches.values())), [])
        for run in (before, after)
    ]
    if on_any_rank(not all(ends)):
        raise CannotCheck("no output has an axis as long as the input's positions")
    earlier = ~later if sequence.used is None else ~later & sequence.used.cumsum(1).bool()
    if not on_any_rank(moved(ends[0][0], ends[1][0], earlier)):
        return None
    experiment.require_repeatable(before.inputs)
    frame = before.first_to_reach(after, earlier)
    fqn = frame.fqn if frame else ""
    choosers = (op.frame for op in first.flow.choices if op.learned and op.name in _ROUTING)
    # A router is often a child of the module that acts on its choice, and a sibling of the experts.
    routers = {each.fqn for chooser in choosers if chooser for each in chooser.lineage()[:2]}
    routed = frame is not None and any(
        each.fqn in routers for each in frame.lineage()[:2] if each.fqn or each is frame
    )
    return FutureLeak(fqn=fqn, routed=routed)


def _later_positions(shape: torch.Size, used: Tensor | None) -> Tensor:
    """About the last quarter of each sample, which leaves a prefix alone.

    It starts at an odd position, so that it cuts through blocks and patches.
    """
    positions = torch.arange(shape[1]).expand(shape[:2])
    used = torch.ones(shape[:2], dtype=torch.bool) if used is None else used
    start = positions.masked_fill(~used, shape[1]).amin(1, keepdim=True)
    last = positions.masked_fill(~used, 0).amax(1, keepdim=True)
    cut = ((start + 3 * (last + 1 - start) // 4) | 1).minimum(last)
    return positions >= cut.maximum(start + 1)


def _main_sequence(first: FirstStep) -> Sequences:
    """A decoder's input if there is one, or else the first that can be a sequence."""
    experiment = first.experiment
    inputs = experiment.named
    candidates = {n: t for n, t in inputs.items() if t.dim() > 1 and not _NO_SEQUENCE.search(n)}
    decoders = (name for name in candidates if re.search(r"decoder|^(tgt|trg)", name))
    name = next(decoders, None) or next(iter(candidates), None)
    if name is None:
        raise CannotCheck("no input has both a batch axis and positions")
    data = candidates[name]
    mask = inputs.get(re.sub(r"(input_ids|inputs_embeds)$", "attention_mask", name))
    if mask is not None and mask is not data and mask.shape == data.shape[:2]:
        return Sequences(data, (BATCH_FIRST,), mask.bool().cpu())
    leaves = (f for f in first.step.recorder.frames if "Conv" in f.type and f.inputs)
    convolved = next(leaves, None)
    if data.dim() > 2 and convolved and convolved.inputs[0].shape[:2] == data.shape[:2]:
        return Sequences(data, (CHANNELS_FIRST,))
    has_batch_second = data.dim() > 2 or not data.is_floating_point()
    if has_batch_second and not is_causal(unwrap(experiment.loaded.module)):
        return Sequences(data, (BATCH_FIRST, TIME_FIRST))
    return Sequences(data, (BATCH_FIRST,))


def _shifted_by_labels(runs: Runs) -> tuple[Experiment, Sequences] | None:
    """The ids whose next tokens are what a loss was given, or what came as labels."""
    for first in reversed(runs.whose_forward_ran()):
        inputs = first.experiment.named
        labels = first.bus.collected(Targets).labels()
        labels += [tensor for name, tensor in inputs.items() if _LABELS.search(name)]
        if found := shifted_among(inputs, labels):
            return first.experiment, found
    return None
