"""Randomness that changes the output in eval mode."""

from typing import Any

from torch import Tensor, fx

from modinspect.report.observations import CannotCheck, Draw
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.probes.experiment import Experiment, changed
from modinspect.runtime.probes.first_step import FirstStep, python_random_state
from modinspect.runtime.recording.recorder import Frame

_SEEDS = 16
_SEEDS_IF_LARGE = 4
# These follow the mode by themselves.
_OBEDIENT = ("Dropout", "DropPath", "StochasticDepth", "MultiheadAttention", "RReLU", "LSTM", "GRU")


def draws(experiment: Experiment, first: FirstStep) -> tuple[Draw, ...]:
    flow = first.flow
    counting = flow.useful | flow.behind(set(flow.choices))
    found = {op.fqn: op.name for op in reversed(flow.draws) if op in counting}
    suspects: dict[str, str | None] = dict(reversed(found.items()))
    if experiment.has_values:
        if not on_any_rank(bool(suspects) or first.python_drew) or not _varies(experiment):
            return ()
        if on_any_rank(not suspects):
            suspects |= _PythonDraws(experiment).fqns
    sure = not _mode_unknown(experiment) or any(
        "Dropout" in f.type for f in first.step.recorder.frames
    )
    return tuple(Draw(fqn=fqn, operator=name, sure=sure) for fqn, name in suspects.items())


def require_eval(experiment: Experiment, first: FirstStep) -> None:
    """A saved graph ignores `eval()`. Only what it does can show that it was saved in training."""
    if not (_mode_unknown(experiment) or experiment.has_graphs):
        return
    types = {op.frame.type for op in first.flow.draws if op.frame}
    if first.flow.batch_statistics or any(part in name for name in types for part in _OBEDIENT):
        raise CannotCheck("this graph was saved in train mode")


def _mode_unknown(experiment: Experiment) -> bool:
    """TorchScript's tracing keeps the flag. Exporting and torch.fx do not."""
    loaded = experiment.loaded
    if loaded.format == "pt2" or isinstance(loaded.module, fx.GraphModule):
        return True
    return loaded.fixed_mode and getattr(loaded.module, "training", False)


def _varies(experiment: Experiment) -> bool:
    before = experiment.outputs(experiment.inputs) or []
    for number in range(1, _SEEDS_IF_LARGE if experiment.is_large else _SEEDS):
        after = experiment.outputs(experiment.inputs, number) or []
        if on_any_rank(any(map(_differ, before, after))):
            return True
    return False


def _differ(before: Tensor, after: Tensor) -> bool:
    return before.shape != after.shape or bool(changed(before, after).any())


class _PythonDraws:
    """Runs a step to find the calls that draw from Python's or numpy's generator."""

    def __init__(self, experiment: Experiment) -> None:
        self.fqns: dict[str, None] = {}
        with experiment.step("eval") as step:
            self._state = python_random_state()
            step.recorder.listeners.append(self)
            step.forward(experiment.inputs)

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.exited(frame.parent or frame, None)

    def exited(self, frame: Frame, output: Any) -> None:
        if (state := python_random_state()) != self._state:
            self._state, self.fqns[frame.fqn] = state, None
