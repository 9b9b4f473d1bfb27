"""From a loaded model to the report of `trace`."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from modinspect.compare import mismatch as mismatches
from modinspect.gc_control import collector_paused
from modinspect.report.model import ModelReport
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.session import in_session
from modinspect.runtime.step import Step
from modinspect.settings.options import Options
from modinspect.tensors.summary import summarize


@collector_paused()
def trace_loaded(
    name: str, loaded: Loaded, inputs: Inputs, options: Options, *, subtrees: bool = False
) -> ModelReport:
    loaded = replace(loaded, through_wrappers=in_session())
    trace = partial(_trace, name, loaded, inputs, options, subtrees)
    if options.ops or options.cost or options.time:
        from modinspect.runtime.cost.measuring import measure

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
        run(step, inputs)
        report = summarize(name, step.inventory(), subtrees=subtrees)
    fit = mismatches.explain(loaded.mismatch) if loaded.mismatch else ()
    return replace(report, notes=(*report.notes, *fit)).with_trace(step.trace(inputs))
