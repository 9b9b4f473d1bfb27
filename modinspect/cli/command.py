"""Turns a function of records into a Typer command, and its errors into exit code 2."""

import inspect
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import typer

from modinspect import launch
from modinspect.assignments import parse_assignments
from modinspect.cli.flags import FLAGS, format_flag
from modinspect.cli.output import Output, complain, model_output_to_stderr, show_tracebacks
from modinspect.errors import InspectError, describe
from modinspect.options import Options
from modinspect.render import RENDERERS, Display

CLEAN, FINDINGS, FAILED = 0, 1, 2
_MOST_SECONDS = 1_000_000

log = logging.getLogger("modinspect")


def command(*flags: str) -> Callable[[Callable[..., int]], Callable[..., None]]:
    """Give a command the shared `flags`; it receives them as `options` and `output`."""

    def decorate(body: Callable[..., int]) -> Callable[..., None]:
        formats = list(RENDERERS.get(body.__name__, ()))
        shared = {name: FLAGS[name] for name in flags}
        if formats:
            shared["format"] = format_flag(formats)
        shared |= {name: FLAGS[name] for name in ("path", "verbose")}

        def run(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in shared}
            try:
                with show_tracebacks(given["verbose"]), model_output_to_stderr() as stdout:
                    output = Output(
                        stdout=stdout,
                        format=choose("--format", given.get("format", "text"), formats or ["text"]),
                        path=given["path"],
                        display=Display(**_fields(Display, given)),
                    )
                    options = _options(given)
                    work = partial(_guarded, body, arguments, options, output)
                    if launch.under_torchrun():
                        launch.run_on_every_rank(work, options.device, options.timeout)
                    code = work()
            except InspectError as error:
                complain(str(error))
                code = FAILED
            raise typer.Exit(code)

        own = inspect.signature(body, eval_str=True).parameters
        parameters = [p for name, p in own.items() if name not in ("options", "output")]
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=value)
            for name, (kind, value) in shared.items()
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        run.__doc__ = body.__doc__
        return run

    return decorate


def _guarded(
    body: Callable[..., int], arguments: dict[str, Any], options: Options, output: Output
) -> int:
    try:
        return body(options=options, output=output, **arguments)
    except Exception as error:
        # Python's own exit code for a crash is 1, which here would mean "findings".
        log.debug("", exc_info=True)
        hint = "" if isinstance(error, InspectError) else "\nAdd --verbose for the traceback."
        complain(describe(error) + hint)
        return FAILED


def _fields(record: type[Options | Display], given: dict[str, Any]) -> dict[str, Any]:
    return {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in given.items()
        if name in record.__struct_fields__ and value is not None
    }


def _options(given: dict[str, Any]) -> Options:
    fields = _fields(Options, given)
    for name in ("init", "value"):
        fields[name] = parse_assignments(f"--{name}", fields.get(name, ()))
    if "mode" in fields:
        fields["mode"] = choose("--mode", fields["mode"], ["train", "eval"])
    if not 0 < fields.get("timeout", 1) <= _MOST_SECONDS:
        raise InspectError(
            f"--timeout takes seconds, above 0 and up to {_MOST_SECONDS:,}, "
            f"but got {fields['timeout']:g}."
        )
    return Options(**fields)


def choose(option: str, typed: str, choices: Sequence[str]) -> str:
    choice = typed.strip().lower()
    if choice not in choices:
        raise InspectError(f"{option} takes one of {', '.join(choices)}, but got {typed!r}.")
    return choice
