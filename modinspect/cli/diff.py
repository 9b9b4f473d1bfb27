"""`modinspect diff`."""

from typing import Annotated

from typer import Argument, Option

from modinspect.cli.command import CLEAN, FINDINGS, command
from modinspect.cli.flags import RUNNING
from modinspect.cli.output import Output
from modinspect.gc_control import collector_paused
from modinspect.settings.options import Typed
from modinspect.subject import Subject


@command("init", "key", "fake", "device", *RUNNING, "backward", "all")
def diff(
    typed: Typed,
    output: Output,
    before: Annotated[str, Argument(help="A snapshot, a file, a folder, or code.")],
    after: Annotated[str, Argument(help="The same kinds.")],
    values: Annotated[
        bool, Option("--values", help="Also say which tensors moved, and which did not.")
    ] = False,
) -> int:
    """List what changed. A file is read without torch, and nothing in it runs."""
    from modinspect.jobs.diff import diff_targets

    old, new = Subject(before, typed), Subject(after, typed)
    output.refuse_to_overwrite([old, new])
    with collector_paused():
        report = diff_targets(old, new, values=values)
        output.show(report)
    return FINDINGS if report.changes else CLEAN
