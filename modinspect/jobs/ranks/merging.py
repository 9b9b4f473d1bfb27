"""One report from those of all ranks."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from modinspect.names import lineage, parent
from modinspect.report.findings import Finding, Skipped
from modinspect.report.model import ModelReport
from modinspect.report.ranks import Outcome, Placement
from modinspect.report.tensors import TensorRow
from modinspect.rules.model.rank_divergence import first_difference
from modinspect.rules.rule import Fault
from modinspect.rules.suppressions import Suppressions
from modinspect.text import name_ranks

_OUT_OF_STEP = (
    "The ranks could not go on together, though their calls and parameters are alike. "
    "Check that they are given the same options, and use the same process groups."
)


class Merged(NamedTuple):
    report: ModelReport  # it does not mention the divergence yet
    divergence: Finding | None = None
    halted: bool = False  # the divergence, and nothing else, kept the ranks from finishing

    def explained(self) -> ModelReport:
        """For a command that has no rules, the divergence is an error or a note."""
        report, found = self.report, self.divergence
        if found is None:
            return report
        report = replace(report, findings=(found, *report.findings))
        if self.halted:
            return replace(report, error=found.message)
        note = found.message + (" This report is rank 0's." if report.totals else "")
        return replace(report, notes=(*report.notes, note))


def merge(report: ModelReport, outcomes: Sequence[Outcome], waited: float | None) -> Merged:
    """`report` is rank 0's. `waited` is the timeout, if it ran out."""
    stopped = any(outcome.stopped or outcome.stuck for outcome in outcomes)
    divergence, in_step = _divergence(outcomes)
    errors = _errors(outcomes)
    if divergence and errors and not in_step:
        stopped, errors = True, []  # DDP's constructor says the same, and names nothing
    error = "\n".join([*errors, *_waits(outcomes, waited)]) or None
    if stopped and error is None and divergence is None:
        error = _OUT_OF_STEP
    ranks = report.ranks
    if ranks is not None:
        measured = (outcome.bytes for outcome in outcomes)
        ranks = replace(ranks, rank_bytes=_preferring(measured, ranks.rank_bytes))
        ranks = replace(ranks, traffic={}) if stopped else ranks
    merged = replace(
        report,
        error=error,
        findings=() if stopped else _findings(outcomes, divergence),
        tensors=tuple(_as_measured(row, outcomes) for row in report.tensors),
        ranks=ranks,
    )
    return Merged(merged, divergence, halted=stopped and error is None)


def _divergence(outcomes: Sequence[Outcome]) -> tuple[Finding | None, bool]:
    """The first difference between the ranks, and whether the model was running then."""
    for stage in sorted({stage for outcome in outcomes for stage in outcome.activities}):
        activities = {
            rank: o.activities[stage] for rank, o in enumerate(outcomes) if stage in o.activities
        }
        if finding := first_difference(activities):
            return finding, any(activity.root for activity in activities.values())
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
    activity = outcome.activities[max(outcome.activities)] if outcome.activities else None
    if activity is None or not activity.blocked or outcome.stuck:
        return None
    last = activity.collectives[-1]
    return f"to {last.name}" + ("" if last.fqn is None else f" in {activity.call_name(last.fqn)}")


def _findings(outcomes: Sequence[Outcome], divergence: Finding | None) -> tuple[Finding, ...]:
    """The findings of all ranks, without those that only repeat the divergence."""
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


def settled(merged: Merged, rules: Collection[str], suppressions: Suppressions) -> ModelReport:
    """In lint, a divergence that halted the ranks is no error, unless its finding is excused."""
    report, found, halted = merged
    if found is None:
        return report
    around = {"", *lineage(parent(found.subjects[0]))}
    own = [m for m in report.modules if m.fqn in around and m.file and m.file[:6] != "torch/"]
    found = replace(found, file=own[-1].file, line=own[-1].line) if own else found
    fault = Fault(subjects=found.subjects, message=found.message, fix=found.fix, joint=True)
    if (
        found.rule not in rules
        or suppressions.remaining(found.rule, fault) is None
        or suppressions.silence(found.rule, [(found.file, found.line)])
    ):
        return replace(report, error=found.message) if halted else report
    why = "the ranks diverged, and could not go on"
    skipped = tuple(Skipped(name, why) for name in rules if name != found.rule)
    return replace(
        report, findings=(found, *report.findings), skipped=skipped if halted else report.skipped
    )
