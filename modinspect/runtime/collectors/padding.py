"""Whether what lies under a padding mask changes the outputs that are kept."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from modinspect.facts import CannotCheck, NotAsked
from modinspect.facts.behaviour import PaddingLeak
from modinspect.runtime.model.equality import differ
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.model.tree import unwrap
from modinspect.runtime.probes.experiment import Experiment, is_own_code
from modinspect.runtime.probes.positions import (
    BATCH_FIRST,
    CHANNELS_FIRST,
    TIME_FIRST,
    Layout,
    Positions,
    moved,
    with_other_values,
)
from modinspect.runtime.probes.runs import Runs, from_steps

_SURELY_PADDING = re.compile(r"(^|[._])(?<!global_)(attention|padding|pad)_masks?$")
_MAYBE_PADDING = re.compile(r"(^|\.)((attn|src|input|seq|valid|text|token|key|x)_)?masks?$")
_NO_DATA = re.compile(r"mask|position|type_ids|segment|label|target|tags|^y$")
_SLIDING = re.compile(r"aten\.(convolution|\w*pool\w*|unfold|im2col)")
_MOST_MASKS = 2
_NO_MASK = "no input is a padding mask"


@from_steps("eval")
def padding_leak(runs: Runs) -> PaddingLeak | None:
    experiment = runs.experiment
    if any("mask" in name for name in experiment.named):
        return _tested(runs, _with_labels_apart(experiment))
    # The mask is ours, so a model that cannot run with it has not failed.
    with suppress(CannotCheck):
        if masked := _with_guessed_mask(experiment):
            return _tested(runs, masked)
    raise NotAsked(_NO_MASK)


def _tested(runs: Runs, experiment: Experiment) -> PaddingLeak | None:
    inputs = experiment.named
    masks = {name: list(_masked_by(name, inputs)) for name in inputs if _is_mask(name, inputs)}
    masks = {name: masked for name, masked in masks.items() if masked}
    if not masks:
        raise NotAsked(_NO_MASK)
    experiment.require_values()
    first, tested = runs.in_eval(), False
    for name in list(masks)[:_MOST_MASKS]:
        mask = inputs[name]
        readings = _readings(name, mask, experiment.inputs.synthetic)
        if on_any_rank(not readings):
            continue
        if on_any_rank(len(readings) > 1):
            readings = [True, False]
        tested = True
        # Where the mask can be read in several ways, the model is sound if it is under any.
        found = []
        for (data, layout), keep in product(masks[name], readings):
            if (leak := _MaskTest(experiment, mask, data, layout, keep).leak()) is None:
                break
            found.append(leak)
        else:
            fqn, ignored = found[0]
            slides = any(_SLIDING.fullmatch(op.name) for op in first.flow.operations)
            sure = bool(_SURELY_PADDING.search(name)) or not experiment.inputs.synthetic
            over_edge = slides and not ignored
            return PaddingLeak(
                fqn=fqn, mask=name, mask_ignored=ignored, over_edge=over_edge, sure=sure
            )
    if not tested:
        raise NotAsked(_NO_MASK)
    return None


class _MaskTest:
    """`keep` is the value with which the mask marks the positions that are no padding."""

    def __init__(
        self, experiment: Experiment, mask: Tensor, data: Tensor, layout: Layout, keep: bool
    ) -> None:
        self._experiment, self._mask, self._keep = experiment, mask, keep
        self._data, self._layout = data, layout
        self._kept = _rows(mask).bool().cpu() == keep

    def leak(self) -> tuple[str, bool] | None:
        """The first call that leaks, and whether the mask changes nothing at all."""
        kept = self._kept
        if self._experiment.inputs.synthetic or kept.all():
            kept = torch.ones_like(kept)
            kept[-1, -max(1, kept.shape[1] // 4) :] = False
        padded, unpadded = self._sketch(kept), self._sketch(torch.ones_like(kept))
        pairs = zip(
            padded.outputs + padded.pooled, unpadded.outputs + unpadded.pooled, strict=False
        )
        ignored = not on_any_rank(any(differ(*pair) for pair in pairs))
        fqn = self._reached(padded, kept)
        if fqn is None and ignored:
            # Padding at the end does a causal model no harm, even if it drops the mask.
            kept = kept.flip(1)
            fqn = self._reached(self._sketch(kept), kept)
        return None if fqn is None else (fqn, ignored)

    def _reached(self, before: Positions, kept: Tensor) -> str | None:
        after = self._sketch(kept, with_other_values(self._data, self._layout, ~kept))
        starts_kept = kept[:, :1]
        # Other ids are no padding any more to a model that finds its padding, or its end, by id.
        by_id = before.searches_ids
        compared = kept & starts_kept if by_id else kept
        outputs = zip(before.outputs, after.outputs, strict=False)
        pooled = zip([] if by_id else before.pooled, after.pooled, strict=False)
        leaks = any(moved(*pair, compared) for pair in outputs)
        if not on_any_rank(leaks or any(moved(*pair, starts_kept) for pair in pooled)):
            return None
        self._experiment.require_repeatable(before.inputs)
        frame = before.first_to_reach(after, compared)
        return frame.fqn if frame else ""

    def _sketch(self, kept: Tensor, data: Tensor | None = None) -> Positions:
        changes = {id(self._mask): (kept == self._keep).to(self._mask).reshape(self._mask.shape)}
        if data is not None:
            changes[id(self._data)] = data
        return Positions(self._experiment, self._data, self._layout, changes)


def _with_guessed_mask(experiment: Experiment) -> Experiment | None:
    """For the user's own model, where a guess has left an optional padding mask out."""
    given, leading = experiment.inputs, experiment.leading
    name = next(filter(_SURELY_PADDING.search, given.left_out), None)
    own = is_own_code(unwrap(experiment.loaded.module))
    if not (name and own and given.guess and leading is not None and leading.dim() > 1):
        return None
    dtype = torch.int64 if name.endswith("attention_mask") else torch.bool
    mask = torch.ones(leading.shape[:2], dtype=dtype)
    return experiment.with_inputs(replace(given, kwargs=given.kwargs | {name: mask}))


