"""A trace with `--ops`, `--cost` or `--time`."""

from collections.abc import Callable

from msgspec.structs import replace

from modinspect.gc_control import collector_paused
from modinspect.report.cost import StepCost
from modinspect.report.model import ModelReport
from modinspect.runtime.cost.batches import largest_batch
from modinspect.runtime.cost.memory import upset_by_hooks
from modinspect.runtime.cost.meter import Meter
from modinspect.runtime.cost.peak import StepFailed, measure_peak
from modinspect.runtime.cost.timing import with_time
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.step import Step
from modinspect.settings.options import Options

Run = Callable[[Step, Inputs], None]


def measure(
    loaded: Loaded, inputs: Inputs, options: Options, trace: Callable[[Run], ModelReport]
) -> ModelReport:
    """`trace(run)` opens a step, has `run` take it forward and backward, and reports on it."""

    @collector_paused()
    def metered(*, saved: bool) -> ModelReport:
        meter = Meter(ops=options.ops, cost=options.cost, saved=saved)
        return meter.added_to(trace(meter.run))

    if options.ops or options.cost:
        report = metered(saved=options.backward)
    else:
        report = trace(lambda step, inputs: step.backward(step.forward(inputs)))
    if upset_by_hooks(report.error):
        report = metered(saved=False)
        if report.error is None:
            note = "Saved activations are not counted: torch.func does not let them be watched."
            report = replace(report, notes=(*report.notes, note))
    if report.cost is not None:
        report = _with_peak(loaded, inputs, options, report, report.cost)
    if options.time and report.error is None:
        return with_time(loaded, inputs, options, report)
    return report


def _with_peak(
    loaded: Loaded, inputs: Inputs, options: Options, report: ModelReport, cost: StepCost
) -> ModelReport:
    try:
        peak = measure_peak(loaded, inputs, options)
        cost = replace(cost, peak=peak.bytes, at_peak=peak.at)
        if options.fit is not None:
            batch, remarks = largest_batch(loaded, inputs, options, options.fit, report.calls)
            at_peak = replace(peak.at, remarks=(*remarks, *peak.at.remarks))
            cost = replace(cost, at_peak=at_peak, fit=options.fit, largest_batch=batch)
    except StepFailed as failure:
        if options.fit is not None:
            return replace(report, cost=cost, error=f"--fit has no answer: {failure}")
        return replace(report, notes=(*report.notes, f"The peak was not measured: {failure}"))
    return replace(report, cost=cost)
