"""Runs of the second model that measure each paired call against the first model's values."""

from collections.abc import Collection, Iterator

from torch import Tensor

from modinspect.names import groups_by
from modinspect.runtime.equivalence.causes import Causes
from modinspect.runtime.equivalence.closeness import Gap, Tolerance, closest, worst
from modinspect.runtime.equivalence.forward_pass import (
    Activations,
    Called,
    Key,
    distance,
    summary_of,
)
from modinspect.runtime.equivalence.matches import Match
from modinspect.runtime.equivalence.pairing import pair_tensors
from modinspect.runtime.equivalence.sides import Side
from modinspect.runtime.equivalence.values import comparable
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.storages import is_ordinary

_SAME_VALUES = 1e-6


def output_pairs(match: Match) -> dict[int, int]:
    old, new = match.before, match.after
    alike = (old.type, len(old.outputs)) == (new.type, len(new.outputs)) and old.fqn == new.fqn
    pairs = pair_tensors(old.outputs, new.outputs, strict=old.parent is None or alike)
    return pairs or ({0: 0} if old.outputs and new.outputs else {})


def measure_outputs(
    model: Side, inputs: Inputs, matches: list[Match], store: Activations, tolerance: Tolerance
) -> dict[Match, list[Gap]]:
    """A gap for each of a match's `output_pairs`."""
    exits, gaps = groups_by(matches, lambda match: match.after.key), {}

    def visit(call: Called, is_exit: bool, tensors: list[Tensor]) -> None:
        for match in exits.get(call.key, ()) if is_exit else ():
            if len(tensors) == len(match.after.outputs):
                gaps[match] = [
                    closest(reference, comparable(tensor), tolerance)[0]
                    for reference, tensor in _outputs(match, tensors, store)
                ]

    model.run(inputs, visit=visit)
    return gaps


def _outputs(
    match: Match, tensors: list[Tensor], store: Activations
) -> Iterator[tuple[Tensor, Tensor]]:
    """The first model's value, and the second's own tensor."""
    for i, j in output_pairs(match).items():
        yield match.share(0, store.value(match.before.outputs[i])), match.share(1, tensors[j])


class Isolation:
    """Each call on the first model's values, so that a difference is the call's own.

    Whatever enters or leaves a paired call is overwritten with the first model's value. Where that
    cannot be done, as with another shape, the calls that the value reaches are not judged.
    """

    def __init__(
        self,
        matches: list[Match],
        agreeing: Collection[Match],
        store: Activations,
        tolerance: Tolerance,
        causes: Causes,
    ) -> None:
        self.own: dict[Match, Gap] = {}
        self.fed: dict[Match, Gap] = {}  # of the main input
        self.fed_wrongly: dict[Match, Gap] = {}
        self.other_inputs: dict[Match, str] = {}  # the name of a further input that differs
        self.transposed: set[Match] = set()
        self._entries = groups_by(matches, lambda match: match.firsts[1].key)
        self._exits = groups_by(matches, lambda match: match.after.key)
        self._first = next((match for match in matches if match not in agreeing), None)
        self._agreeing, self._store, self._tolerance = agreeing, store, tolerance
        self._causes = causes
        self._astray = False  # the last value was wrong, and stayed so
        self._spoiled: set[Called] = set()  # the calls that such a value was in
        self._weights: set[int] = set()
        self._given: dict[Key, set[int]] = {}  # the memory of each call's inputs

    def run(self, model: Side, inputs: Inputs) -> None:
        def visit(call: Called, is_exit: bool, tensors: list[Tensor]) -> None:
            if call.parent is None and not is_exit:  # only now are they in the step's dtype
                self._weights = {_memory(tensor) for _, _, tensor in model.tree.tensors()}
                return
            if not is_exit:
                self._given[call.key] = set(map(_memory, tensors))
            for match in (self._exits if is_exit else self._entries).get(call.key, ()):
                if is_exit and len(tensors) == len(match.after.outputs):
                    self._exited(match, tensors)
                elif not is_exit and len(tensors) == len(match.firsts[1].inputs):
                    self._entered(match, tensors)

        model.run(inputs, visit=visit)

    def _entered(self, match: Match, tensors: list[Tensor]) -> None:
        old, new = match.firsts
        if not (old.inputs and new.inputs):
            return
        pairs = pair_tensors(old.inputs, new.inputs, strict=False)
        main = old.main_input
        for i, j in (pairs if main in pairs else {main: new.main_input} | pairs).items():
            values = comparable(tensors[j])
            stored = self._store.value(old.inputs[i])
            if stored.is_floating_point() and values.is_floating_point():
                stored = stored.to(values.dtype)  # B can be given nothing finer
            gap, wanted = closest(stored, values, self._tolerance)
            if i != main:
                if not gap.agrees:
                    self.other_inputs.setdefault(match, old.inputs[i].name or f"number {i + 1}")
            elif gap.agrees:
                self.fed[match] = gap
                self._overwrite(tensors[j], wanted)
            elif match not in self._agreeing:
                if not self._astray:
                    self.fed_wrongly[match] = gap
                # A right value in the wrong place is left alone, as other calls may need it.
                misrouted = self._store.look_up(None, values, self._tolerance).twins
                if misrouted or not self._overwrite(tensors[j], wanted):
                    self._spoiled.update((match.after, *match.after.callers()))

    def _exited(self, match: Match, tensors: list[Tensor]) -> None:
        gaps, old, self._astray = [], match.before, False
        for reference, tensor in _outputs(match, tensors, self._store):
            values = comparable(tensor)
            gap, wanted = closest(reference, values, self._tolerance)
            if not gap.agrees and wanted is not None:
                near = distance(summary_of(reference), summary_of(values)) < _SAME_VALUES
                if near and match is not self._first:
                    continue  # the same values in another order, which a later call may expect
                if old.is_leaf and old.inputs and values.is_floating_point():
                    given = self._store.value(old.inputs[0])
                    if self._causes.explains_by_transpose(old, given, values - wanted):
                        self.transposed.add(match)
            gaps.append(gap)
            if not gap.agrees and _memory(tensor) in self._given.get(match.after.key, ()):
                # It returns its input, so writing to that also changes what its caller holds.
                self._spoiled.update(match.after.callers())
            self._astray |= not self._overwrite(tensor, wanted) and not gap.agrees
        if match.after not in self._spoiled and gaps:
            self.own[match] = worst(gaps)
        elif worst(gaps).agrees:
            self.fed_wrongly.pop(match, None)  # it takes its input in another form
        if self._astray:
            self._spoiled.update(match.after.callers())

    def _overwrite(self, tensor: Tensor, wanted: Tensor | None) -> bool:
        """Never a weight, which a call may return, nor a tensor whose elements repeat."""
        if wanted is None or not _memory(tensor) or _memory(tensor) in self._weights:
            return False
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        if wanted.shape != tensor.shape or not all(step or size < 2 for size, step in steps):
            return False
        tensor.detach().copy_(wanted)
        return True


def _memory(tensor: Tensor) -> int:
    """Where its storage begins, or 0 for a tensor that cannot simply be written to."""
    return tensor.untyped_storage().data_ptr() if is_ordinary(tensor) else 0
