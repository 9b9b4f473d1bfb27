"""The first step in each mode, which every probe shares, and what a probe is."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from modinspect.report.observations import CannotCheck
from modinspect.report.trace import Run, Trace
from modinspect.runtime.probes.draws import require_eval
from modinspect.runtime.probes.experiment import Experiment
from modinspect.runtime.probes.first_step import FirstStep, Observer
from modinspect.settings.options import Mode

FAILED = "the model failed to run"


class Probe(NamedTuple):
    """How one question is answered. `answer` raises CannotCheck if it has no answer.

    The `observer` watches the first step of each of the `modes`, and what it enters as is kept in
    that step's `observed`, under the question's name.
    """

    answer: Callable[["Runs"], Any]
    modes: tuple[Mode, ...] = ()
    observer: Observer | None = None


class Runs:
    def __init__(self, experiment: Experiment, probes: Mapping[str, Probe]) -> None:
        self.experiment = experiment
        self.notes = list(experiment.inputs.notes)
        self._steps: dict[Mode, FirstStep] = {}
        for mode in ("train", "eval"):
            if wanting := {q: probe for q, probe in probes.items() if mode in probe.modes}:
                observers = {q: probe.observer for q, probe in wanting.items() if probe.observer}
                self._steps[mode] = FirstStep(experiment, mode, observers)

    def trace(self) -> Trace:
        experiment, firsts = self.experiment, list(self._steps.values())
        if not firsts:
            return Trace()
        errors = [f.step.error for f in firsts if f.step.error and not self._is_excused(f)]
        shown = next((first for first in firsts if not first.step.error), firsts[0])
        if experiment.norms_in_eval and "train" in self._steps:
            self.notes.append("The batch has one sample, so BatchNorm was kept in eval mode.")
        self.notes += [note for first in firsts for note in first.step.notes]
        error = "\n".join(filter(None, (errors[0], experiment.inputs.advice))) if errors else None
        return Trace(
            error=error,
            calls=shown.step.recorder.calls(),
            backward=shown.step.backward_order,
            uncalled=() if shown.step.error else shown.step.uncalled(),
            notes=tuple(dict.fromkeys(self.notes)),
            run=Run(
                mode=None if experiment.loaded.fixed_mode else shown.mode,
                backward=shown.step.ran_backward,
                fake=not experiment.has_values,
                guess=experiment.inputs.guess,
            ),
        )

    def _is_excused(self, first: FirstStep) -> bool:
        """Training may need targets that a guess cannot know, or values that --fake has not."""
        experiment, other = self.experiment, self._steps.get("eval")
        if first.mode != "train" or other is None or other.step.error:
            return False
        weak = experiment.inputs.guess is not None or not experiment.has_values
        return experiment.options.mode == "eval" or (weak and not first.forward_ran)

    def ran(self, mode: Mode) -> FirstStep:
        first = self._steps[mode]
        if first.step.error is None:
            return first
        cause = first.step.error.partition("\n")[0]
        raise CannotCheck(f"in train mode, {cause}" if self._is_excused(first) else FAILED)

    def in_eval(self) -> FirstStep:
        first = self.ran("eval")
        require_eval(self.experiment, first)
        return first

    def whose_forward_ran(self) -> list[FirstStep]:
        if not any(first.forward_ran for first in self._steps.values()):
            raise CannotCheck(FAILED)
        return [first for first in self._steps.values() if first.forward_ran]
