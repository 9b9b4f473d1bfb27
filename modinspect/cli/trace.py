"""`modinspect trace`."""

from typing import Annotated

from msgspec.structs import replace
from typer import Argument

from modinspect.cli.command import CLEAN, FAILED, command
from modinspect.cli.flags import LOADING, RANKS, RUNNING, SHOWING
from modinspect.cli.output import Output
from modinspect.options import Options


@command(*LOADING, *RUNNING, "backward", "ops", "cost", "time", *RANKS, *SHOWING)
def trace(
    options: Options,
    output: Output,
    target: Annotated[
        str | None, Argument(help="A file, a folder, file.py:name, package.module:name or hf:NAME.")
    ] = None,
) -> int:
    """Run a model: the call tree, forward and backward, then unique and shared tensors."""
    from modinspect.jobs.discovery import resolve_targets
    from modinspect.jobs.inspection import report_each, trace_model
    from modinspect.report.model import TraceReport

    options = replace(options, time=options.time or output.format == "perfetto")
    targets = resolve_targets([target] if target else [], options)
    output.refuse_to_overwrite(targets)
    subtrees = output.format == "html"
    models = report_each(targets, lambda name, how: trace_model(name, how, subtrees=subtrees))
    output.show(TraceReport(models=models))
    return FAILED if any(model.error for model in models) else CLEAN
