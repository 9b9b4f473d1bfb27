"""Noticing torchrun and `--world-size`. Without them, nothing here imports anything."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec

from modinspect.errors import InspectError

if TYPE_CHECKING:
    from modinspect.jobs.ranks.merging import Merged
    from modinspect.report.model import ModelReport
    from modinspect.runtime.ranks.job import Job

Arguments = ParamSpec("Arguments")

VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_DEFAULT_TIMEOUT = 120.0

_job: Job | None = None


def under_torchrun() -> bool:
    return all(os.environ.get(name) for name in VARIABLES)


def is_joined() -> bool:
    """Whether this command runs as one of torchrun's ranks."""
    return _job is not None


def is_silent() -> bool:
    """Whether this is a rank that leaves the printing to rank 0."""
    return _job is not None and _job.rank != 0


def run_on_every_rank(
    command: Callable[[], int], device: str | None, timeout: float | None
) -> NoReturn:
    """Join the other ranks, run the command, and end the process with rank 0's exit code."""
    global _job
    from modinspect.runtime.ranks.job import Job

    _job = Job(device, timeout or _DEFAULT_TIMEOUT)
    _job.run(command)


def across_ranks(
    inspect: Callable[Arguments, ModelReport], finish: Callable[[Merged], ModelReport] | None = None
) -> Callable[Arguments, ModelReport]:
    """For a function of a subject: one report, on the model of all ranks.

    `finish` decides what a divergence of the ranks means. By default it is an error or a note.
    """

    @wraps(inspect)
    def inspect_ranks(*args: Any, **kwargs: Any) -> ModelReport:
        subject, options = args[0], args[0].options
        if options.world_size is None and _job is None:
            return inspect(*args, **kwargs)
        work = partial(_in_our_group, partial(inspect, *args, **kwargs))
        if _job is not None and options.world_size is None:
            from modinspect.jobs.ranks.merging import Merged, merge

            report, outcomes, waited = _job.inspect(subject.name, work)
            merged = merge(report, outcomes, waited) if outcomes else Merged(report)
            return finish(merged) if finish else merged.explained()
        _check_plan(options.world_size, fake=options.fake)
        from modinspect.runtime.ranks.planning import plan

        return plan(options.world_size, work)

    return inspect_ranks


def _in_our_group(work: Callable[[], ModelReport]) -> ModelReport:
    try:
        return work()
    except InspectError as error:
        if "process group twice" not in str(error):
            raise
        advice = "It is running already. Start it only `if not dist.is_initialized()`."
        raise InspectError(f"{error}\n{advice}") from error


def _check_plan(world_size: int, *, fake: bool) -> None:
    if is_joined():
        raise InspectError("--world-size plans from one process. Run it without torchrun.")
    if not fake:
        raise InspectError(
            "--world-size plans without weights, so it needs --fake. To run real ranks: "
            f"torchrun --nproc-per-node {world_size} -m modinspect ..."
        )
    if type(world_size) is not int or world_size < 1:
        raise InspectError(f"--world-size takes a whole number from 1 up, but got {world_size!r}.")
