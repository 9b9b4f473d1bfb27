"""`modinspect run`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

from msgspec.structs import replace
from typer import Argument, Option

from modinspect.cli.command import CLEAN, FAILED, command
from modinspect.cli.flags import SHOWING, FailOn, Ignore, Select, Strict
from modinspect.cli.output import Output, complain
from modinspect.errors import InspectError
from modinspect.render import effects
from modinspect.report.effects import Files
from modinspect.report.loop import RunReport
from modinspect.settings.length import Length
from modinspect.settings.options import Typed, checked_options


@command("causal", "stats", "timeout", *SHOWING, "names", joins_ranks=False)
def run(
    typed: Typed,
    output: Output,
    script: Annotated[str, Argument(metavar="SCRIPT", help="A file, a command or a module.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[ARGS]...", help="The script's own.")
    ] = None,
    module: Annotated[bool, Option("-m", help="Run a module, as python -m does.")] = False,
    steps: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Only the first N steps. With --epochs, N in each."),
    ] = None,
    epochs: Annotated[
        int | None, Option(metavar="N", min=1, help="N short epochs. The default is 2.")
    ] = None,
    save_batch: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the model's first real inputs, for --input-file."),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Also start it again from its checkpoint, and compare.")
    ] = False,
    resume_args: Annotated[
        str | None,
        Option(metavar="TEXT", help="Arguments that make it resume. {} is the checkpoint."),
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="What the script writes there stays. Repeatable."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="HOST", help="Requests to this host are sent. Repeatable."),
    ] = None,
    strict: Strict = None,
    select: Select = None,
    ignore: Ignore = None,
    fail_on: FailOn = None,
) -> int:
    """Watch a training script for a few steps: its models, its optimizers and its faults.

    Afterwards, the files that it changed are put back, and new ones are set aside. Loggers are
    off, and uploads are not sent.
    """
    from modinspect.jobs.batch_file import batch_destination
    from modinspect.jobs.lint import Linter
    from modinspect.jobs.run import RunRequest
    from modinspect.jobs.supervising import Outcome, Supervised

    linter = Linter(strict=strict, select=select or (), ignore=ignore or (), fail_on=fail_on)
    output.refuse_to_overwrite((), [linter.config.file, Path(script)])
    options, length = checked_options(typed), Length.of(steps, epochs)
    batch_file = save_batch and batch_destination(save_batch)

    asked = RunRequest(
        name=script,
        arguments=arguments or [],
        is_module=module,
        length=length,
        linter=linter,
        options=options,
        batch_file=batch_file,
    )
    kept = (*(keep or ()), *([str(batch_file)] if batch_file else ()))
    hosts = tuple(allow_host or ())

    def supervise(work: Callable[[], object]) -> Outcome:
        return Supervised(work, kept, hosts, tell_of_recovery).run()

    if resume or resume_args is not None:
        from modinspect.jobs.resuming import run_and_resume

        if keep:
            raise InspectError("--keep would show the resumed run later files. Leave one out.")
        outcome = run_and_resume(asked, resume_args, supervise)
    else:
        # A second run would find the kept files, and might resume from them, past the error.
        outcome = asked.outcome(supervise, None if keep else partial(complain, label="modinspect"))
    report, files, not_sent, ended = outcome
    has_room = False
    if isinstance(report, RunReport):
        output.show(replace(report, files=files, not_sent=not_sent, ended=ended))
        is_drawn = output.format in ("text", "html") and any(m.totals for m in report.models)
        has_room = is_drawn or output.format == "json"
    if not has_room and (report is not None or files.failed):
        for heading, text in effects.rows(files, not_sent, ended):
            complain(text, label=heading.lower())
    if isinstance(report, InspectError):
        raise report
    return FAILED if files.failed else CLEAN if report is None else linter.exit_code(report)


def tell_of_recovery(files: Files) -> None:
    for _, text in effects.rows(files):
        complain(text, label="after a run that was killed")
