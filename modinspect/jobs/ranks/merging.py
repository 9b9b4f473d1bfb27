"""One report from those of all ranks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from modinspect.names import lineage
from modinspect.report.findings import Finding
from modinspect.report.model import ModelReport
from modinspect.report.ranks import Placement, Ranks, Trail
from modinspect.report.tensors import TensorRow
from modinspect.rules.rank_divergence import first_difference
from modinspect.text import some

if TYPE_CHECKING:
    from modinspect.runtime.ranks.lockstep import Lockstep

_OUT_OF_STEP = (
    "The ranks could not go on together, though their calls and parameters are alike. "
    "Check that they are given the same options, and use the same process groups."
)


class Outcome(Struct, frozen=True, kw_only=True):
    """What a rank sends to rank 0."""

    error: str | None = None
    stopped: bool = False
    stuck: str | None = None  # where
    trails: dict[int, Trail] = {}
    findings: tuple[Finding, ...] = ()
    tensor_bytes: dict[str, int] = {}
    bytes: int | None = None


def with_ranks(report: ModelReport) -> ModelReport:
    """Add the bytes of each rank. A step's cost is one rank's, so its weights are that rank's."""
    ranks, cost, notes = _ranks_of(report), report.cost, report.notes
    if ranks is not None and cost is not None:
        trained = (t for t in report.tensors if t.trainable and t.has_grad is not False)
        gradients = sum(t.placement.rank_bytes[0] for t in trained if t.placement)
        cost = replace(
            cost, weights=ranks.rank_bytes[0], gradients=gradients, adam_state=2 * gradients
        )
        notes += ("FLOPs and memory are those of rank 0.",)
    return replace(report, ranks=ranks, cost=cost, notes=notes)


def _ranks_of(report: ModelReport) -> Ranks | None:
    """From the placements of a report's tensors, and the collectives of its calls."""
    repeated = {name for g in report.shared if g.relation == "view" for name in g.names[1:]}
    placed = [(row, row.placement) for row in report.tensors if row.placement]
    if not placed or report.totals is None:
        return None
    held = [report.totals.bytes] * len(placed[0][1].rank_bytes)
    alike = Counter((r.bytes or 0, p.rank_bytes) for r, p in placed if r.name not in repeated)
    for (whole, parts), count in alike.items():
        held = [so_far - count * (whole - part) for so_far, part in zip(held, parts, strict=True)]
    traffic: Counter[str] = Counter()
    for call in () if report.error else report.calls:  # a part of a step would pass for one
        for collective in call.collectives:
            traffic[collective.name] += collective.bytes
    return Ranks(
        world_size=len(held), rank_bytes=tuple(held), traffic=dict(sorted(traffic.items()))
    )


def outcome_of(report: ModelReport, lockstep: Lockstep, rank: int) -> Outcome:
    return Outcome(
        error=lockstep.failure if lockstep.stopped else report.error,
        stopped=lockstep.stopped,
        trails=lockstep.trails,
        findings=report.findings,
        tensor_bytes={r.name: r.placement.rank_bytes[rank] for r in report.tensors if r.placement},
        bytes=report.ranks.rank_bytes[rank] if report.ranks else None,
    )


def merge(report: ModelReport, outcomes: Sequence[Outcome], waited: float | None) -> ModelReport:
    """`report` is rank 0's. `waited` is the timeout, if it ran out."""
    stopped = any(outcome.stopped or outcome.stuck for outcome in outcomes)
    divergence, in_step = _divergence(outcomes)
    errors = _errors(outcomes)
    if divergence and errors and not in_step:
        stopped, errors = True, []  # DDP's constructor says the same, and names nothing
    error = "\n".join([*errors, *_waits(outcomes, waited)]) or None
    if stopped and error is None:
        error = divergence.message if divergence else _OUT_OF_STEP
    notes = report.notes
    if divergence and error != divergence.message:
        notes += (divergence.message + (" This report is rank 0's." if report.totals else ""),)
    ranks = report.ranks
    if ranks is not None:
        measured = (outcome.bytes for outcome in outcomes)
        ranks = replace(ranks, rank_bytes=_preferring(measured, ranks.rank_bytes))
        ranks = replace(ranks, traffic={}) if stopped else ranks
    findings = () if stopped else _findings(outcomes, divergence)
    return replace(
        report,
        error=error,
        notes=notes,
        findings=(divergence, *findings) if divergence else findings,
        tensors=tuple(_as_measured(row, outcomes) for row in report.tensors),
        ranks=ranks,
    )


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {some([str(rank) for rank in ranks])}"


