"""lint's driver: the first step in each mode, which all its collectors share."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from modinspect.errors import InspectError, OwnFault
from modinspect.facts import CannotCheck, Need, types_of
from modinspect.report.trace import Run, Trace
from modinspect.runtime.events.bus import Collector
from modinspect.runtime.model import fake
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.session import has_group, on_any_rank
from modinspect.runtime.probes.experiment import Experiment
from modinspect.runtime.probes.failures import lacks_targets, refuses_the_mode
from modinspect.runtime.probes.first_step import FirstStep
from modinspect.runtime.step import Step
from modinspect.settings.options import Mode

FAILED = "the model failed to run"
# These follow the mode by themselves.
_OBEDIENT = ("Dropout", "DropPath", "StochasticDepth", "MultiheadAttention", "RReLU", "LSTM", "GRU")


class StepSource(NamedTuple):
    gives: Need
    make: Callable[["Runs"], Any]
    modes: tuple[Mode, ...]
    collector: type[Collector] | None


def from_steps(
    *modes: Mode, watching: type[Collector] | None = None
) -> Callable[[Callable[["Runs"], Any]], StepSource]:
    """For a function that returns a fact, or raises CannotCheck. It may make runs of its own.

    A first step is run in each of the `modes`, and has its own collector of the kind `watching`.
    """
    return lambda make: StepSource(types_of(make)["return"], make, modes, watching)


class Runs:
    """`experiment` is for eval mode. Training may have inputs of its own, with targets."""

    def __init__(
        self, experiment: Experiment, sources: Collection[StepSource], for_training: Inputs
    ) -> None:
        self.experiment = experiment
        self.notes = list(experiment.inputs.notes)
        self._sources = sources
        self._steps: dict[Mode, FirstStep] = {}
        modes = {mode for source in sources for mode in source.modes}
        self._refusal = ""
        try:
            if "train" in modes:
                self._steps["train"] = self._first_in_train(for_training)
        except InspectError as error:  # the model's own train() may refuse
            cause = None if isinstance(error, OwnFault) else error.__cause__
            if not (cause and self._is_given_in_eval() and refuses_the_mode(cause)):
                raise
            self._refusal = str(error).partition("\n")[0]
        # Only a model that runs in eval mode can be excused for failing in train mode.
        if "eval" in modes or on_any_rank(any(f.step.error for f in self._steps.values())):
            self._steps["eval"] = self._first_in_eval()

    def ran(self, mode: Mode) -> FirstStep:
        if mode == "train" and self._refusal:
            raise CannotCheck(self._refusal)
        first = self._steps[mode]
        if first.step.error is None:
            return first
        cause = first.step.error.partition("\n")[0]
        raise CannotCheck(f"in {mode} mode, {cause}" if self._is_excused(first) else FAILED)

    def in_eval(self) -> FirstStep:
        """A saved graph ignores `eval()`. Only what it does can show the mode that it has."""
        first = self.ran("eval")
        if self.experiment.mode_unknown or self.experiment.has_graphs:
            types = " ".join({op.frame.type for op in first.flow.draws if op.frame})
            if first.flow.batch_statistics or any(layer in types for layer in _OBEDIENT):
                raise CannotCheck("this graph was saved in train mode")
        return first

    def failure(self) -> BaseException | None:
        return next(filter(None, (first.step.exception for first in self._steps.values())), None)

    def whose_forward_ran(self) -> list[FirstStep]:
        if not any(first.forward_ran for first in self._steps.values()):
            raise CannotCheck(FAILED)
        return [first for first in self._steps.values() if first.forward_ran]

    def written_in_eval(self) -> set[str]:
        """The tensors that forward writes to in eval mode, as a layer that folds weights does."""
        return (self._steps.get("eval") or self._first(self.experiment, "eval")).written

    def trace(self) -> Trace:
        firsts = list(self._steps.values())
        if not firsts:
            return Trace()
        shown = next((first for first in firsts if not first.step.error), firsts[0])
        experiment = shown.experiment
        if experiment.norms_in_eval and "train" in self._steps:
            self.notes.append("The batch has one sample, so BatchNorm was kept in eval mode.")
        self.notes += [note for first in firsts for note in first.step.notes]
        return Trace(
            error=next(filter(None, map(self._error_of, firsts)), None),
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

    def _first(self, experiment: Experiment, mode: Mode, *, keep_graph: bool = False) -> FirstStep:
        kinds = [s.collector for s in self._sources if s.collector and mode in s.modes]
        first = FirstStep(experiment, mode, kinds, keep_graph=keep_graph)
        if experiment.takes_watching and not first.forward_ran and not has_group():
            experiment.takes_watching = False
            if (unwatched := self._first(experiment, mode, keep_graph=keep_graph)).forward_ran:
                self.experiment.takes_watching = False
                return unwatched
            experiment.takes_watching = True
        return first

    def _first_in_train(self, inputs: Inputs) -> FirstStep:
        experiment = self.experiment.with_inputs(inputs)
        first = self._first(experiment, "train")
        if on_any_rank(first.forward_ran and first.step.error is not None):
            # Only a graph that was kept can show in which call the backward pass failed.
            return self._first(experiment, "train", keep_graph=True)
        return first

    def _first_in_eval(self) -> FirstStep:
        """A model that sets itself up from its first batch is judged on its second."""
        cold = self.experiment
        first = self._first(cold, "eval")
        if on_any_rank(first.changed_state and first.forward_ran):
            warm = cold.with_inputs(cold.inputs)
            warm.warms_up = True
            second = self._first(warm, "eval")
            is_shorter = second.operators < first.operators
            if on_any_rank(is_shorter) and not on_any_rank(not second.forward_ran):
                self.experiment, second.cold = warm, first
                return second
        return first

    def _error_of(self, first: FirstStep) -> str | None:
        failed = first.later_failure or first.step
        if failed.error is None or self._is_excused(first, failed):
            return None
        return "\n".join(filter(None, (failed.error, first.experiment.inputs.advice)))

    def _is_given_in_eval(self) -> bool:
        mode, module = self.experiment.options.mode, self.experiment.loaded.module
        return mode == "eval" if mode else not getattr(module, "training", True)

    def _is_excused(self, first: FirstStep, failed: Step | None = None) -> bool:
        error, experiment = (failed or first.step).exception, first.experiment
        others = [other for other in self._steps.values() if other is not first]
        if error is None or any(other.step.error for other in others):
            return False
        in_eval = self._is_given_in_eval()
        if first.mode == "eval":  # as with `return_loss=True`, which only training may ask for
            return bool(others) and not in_eval and refuses_the_mode(error)
        if not experiment.has_values and fake.needs_values(error):
            return True  # the limit is ours
        if in_eval and refuses_the_mode(error):
            return True
        return (in_eval or experiment.inputs.guess is not None) and lacks_targets(error)
