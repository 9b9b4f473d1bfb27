"""`modinspect diff`."""

from functools import partial
from typing import Annotated, Any

from msgspec.structs import replace
from typer import Argument, Option

from modinspect.cli.command import CLEAN, FINDINGS, command
from modinspect.cli.flags import LOADING, RUNNING
from modinspect.cli.output import Output
from modinspect.errors import InspectError
from modinspect.gc_control import collector_paused
from modinspect.settings.assignments import parse_assignments
from modinspect.settings.options import Typed, float_type


def _for_one_side(flag: str, metavar: str) -> Any:
    return Option(flag, metavar=metavar, help=f"{flag[:-2]} for {flag[-1].upper()} alone.")


@command(*LOADING, *RUNNING, "backward", "all")
def diff(
    typed: Typed,
    output: Output,
    before: Annotated[str, Argument(metavar="A", help="A snapshot, a file, a folder, or code.")],
    after: Annotated[
        str | None, Argument(metavar="B", help="The same kinds. With --as, it may be left out.")
    ] = None,
    values: Annotated[
        bool, Option("--values", help="Also say which tensors moved, and which did not.")
    ] = False,
    outputs: Annotated[
        bool, Option("--outputs", help="Run both on the same inputs, and compare call by call.")
    ] = False,
    atol: Annotated[
        float | None, Option(metavar="X", help="Default: --rtol's default × the largest value.")
    ] = None,
    rtol: Annotated[
        float | None, Option(metavar="X", help="Default: by the coarsest dtype.")
    ] = None,
    dtype: Annotated[
        str | None, Option("--as", metavar="DTYPE", help="With --outputs: B runs in this dtype.")
    ] = None,
    model_a: Annotated[str | None, _for_one_side("--model-a", "SPEC")] = None,
    model_b: Annotated[str | None, _for_one_side("--model-b", "SPEC")] = None,
    key_a: Annotated[str | None, _for_one_side("--key-a", "KEY")] = None,
    key_b: Annotated[str | None, _for_one_side("--key-b", "KEY")] = None,
    init_a: Annotated[list[str] | None, _for_one_side("--init-a", "NAME=VALUE")] = None,
    init_b: Annotated[list[str] | None, _for_one_side("--init-b", "NAME=VALUE")] = None,
) -> int:
    """List what changed or, with --outputs, find where two models first compute differently."""
    from modinspect.jobs.diff import diff_targets
    from modinspect.jobs.diff_sides import open_sides
    from modinspect.jobs.isolation import result_apart

    for flag, given in (("--atol", atol), ("--rtol", rtol), ("--as", dtype)):
        if given is not None and not outputs:
            raise InspectError(f"{flag} is for a comparison of outputs: add --outputs.")
        if isinstance(given, float) and not 0 <= given < float("inf"):
            raise InspectError(f"{flag} takes a number from 0 up, but got {given:g}.")
    first = _given(model=model_a, key=key_a, init=parse_assignments("--init-a", init_a or ()))
    second = _given(model=model_b, key=key_b, init=parse_assignments("--init-b", init_b or ()))
    second |= _given(dtype=dtype and float_type("--as", dtype))
    if after is None and not second:
        raise InspectError("diff needs two targets, or one with --as or another option for B.")
    if after is None:
        second = first | second
    (old, new), notes = open_sides([before, after or before], typed, [first, second])
    output.refuse_to_overwrite([old, new])
    work = partial(diff_targets, old, new, values=values, outputs=outputs, atol=atol, rtol=rtol)
    if outputs or any(side.path is None or side.options.model for side in (old, new)):
        report = result_apart(work)
    else:
        with collector_paused():
            report = work()
    output.show(replace(report, notes=(*notes, *report.notes)))
    differ = not report.outputs.agree if report.outputs else report.changes
    return FINDINGS if differ else CLEAN


def _given(**options: object) -> dict[str, object]:
    return {name: value for name, value in options.items() if value}