def _divergence(outcomes: Sequence[Outcome]) -> tuple[Finding | None, bool]:
    """The first, and whether the model was running."""
    for stage in sorted({stage for outcome in outcomes for stage in outcome.trails}):
        trails = {rank: o.trails[stage] for rank, o in enumerate(outcomes) if stage in o.trails}
        if finding := first_difference(trails):
            return finding, any(trail.root for trail in trails.values())
    return None, False


def _ranks_by(texts: Iterable[str | None]) -> dict[str, list[int]]:
    ranks = defaultdict(list)
    for rank, text in enumerate(texts):
        if text is not None:
            ranks[text].append(rank)
    return ranks


def _errors(outcomes: Sequence[Outcome]) -> list[str]:
    return [
        error if len(ranks) == len(outcomes) else f"On {name_ranks(ranks)}: {error}"
        for error, ranks in _ranks_by(outcome.error for outcome in outcomes).items()
    ]


def _waits(outcomes: Sequence[Outcome], waited: float | None) -> list[str]:
    if waited is None:
        return []
    stuck = _ranks_by(outcome.stuck for outcome in outcomes)
    lines = [f"Gave up after {waited:g} s. If a rank is only slow, raise --timeout."]
    lines += [f"Stuck: {name_ranks(ranks)}, {place}." for place, ranks in stuck.items()]
    waiting = _ranks_by(map(_waiting_in, outcomes))
    return lines + [f"Waiting: {name_ranks(ranks)}, {place}." for place, ranks in waiting.items()]


def _waiting_in(outcome: Outcome) -> str | None:
    trail = outcome.trails[max(outcome.trails)] if outcome.trails else None
    if trail is None or not trail.blocked or outcome.stuck:
        return None
    last = trail.collectives[-1]
    return f"to {last.name}" + ("" if last.fqn is None else f" in {trail.call_name(last.fqn)}")


def _findings(outcomes: Sequence[Outcome], divergence: Finding | None) -> tuple[Finding, ...]:
    """Of all ranks. One that only some have, of a layer that only some call, is an echo."""
    found: dict[Hashable, tuple[Finding, list[int]]] = {}
    for rank, outcome in enumerate(outcomes):
        alike: Counter[Hashable] = Counter()
        for finding in outcome.findings:
            alike[key := (finding.rule, finding.subjects)] += 1
            found.setdefault((key, alike[key]), (finding, []))[1].append(rank)
    causes = set(divergence.subjects if divergence else ())
    findings = []
    for finding, ranks in found.values():
        if len(ranks) == len(outcomes):
            findings.append(finding)
        elif not (causes and all(causes.intersection(lineage(s)) for s in finding.subjects)):
            where = name_ranks(ranks)
            findings.append(replace(finding, message=f"On {where}: {finding.message}"))
    return tuple(findings)


def _as_measured(row: TensorRow, outcomes: Sequence[Outcome]) -> TensorRow:
    placement: Placement | None = row.placement
    if placement is None:
        return row
    # A rank that has counted its tensors and lacks this one holds none of it.
    measured = (None if o.bytes is None else o.tensor_bytes.get(row.name, 0) for o in outcomes)
    held = _preferring(measured, placement.rank_bytes)
    return replace(row, placement=replace(placement, rank_bytes=held))


def _preferring(measured: Iterable[int | None], expected: Iterable[int]) -> tuple[int, ...]:
    return tuple(e if m is None else m for m, e in zip(measured, expected, strict=True))
