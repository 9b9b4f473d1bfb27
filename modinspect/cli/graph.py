"""`modinspect graph`."""

from typing import Annotated

from msgspec.structs import replace
from typer import Argument, Option

from modinspect.cli.command import CLEAN, FAILED, FINDINGS, command
from modinspect.cli.flags import LOADING, RUNNING
from modinspect.cli.output import Output
from modinspect.errors import InspectError
from modinspect.options import Options
from modinspect.report.graph_report import GraphModel, GraphReport
from modinspect.targets import Code, parse_target


@command(*LOADING, *RUNNING, "filter")
def graph(
    options: Options,
    output: Output,
    target: Annotated[
        str | None, Argument(help="A file, a folder, file.py:name, package.module:name or hf:NAME.")
    ] = None,
    joint: Annotated[
        bool, Option("--backward/--no-backward", help="Capture the backward pass too.")
    ] = False,
    transform: Annotated[
        str | None,
        Option("--pass", help="Run a graph pass and report its edits.", metavar="FILE.py:NAME"),
    ] = None,
) -> int:
    """The model as one flat graph of operators, with the module that each came from."""
    from modinspect.jobs.discovery import resolve_targets
    from modinspect.jobs.inspection import report_each

    code = None if transform is None else _pass_named(transform)
    targets = resolve_targets([target] if target else [], options)
    output.refuse_to_overwrite(targets + ([(code.source, Options())] if code else []))
    if len(targets) > 1 and output.format == "python":
        raise InspectError(
            f"--format python takes one model, and there are {len(targets)}. Name one."
        )

    def report(name: str, how: Options) -> GraphModel:
        parse_target(name)  # a typing mistake is reported before the wait for torch
        from modinspect.runtime.graphs.reporting import graph_report

        return graph_report(
            name, replace(how, backward=joint), code, source=output.format == "python"
        )

    models = report_each(targets, report)
    output.show(GraphReport(models=models))
    if any(model.error for model in models):
        return FAILED
    checks = [model.check for model in models if isinstance(model, GraphModel) and model.check]
    return FINDINGS if any(check.outputs_match is False for check in checks) else CLEAN


def _pass_named(typed: str) -> Code:
    try:
        code = parse_target(typed)
    except InspectError:
        code = None
    if not isinstance(code, Code):
        raise InspectError(f"--pass takes file.py:name or package.module:name, but got {typed!r}.")
    return code
