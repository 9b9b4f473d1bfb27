"""Chooses the runs that the questions need, and gathers the answers."""

from collections.abc import Callable, Collection
from typing import Any

from msgspec.structs import replace
from torch import jit

from modinspect.errors import InspectError
from modinspect.report.observations import NonFinite, Observations, Question, Stray
from modinspect.report.trace import Run, Trace
from modinspect.runtime.inputs.resolve import resolve_inputs
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.probes.attributes import Attributes
from modinspect.runtime.probes.draws import draws, require_eval
from modinspect.runtime.probes.experiment import Bench, Unanswered, is_own_code
from modinspect.runtime.probes.first_step import FirstStep
from modinspect.runtime.probes.gradients import gradients
from modinspect.runtime.probes.mixing import mixing
from modinspect.runtime.probes.non_finite import non_finite
from modinspect.runtime.probes.strays import moved_by_forward
from modinspect.runtime.step import Step
from modinspect.settings.options import Mode, Options

_MODES: dict[Question, tuple[Mode, ...]] = {
    "gradients": ("train",),
    "draws": ("eval",),
    "mixing": ("eval",),
    "read": ("train", "eval"),
    "non_finite": ("train", "eval"),
}
_FAILED = "the model failed to run"


def examine(
    loaded: Loaded,
    options: Options,
    given: Inputs | None,
    questions: Collection[Question],
    traced: Options | None = None,
) -> tuple[Observations, Trace]:
    """With `traced`, the calls of the trace are those of a run with these options."""
    tree = Tree(loaded.module)
    seen = Observations(
        cycles=tuple(tree.cycles),
        held=Attributes(tree).strays(),
        own_code=frozenset(tree.fqn(module) for module in tree.modules if is_own_code(module)),
        ddp_told=any(getattr(w, "find_unused_parameters", False) for w in tree.wrappers),
        fixed_mode=loaded.fixed_mode,
        saved_in_eval=loaded.fixed_mode and not getattr(loaded.module, "training", False),
        scripted=any(isinstance(module, jit.ScriptModule) for module in tree.modules),
    )
    asked = [question for question in _MODES if question in questions]
    if not asked and traced is None:
        return seen, Trace()
    try:
        # Eval mode asks the least of its inputs: no targets, and any batch size.
        inputs = resolve_inputs(loaded, replace(options, mode="eval"), given)
        examination = _Examination(Bench(loaded, options, inputs), seen)
        seen = examination.answer(asked)
    except InspectError as error:
        unanswered = dict.fromkeys(asked, _FAILED)
        return replace(seen, unanswered=unanswered), Trace(error=str(error))
    report = examination.report()
    if traced is not None:
        with Step(loaded, traced) as step:
            step.backward(step.forward(inputs))
        trace = step.trace(inputs)
        report = replace(trace, error=report.error or trace.error, notes=report.notes)
    return seen, report


class _Examination:
    def __init__(self, bench: Bench, seen: Observations) -> None:
        self._bench, self._seen = bench, seen
        self._steps: dict[Mode, FirstStep] = {}
        self._notes = list(bench.inputs.notes)

    def answer(self, asked: list[Question]) -> Observations:
        for mode in dict.fromkeys(mode for question in asked for mode in _MODES[question]):
            self._steps[mode] = FirstStep(self._bench, mode)
        probes: dict[Question, Callable[[], Any]] = {
            "gradients": lambda: gradients(self._bench, self._ran("train")),
            "draws": lambda: draws(self._bench, self._in_eval()),
            "mixing": lambda: mixing(self._bench, self._in_eval(), self._notes),
            "read": self._strays,
            "non_finite": self._non_finite,
        }
        answers: dict[str, Any] = {}
        unanswered = {}
        for question in asked:
            try:
                answers[question] = probes[question]()
            except Unanswered as reason:
                unanswered[question] = str(reason)
        inputs = self._bench.inputs
        return replace(
            self._seen,
            unanswered=unanswered,
            guessed=inputs.guess is not None,
            synthetic=inputs.synthetic,
            left_out=inputs.left_out,
            **answers,
        )

    def report(self) -> Trace:
        bench, firsts = self._bench, list(self._steps.values())
        if not firsts:
            return Trace()
        errors = [f.step.error for f in firsts if f.step.error and not self._is_excused(f)]
        shown = next((first for first in firsts if not first.step.error), firsts[0])
        if bench.norms_in_eval and "train" in self._steps:
            self._notes.append("The batch has one sample, so BatchNorm was kept in eval mode.")
        self._notes += [note for first in firsts for note in first.step.notes]
        error = "\n".join(filter(None, (errors[0], bench.inputs.advice))) if errors else None
        return Trace(
            error=error,
            calls=shown.step.recorder.calls(),
            backward=shown.step.backward_order,
            uncalled=() if shown.step.error else shown.step.uncalled(),
            notes=tuple(dict.fromkeys(self._notes)),
            run=Run(
                mode=None if bench.loaded.fixed_mode else shown.mode,
                backward=shown.step.ran_backward,
                fake=not bench.has_values,
                guess=bench.inputs.guess,
            ),
        )

    def _is_excused(self, first: FirstStep) -> bool:
        """Training may need targets that a guess cannot know, or values that --fake has not."""
        bench, other = self._bench, self._steps.get("eval")
        if first.mode != "train" or other is None or other.step.error:
            return False
        weak = bench.inputs.guess is not None or not bench.has_values
        return bench.options.mode == "eval" or (weak and not first.forward_ran)

    def _ran(self, mode: Mode) -> FirstStep:
        first = self._steps[mode]
        if first.step.error is None:
            return first
        cause = first.step.error.partition("\n")[0]
        raise Unanswered(f"in train mode, {cause}" if self._is_excused(first) else _FAILED)

    def _in_eval(self) -> FirstStep:
        first = self._ran("eval")
        require_eval(self._bench, first)
        return first

    def _whose_forward_ran(self) -> list[FirstStep]:
        if not any(first.forward_ran for first in self._steps.values()):
            raise Unanswered(_FAILED)
        return [first for first in self._steps.values() if first.forward_ran]

    def _strays(self) -> tuple[Stray, ...]:
        known = {stray.name for stray in self._seen.held}
        found = []
        for first in self._whose_forward_ran():
            fresh = [stray for stray in first.strays if stray.name not in known]
            known.update(stray.name for stray in fresh)
            plain = on_any_rank(any(stray.kind == "tensor" for stray in fresh))
            moved = moved_by_forward(self._bench, first.mode) if plain else set()
            found += [stray for stray in fresh if stray.kind != "tensor" or stray.name not in moved]
        return tuple(found)

    def _non_finite(self) -> NonFinite | None:
        if not self._bench.has_values:
            raise Unanswered("--fake has no values")
        for first in self._whose_forward_ran():
            if on_any_rank(not first.finite):
                found = non_finite(self._bench, first.mode)
                if on_any_rank(found is not None):
                    return found
        return None
