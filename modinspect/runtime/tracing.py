"""From a target to the report of `trace`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from modinspect import fitting
from modinspect.garbage import collector_paused
from modinspect.options import Options
from modinspect.report.model import ModelReport, Run
from modinspect.runtime import distributed
from modinspect.runtime.inputs import Inputs
from modinspect.runtime.inputs.resolve import resolve_inputs
from modinspect.runtime.loading import Loaded, WeightsOnly, load
from modinspect.runtime.step import Step
from modinspect.summary import summarize


def trace_target(
    name: str, target: Any, options: Options, given: Inputs | None, *, subtrees: bool
) -> ModelReport:
    try:
        loaded = load(target, options)
    except WeightsOnly as error:
        return replace(summarize(name, error.inventory, subtrees=True), error=str(error))
    if problem := misfit(loaded):
        return ModelReport(target=name, format=loaded.format, error=problem)
    inputs = resolve_inputs(loaded, options, given)
    return trace_loaded(name, loaded, inputs, options, subtrees=subtrees)


def misfit(loaded: Loaded) -> str | None:
    """Why the weights cannot stand for the model. Spare keys alone do no harm."""
    mismatch = loaded.mismatch
    if mismatch is None or not (mismatch.missing or mismatch.misshapen):
        return None
    lines = ["The weights do not fit the model.", *fitting.explain(mismatch), *loaded.notes]
    return "\n".join([*lines, "Check --model, --init and --key."])


@collector_paused()
def trace_loaded(
    name: str, loaded: Loaded, inputs: Inputs, options: Options, *, subtrees: bool = False
) -> ModelReport:
    loaded = replace(loaded, through_wrappers=distributed.in_session())
    trace = partial(_trace, name, loaded, inputs, options, subtrees)
    if options.ops or options.cost or options.time:
        from modinspect.runtime.operators.measuring import measure

        return measure(loaded, inputs, options, trace)
    return trace(lambda step, inputs: step.backward(step.forward(inputs)))


def _trace(
    name: str,
    loaded: Loaded,
    inputs: Inputs,
    options: Options,
    subtrees: bool,
    run: Callable[[Step, Inputs], None],
) -> ModelReport:
    with Step(loaded, options) as step:
        training = getattr(step.tree.modules[0], "training", None)
        run(step, inputs)
        report = summarize(name, step.inventory(), subtrees=subtrees)
    fit = fitting.explain(loaded.mismatch) if loaded.mismatch else ()
    return replace(
        report,
        error=step.error and "\n".join(filter(None, (step.error, inputs.advice))),
        calls=(step.traffic or step.recorder).calls(),
        backward=step.backward_order,
        uncalled=() if step.error else step.uncalled(),
        notes=tuple(dict.fromkeys((*report.notes, *fit, *inputs.notes, *step.notes))),
        run=Run(
            mode=None if loaded.fixed_mode or training is None else "train" if training else "eval",
            backward=step.ran_backward,
            fake=step.fake_mode is not None,
            guess=inputs.guess,
        ),
    )
