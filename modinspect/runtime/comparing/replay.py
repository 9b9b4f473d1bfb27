"""Runs of the second model that measure each paired call against the first model's values."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from modinspect.runtime.comparing.causes import Causes
from modinspect.runtime.comparing.closeness import Gap, Tolerance, closest, worst
from modinspect.runtime.comparing.pairing import Match, pair_tensors
from modinspect.runtime.comparing.runs import Called, Store, comparable, distance, summary_of
from modinspect.runtime.comparing.sides import Model
from modinspect.runtime.model.inputs import Inputs


def output_pairs(match: Match) -> dict[int, int]:
    old, new, _ = match
    pairs = pair_tensors(old.outputs, new.outputs, strict=old.parent is None)
    return pairs or ({0: 0} if old.outputs and new.outputs else {})


def measure_outputs(
    model: Model, inputs: Inputs, matches: list[Match], store: Store, tolerance: Tolerance
) -> dict[Match, list[Gap]]:
    """A gap for each of a match's `output_pairs`."""
    by_key, gaps = {match.after.key: match for match in matches}, {}

    def visit(call: Called, is_exit: bool, tensors: list[Tensor]) -> None:
        match = by_key.get(call.key)
        if is_exit and match and len(tensors) == len(match.after.outputs):
            gaps[match] = [
                closest(store.value(match.before.outputs[i]), comparable(tensors[j]), tolerance)[0]
                for i, j in output_pairs(match).items()
            ]

    model.run(inputs, visit=visit)
    return gaps


class Isolation:
    """Each call on the first model's values, so that a difference is the call's own.

    Whatever enters or leaves a paired call is overwritten with the first model's value.
    """

    def __init__(
        self,
        matches: list[Match],
        agreeing: Collection[Match],
        store: Store,
        tolerance: Tolerance,
        causes: Causes,
    ) -> None:
        self.own: dict[Match, Gap] = {}
        self.fed: dict[Match, Gap] = {}  # of the main input
        self.fed_wrongly: set[Match] = set()
        self.other_inputs: dict[Match, str] = {}  # the name of a further input that differs
        self.transposed: set[Match] = set()
        self._entries = {match.firsts[1].key: match for match in matches}
        self._exits = {match.after.key: match for match in matches}
        self._first = next((match for match in matches if match not in agreeing), None)
        self._agreeing, self._store, self._tolerance = agreeing, store, tolerance
        self._causes = causes
        self._misrouted: set[Match] = set()
        self._unmended: set[Called] = set()  # a wrong value in them could not be overwritten
        self._weights: set[int] = set()

    def run(self, model: Model, inputs: Inputs) -> None:
        def visit(call: Called, is_exit: bool, tensors: list[Tensor]) -> None:
            if call.parent is None and not is_exit:  # only now are they in the step's dtype
                self._weights = {_memory(tensor) for _, _, tensor in model.tree.tensors()}
            match = (self._exits if is_exit else self._entries).get(call.key)
            if match and is_exit and len(tensors) == len(match.after.outputs):
                self._exited(match, tensors)
            elif (
                match
                and not is_exit
                and call.parent
                and len(tensors) == len(match.firsts[1].inputs)
            ):
                self._entered(match, tensors)

        model.run(inputs, visit=visit)

    def _entered(self, match: Match, tensors: list[Tensor]) -> None:
        old, new = match.firsts
        for i, j in pair_tensors(old.inputs, new.inputs, strict=False).items():
            values = comparable(tensors[j])
            gap, wanted = closest(self._store.value(old.inputs[i]), values, self._tolerance)
            if (i, j) != (old.main_input or 0, new.main_input or 0):
                if not gap.agrees:
                    self.other_inputs.setdefault(match, old.inputs[i].name or f"number {i + 1}")
                continue
            self.fed[match] = gap
            if gap.agrees:
                self._overwrite(tensors[j], wanted)
            elif self._store.twins(values, summary_of(values), self._tolerance):
                self._misrouted.add(match)  # a right value, which other calls may still need
            elif match not in self._agreeing:
                self.fed_wrongly.add(match)
                self._overwrite(tensors[j], wanted)
        sizes = [
            c.inputs[c.main_input].shape.numel() for c in (old, new) if c.main_input is not None
        ]
        if len(set(sizes)) > 1 and match is self._first:
            self._misrouted.add(match)

    def _exited(self, match: Match, tensors: list[Tensor]) -> None:
        gaps, old = [], match.before
        for i, j in output_pairs(match).items():
            values = comparable(tensors[j])
            gap, wanted = closest(self._store.value(old.outputs[i]), values, self._tolerance)
            if not gap.agrees and wanted is not None:
                near = distance(old.outputs[i].summary, summary_of(values)) < 1e-6
                if near and match is not self._first:
                    continue  # the same values in another order, which a later call may expect
                if old.is_leaf and old.inputs and values.is_floating_point():
                    given = self._store.value(old.inputs[0])
                    if self._causes.explains_by_transpose(old, given, values - wanted):
                        self.transposed.add(match)
            gaps.append(gap)
            self._overwrite(tensors[j], wanted)
        if match in self._misrouted and not worst(gaps).agrees:
            self.fed_wrongly.add(match)
            self._unmended.update(match.after.callers())
        elif gaps and match.after not in self._unmended:
            self.own[match] = worst(gaps)

    def _overwrite(self, tensor: Tensor, wanted: Tensor | None) -> None:
        """Never a weight, which a call may return, nor a tensor whose elements repeat."""
        if wanted is None or not _memory(tensor) or _memory(tensor) in self._weights:
            return
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        if wanted.shape == tensor.shape and all(stride or size < 2 for size, stride in steps):
            tensor.detach().copy_(wanted)


def _memory(tensor: Tensor) -> int:
    """Where its storage begins, or 0 for a tensor that cannot simply be written to."""
    plain = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    simple = plain and type(tensor) in (Tensor, nn.Parameter)
    return tensor.untyped_storage().data_ptr() if simple else 0
