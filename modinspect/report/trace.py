"""The record of one run of a model."""

from msgspec import Struct

from modinspect.report.calls import Call


class Run(Struct, frozen=True, kw_only=True):
    """How the model was run. `guess` holds the options that repeat guessed inputs."""

    mode: str | None
    backward: bool
    fake: bool
    guess: str | None


class Trace(Struct, frozen=True, kw_only=True):
    """The calls of a run, as far as it got. A model's report has the same fields."""

    calls: tuple[Call, ...] = ()
    backward: tuple[int, ...] = ()  # ids of calls, in the order of the backward pass
    uncalled: tuple[str, ...] = ()
    run: Run | None = None
    error: str | None = None
    notes: tuple[str, ...] = ()
