"""`modinspect diff`."""

from typing import Annotated

from typer import Argument, Option

from modinspect.cli.command import CLEAN, FINDINGS, command
from modinspect.cli.flags import RUNNING
from modinspect.cli.output import Output
from modinspect.garbage import collector_paused
from modinspect.options import Options


@command("init", "key", "fake", "device", *RUNNING, "backward", "all")
def diff(
    options: Options,
    output: Output,
    before: Annotated[str, Argument(help="A snapshot, a file, a folder, or code.")],
    after: Annotated[str, Argument(help="The same kinds.")],
    values: Annotated[
        bool, Option("--values", help="Also say which tensors moved, and which did not.")
    ] = False,
) -> int:
    """List what changed. A file is read without torch, and nothing in it runs."""
    from modinspect.jobs.diffing import diff_targets

    output.refuse_to_overwrite([(before, options), (after, options)])
    with collector_paused():
        report = diff_targets(before, after, options, values=values)
        output.show(report)
    return FINDINGS if report.changes else CLEAN
