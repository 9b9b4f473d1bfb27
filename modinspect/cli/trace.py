"""`modinspect trace`."""

from functools import partial
from typing import Annotated

from typer import Argument

from modinspect.cli.command import CLEAN, FAILED, command
from modinspect.cli.flags import LOADING, MEASURING, PRECISION, RANKS, RUNNING, SHOWING, TARGET
from modinspect.cli.output import Output
from modinspect.settings.options import Typed


@command(*LOADING, *RUNNING, "backward", *PRECISION, *MEASURING, *RANKS, *SHOWING, "names")
def trace(
    typed: Typed,
    output: Output,
    target: Annotated[str | None, Argument(help=TARGET)] = None,
) -> int:
    """Run a model: the call tree, forward and backward, then unique and shared tensors."""
    from modinspect.jobs.discovery import open_subjects
    from modinspect.jobs.each import report_each
    from modinspect.jobs.trace import trace_model
    from modinspect.report.model import TraceReport

    timed = {"time": True} if output.format == "perfetto" else {}
    subjects = open_subjects([target] if target else [], {**typed, **timed})
    output.refuse_to_overwrite(subjects)
    models = report_each(subjects, partial(trace_model, subtrees=output.format == "html"))
    output.show(TraceReport(models=models))
    return FAILED if any(model.error for model in models) else CLEAN