def _with_labels_apart(experiment: Experiment) -> Experiment:
    """`labels=input_ids` is one tensor, and an encoder's padding must not change the labels."""

    def apart(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone() if "label" in name else value
        is_batch = type(value) is dict
        return {key: apart(str(key), each) for key, each in value.items()} if is_batch else value

    given = experiment.inputs
    args = tuple(apart("", value) for value in given.args)
    return experiment.with_inputs(replace(given, args=args, kwargs=apart("", given.kwargs)))


def _is_mask(name: str, inputs: dict[str, Tensor]) -> bool:
    if not (_SURELY_PADDING.search(name) or _MAYBE_PADDING.search(name)):
        return False
    mask = inputs[name]
    return mask.dim() > 1 and sum(size > 1 for size in mask.shape[1:]) == 1


def _rows(mask: Tensor) -> Tensor:
    """Samples by positions, without the axes that are there for broadcasting."""
    return mask.detach().reshape(len(mask), -1)


def _readings(name: str, mask: Tensor, synthetic: bool) -> list[bool]:
    """The values that may stand for a kept position. Empty if this is no padding mask."""
    rows, sure = _rows(mask), bool(_SURELY_PADDING.search(name))
    if not synthetic and not ((rows == 0) | (rows == 1)).all():
        return []  # it is added to the scores, or numbers the documents
    rows = rows.bool()
    whole = rows.all(1) | ~rows.any(1)
    if not sure:
        if len(rows) == rows.shape[1] and (synthetic or len(rows.sum(1).unique()) == len(rows) > 2):
            return []  # it may be positions by positions, as a causal mask is
        if not synthetic and ((rows[:, 1:] != rows[:, :-1]).sum(1) > 1).any():
            return []  # padding lies at one end
    if not synthetic and whole.any():
        return [bool(rows[whole][0, 0])]
    return [True] if name.endswith("attention_mask") else [True, False]


def _masked_by(name: str, inputs: dict[str, Tensor]) -> Iterator[tuple[Tensor, Layout]]:
    """The inputs that a mask may belong to, such as `decoder_input_ids` for a decoder's."""
    size = tuple(_rows(inputs[name]).shape)
    prefix = re.sub(r"(key_)?((attention|attn|padding|pad)_)?masks?$", "", name).rstrip("_")
    data = {other: tensor for other, tensor in inputs.items() if not _NO_DATA.search(other)}
    own = {other: tensor for other, tensor in data.items() if other.startswith(prefix)}
    if prefix.endswith(("decoder", "encoder", "memory", "context")) or own:
        data = own
    for tensor in list({id(tensor): tensor for tensor in data.values()}.values())[:2]:
        for layout in (BATCH_FIRST, TIME_FIRST, CHANNELS_FIRST):
            if layout.fits(tensor, size) and not tensor.is_complex():
                yield tensor, layout
