"""`diff --runs`: two trainings, one after the other, and where they first part."""

import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from modinspect.compare.run_names import renamed_like
from modinspect.compare.runs import Comparison
from modinspect.errors import InspectError
from modinspect.facts.records import Record, Take
from modinspect.guard import captures
from modinspect.jobs import takes
from modinspect.jobs.lint import Linter
from modinspect.jobs.run import RunRequest, script_file
from modinspect.jobs.supervising import Supervise
from modinspect.report.changes import DiffReport
from modinspect.report.runs import Parting, Runs
from modinspect.settings.length import Length
from modinspect.settings.options import Options
from modinspect.text import plural, some

_SEED = 20_240_229  # no script's own


def asked_run(command: str, steps: int | None) -> RunRequest:
    """From `[NAME=VALUE]... [python] [-m] SCRIPT [ARGS]...`."""
    words, variables = takes.words_of(command, "--runs"), {}
    while words and (assigned := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[0], re.DOTALL)):
        variables[assigned[1]] = assigned[2]
        del words[0]
    if words and re.fullmatch(r"python[\d.]*", words[0]):
        del words[0]
    is_module = words[:1] == ["-m"]
    if not (words := words[is_module:]):
        raise InspectError('--runs takes a script with its arguments, as in "train.py --lr 0.1".')
    if not is_module:
        script_file(words[0])
    return RunRequest(
        name=words[0],
        arguments=words[1:],
        is_module=is_module,
        length=Length.of(steps),
        linter=Linter(),
        options=Options(),
        take=Take(role="A", folder=Path(), seed=_SEED, variables=variables),
    )


def diff_runs(
    commands: list[str],
    runs: list[RunRequest],
    supervise: Supervise,
    *,
    rtol: float | None,
    atol: float | None,
) -> DiffReport:
    """A lone command starts from two seeds, as it does in two plain runs."""
    takes.refuse_under_launcher("--runs")
    repeated = len(runs) == 1
    with captures.capture_folder() as folder:
        a = _record(runs[0], supervise, role="A", folder=folder)
        b = _record(runs[-1], supervise, role="B", folder=folder, seed=_SEED + repeated)
    b, renames = renamed_like(a, b)
    found = Comparison(a, b, rtol, atol)
    first = _by_chance(found.first, a) if found.first and repeated else found.first
    losses = (tuple(sum(step.losses) for step in record.steps) for record in (a, b))
    return DiffReport(
        before=commands[0],
        after=commands[-1],
        changes=(),
        notes=(*found.notes, *_notes(a, b, renames, agree=first is None)),
        runs=Runs(
            first=first,
            steps=max(found.steps, first.step if first else 0),
            losses=(next(losses), next(losses)),
            identical=found.identical and first is None,
            repeated=repeated,
        ),
    )


def _record(run: RunRequest, supervise: Supervise, **changes: object) -> Record:
    assert run.take is not None
    take = replace(run.take, **changes)
    error = replace(run, take=take).outcome(supervise).error
    record: Record | None = takes.left(take)
    if error or record is None or not record.steps:
        raise InspectError(f"{take.role}, {run.name}: {error or takes.NO_STEP}")
    return record


def _by_chance(first: Parting, record: Record) -> Parting:
    if record.unseeded and first.stage in ("weights", "batch", "forward"):
        return replace(first, cause="the script sets no seed for torch")
    causes = {
        "weights": "they are drawn before the seed is set, or from a generator that has none",
        "batch": "the data comes from a generator without a seed, such as Python's or numpy's",
    }
    rest = "a generator without a seed, or a kernel that is not deterministic"
    return replace(first, cause=causes.get(first.stage, rest))


def _notes(a: Record, b: Record, renames: dict[str, str], *, agree: bool) -> Iterator[str]:
    if renames:
        yield f"Paired {some([f'{old} ↔ {new}' for old, new in renames.items()], 2)}."
    for side, record in (("A", a), ("B", b)):
        if record.is_compiled:
            yield f"{side} ran compiled, so the calls inside its model were not compared."
    if agree and (eps := max(a.eps, b.eps)) > 1e-4:
        yield f"In this low precision, up to {4 * eps:.1%} of a value counts as rounding."
    if agree and len(a.steps) != len(b.steps):
        yield f"A took {plural(len(a.steps), 'step')}, and B took {len(b.steps):,}."
    elif agree:
        was, now = a.last_buffers, b.last_buffers
        # A mean follows the bias before it, which rounding alone moves.
        shared = [name for name in was if name in now and not name.endswith("running_mean")]
        if names := [name for name in shared if was[name].gap(now[name]) > 0.05]:
            yield f"These buffers end with other values, which no step read: {some(names, 3)}."
