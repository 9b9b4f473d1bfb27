"""`diff --outputs`: whether two models compute the same, on inputs that can tell."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Literal

from msgspec.structs import replace

from modinspect.errors import InspectError
from modinspect.names import groups_by
from modinspect.progress import progress
from modinspect.report import changes
from modinspect.report.changes import Change, DiffReport, Gradients, GraphBreak, Outputs, Pair
from modinspect.runtime import private
from modinspect.runtime.equivalence.caches import are_alike, compare_caches, result_of
from modinspect.runtime.equivalence.calls import CallComparison
from modinspect.runtime.equivalence.closeness import Tolerance, closest
from modinspect.runtime.equivalence.forms import explaining, in_form, noting_graph_breaks
from modinspect.runtime.equivalence.gradients import GradientComparison
from modinspect.runtime.equivalence.precision import CALIBRATED, coarsest
from modinspect.runtime.equivalence.returned import Result, Returned
from modinspect.runtime.equivalence.shared_inputs import optional_mask, shared_inputs
from modinspect.runtime.equivalence.sides import RunFailed, Side
from modinspect.runtime.equivalence.trials import Trial, Trials
from modinspect.runtime.equivalence.values import Values
from modinspect.runtime.model.inputs import Inputs
from modinspect.settings.options import Form
from modinspect.text import some


def compare_outputs(
    first: Side,
    second: Side,
    atol: float | None = None,
    rtol: float | None = None,
    given: Inputs | None = None,
    form: Form | None = None,
    *,
    backward: bool = False,
) -> DiffReport:
    """`form` is what the second side is made into."""
    if backward and "onnx" in (form, first.loaded.format, second.loaded.format):
        raise InspectError("--backward compares gradients, and an ONNX model has none.")
    with progress("Comparing outputs"):
        return _Comparison(first, second, given, form, (atol, rtol)).report(backward=backward)


class _Comparison:
    def __init__(
        self,
        first: Side,
        second: Side,
        given: Inputs | None,
        form: Form | None,
        tolerances: tuple[float | None, float | None],
    ) -> None:
        shared = shared_inputs(first, second, given)
        trials = Trials(first, second, shared)
        # Weights that both read from files of one dtype were rounded alike.
        signs = _signs(first) | _signs(second) | (first.stored_dtypes ^ second.stored_dtypes)
        self.tolerance = Tolerance(coarsest(signs), *tolerances)
        self.notes: list[str] = []
        self.tried: list[Trial] = []
        # These are by place in `tried`.
        self.results: dict[int, Result] = {}
        self.unrun: dict[int, Literal["fails", "fixed", "refused"]] = {}
        self.failures: dict[int, str] = {}
        self.graph_breaks: list[GraphBreak] | None = [] if form == "compiled" else None
        masks = optional_mask(first, shared.first), optional_mask(second, shared.second)
        if form:
            second = in_form(second, form, shared.second, any_size=not shared.are_fixed)
        self.sides = first, second
        with ExitStack() as stack:
            if self.graph_breaks is not None:
                stack.enter_context(noting_graph_breaks(second, self.graph_breaks))
            self._try_first(trials.first(), form)
            for trial in trials.draws():
                self._try(trial)
            # The latest draw, since the example that comes with a graph may be all zeros.
            draw = self.tried[place := max(self.results)]
            if padded := trials.padded(draw):
                self._try(padded)
                # Padding at the end changes nothing for a causal model, even if it drops the mask.
                if self._changed_nothing(place) and (padded := trials.padded(draw, at_start=True)):
                    self._try(padded)
            elif any(masks) and not shared.are_fixed and any(t.dim() < 4 for t in draw.tensors):
                name = masks[0] or masks[1]
                self.notes.append(f"Padding was not tried: no {name} was found that both take.")
            for trial in trials.other_sizes():
                self._try(trial)

    def _try_first(self, trial: Trial, form: Form | None) -> None:
        old = self.sides[0].returns(trial.inputs.first)
        with explaining(self.sides[1].name, form) if form else ExitStack():
            new = self.sides[1].returns(trial.inputs.second)
        for side, values in zip(self.sides, (old, new), strict=True):
            if not any(tensor.numel() for _, tensor in values.outputs):
                raise InspectError(f"{side.name} returns no values: there is nothing to compare.")
        self.tried.append(trial)
        self.results[0] = result_of(old, new, trial.kept)

    def _try(self, trial: Trial) -> None:
        returned, errors = dict[str, Values](), dict[str, RunFailed]()
        runs = zip("AB", self.sides, trial.inputs[:2], strict=True)
        for letter, side, inputs in sorted(runs, key=lambda run: run[1].is_compiled):
            try:
                # Compiling for a size that the model refuses is slow, and logs an error.
                if side.is_compiled and not returned:
                    side.returns(inputs, compiled=False)
                returned[letter] = side.returns(inputs)
            except RunFailed as error:
                errors[letter] = error
        at = len(self.tried)
        self.tried.append(trial)
        if not errors:
            self.results[at] = result_of(returned["A"], returned["B"], trial.kept)
        elif len(errors) == 2:
            self.unrun[at] = "refused"
        else:
            ((letter, failure),) = errors.items()
            self.unrun[at] = "fixed" if failure.size_is_fixed else "fails"
            if not failure.size_is_fixed:
                self.failures[at] = f"Only {letter} fails. {failure}"

    def _changed_nothing(self, place: int) -> bool:
        """Whether the latest trial, a padded one, left A's outputs as they were at `place`."""
        plain, (padded, _, kept, _) = self.results[place].first, self.results[max(self.results)]
        if kept is None:
            return False
        return all(
            was.shape[:2] == now.shape[:2] == kept.shape
            and closest(was[kept], now[kept], Tolerance(self.tolerance.precision))[0].agrees
            for (_, was), (_, now) in zip(plain[:1], padded[:1], strict=False)
        )

    def report(self, *, backward: bool) -> DiffReport:
        first, second = self.sides
        returned = self._judge(self.results)
        faults = self.failures | returned.faults
        values = [tensor for result in self.results.values() for _, tensor in result.first]
        if not faults and not any(value.isfinite().any() for value in values):
            raise InspectError("Both models return only NaN or infinity, which shows nothing.")
        if not faults and not any(value.any() for value in values):
            self.notes.append("Both models return only zeros, so their agreement says little.")
        calls, rows = self._calls(faults, returned)
        caches = {} if faults else self._caches(calls)
        faults |= {at: row.cause for at, row in caches.items() if row.cause}
        if caches:
            largest = max(caches, key=lambda at: caches[at].max_abs or 0)
            returned.rows.append(row := caches[min(faults, default=largest)])
            if faults:
                rows = (*rows[:-1], replace(row, before="", after="", types=rows[-1].types))
        gradients = self._gradients(calls) if backward and not faults else None
        if backward and faults:
            self.notes.append("The gradients were not compared, since the outputs differ.")
        outputs = Outputs(
            agree=not faults and not (gradients and gradients.first),
            mode=first.options.mode or "eval",
            guess=self.tried[0].inputs.first.guess,
            precision=self.tolerance.precision,
            atol=self.tolerance.atol,
            rtol=self.tolerance.rtol,
            spread_tol=self.tolerance.limits.spread if self.tolerance.is_default else None,
            returned=tuple(returned.rows),
            calls=rows,
            trials=tuple(self._trials(faults)),
            gradients=gradients,
            graph_breaks=None if self.graph_breaks is None else tuple(self.graph_breaks),
        )
        found = [_change("outputs", outputs.first_difference)] if faults else []
        found += [_change("gradients", gradients.first)] if gradients and gradients.first else []
        notes = (*self._remarks(calls, returned, agree=not faults), *self.notes)
        return DiffReport(
            before=first.name, after=second.name, changes=(*found,), notes=notes, outputs=outputs
        )

    def _judge(self, results: dict[int, Result]) -> Returned:
        passes = (side.first_pass for side in self.sides if side.loaded.format != "onnx")
        return Returned(results, self.tolerance, next((p.operations for p in passes), []))

    def _calls(
        self, faults: dict[int, str], returned: Returned
    ) -> tuple[CallComparison, tuple[Pair, ...]]:
        """On the first trial that differs. A fault that no inner call shows is the root's."""
        at = min(faults, default=0)
        trial, cause = self.tried[at], None
        if at in self.failures or (faults and returned.is_lost):
            cause = faults[at]
        elif faults and private.compiler_is_loaded():
            pairs = zip(self.sides, trial.inputs[:2], strict=True)
            old, new = (side.returns(inputs, compiled=False) for side, inputs in pairs)
            plain, compiled = result_of(old, new, trial.kept), self.results[at]
            earlier = {place: result for place, result in self.results.items() if place < at}
            moved = dict(enumerate(map(Result, plain[:2], compiled[:2])))
            if self._judge(moved).faults and at not in self._judge(earlier | {at: plain}).faults:
                cause = "Uncompiled, the two agree: compiling makes the difference."
        inputs = self.tried[0].inputs if cause else trial.inputs
        agree = bool(cause) or not faults
        calls = CallComparison(self.sides, inputs, self.tolerance, agree=agree)
        *inner, root = calls.rows()
        if any(side.is_compiled for side in self.sides) and agree:
            inner = []  # they were seen uncompiled, and say nothing of what ships
        is_unseen = self._are_opaque() or root.max_abs == 0
        if agree or is_unseen or not inner:
            sizes = [row for row in returned.rows if row.verdict != "unpaired"]
            largest = max(sizes, key=lambda row: (row.verdict == "differs", row.max_abs or 0))
            if not cause or largest.verdict == "differs":
                root = replace(root, max_abs=largest.max_abs, relative=largest.relative)
            else:
                root = replace(root, max_abs=None, relative=None)
        if faults and (cause or is_unseen):
            root = replace(root, verdict="differs", cause=cause or faults[at] or None)
        return calls, (*([] if self._are_opaque() else inner), root)

    def _caches(self, calls: CallComparison) -> dict[int, Pair]:
        """Of models whose other outputs agree."""
        rows = compare_caches(self.results, self.tolerance)
        reason = None if are_alike(self.results[0]) else "the two do not return the same kind"
        differs = any(row.cause for row in rows.values())
        caches = zip(self.sides, self.results[0].caches, strict=True)
        unfilled = (t.shape[-2:] in s.first_pass.unfilled for s, cache in caches for _, t in cache)
        if differs and any(unfilled):
            rows, reason = {}, "it differs, but torch.empty made it, so its spare room is arbitrary"
        # A scale or a rotation that is moved from one layer to the next changes what is cached.
        elif differs and calls.harmless():
            rows, reason = {}, "it differs, but so do inner values that have no effect"
        if reason:
            self.notes.append(f"The key-value cache was left out: {reason}.")
        return rows

    def _are_opaque(self) -> bool:
        return any(side.loaded.format == "onnx" for side in self.sides)

    def _gradients(self, calls: CallComparison) -> Gradients:
        """On the last draw, and on the padded inputs."""
        ran = groups_by(self.results, lambda at: self.tried[at].purpose)
        found = []
        for at in (ran[self.tried[0].purpose][-1], *ran.get("padding", ())):
            comparison = GradientComparison(self.sides, self.tried[at], self.results[at], calls)
            found.append(comparison.compare())
        if comparison.unpaired:
            lone = some(comparison.unpaired)
            self.notes.append(f"No weight of B stands for these, so they were left out: {lone}.")
        return next((each for each in found if each.first), found[0])

    def _trials(self, faults: dict[int, str]) -> Iterator[changes.Trial]:
        for at, trial in enumerate(self.tried):
            verdict = self.unrun.get(at) or ("differs" if at in faults else "agrees")
            yield changes.Trial(purpose=trial.purpose, inputs=trial.shapes, verdict=verdict)

    def _remarks(self, calls: CallComparison, returned: Returned, *, agree: bool) -> Iterator[str]:
        has_calls = any(len(run.calls) > 1 for run in calls.runs)
        for letter, side, run in zip("AB", self.sides, calls.runs, strict=True):
            is_training = side.loaded.fixed_mode and getattr(side.loaded.module, "training", False)
            if is_training and not side.takes_flat_inputs:
                yield f"{side.name} is a graph that may have been saved in train mode."
            if side.is_compiled:
                yield (
                    f"{letter} ran compiled, which shows no inner calls. "
                    "A difference is traced through the uncompiled model, if that has it too."
                )
            elif side.loaded.format == "onnx" or (has_calls and len(run.calls) == 1):
                yield f"{letter} shows no inner calls, so only what it returns was compared."
            is_static = not CALIBRATED.isdisjoint(_signs(side))
            if agree and is_static and not self.tried[0].inputs.are_fixed:
                yield (
                    f"{letter} rounds activations to calibrated ranges, which random inputs "
                    "cannot test. Give real ones with --input-file."
                )
        if agree and returned.reshaped:
            yield f"{next(iter(returned.reshaped.values()))} They were compared after reshaping."
        if agree and (settings := calls.changed_settings()):
            yield f"Settings differ, within the tolerance on these inputs: {some(settings, 2)}."


def _signs(side: Side) -> set[str]:
    declared = getattr(side.loaded.module, "signs_of_precision", ())
    return {*side.first_pass.signs_of_precision, *declared, side.options.dtype or ""}


def _change(kind: str, first: Pair) -> Change:
    size = "differs" if first.max_abs is None else f"differs by {first.max_abs:.2g}"
    names = (first.before or "", first.after or "")
    return Change(kind=kind, names=names, message=f"{size}. {first.cause or ''}".strip())
