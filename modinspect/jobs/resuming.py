"""`run --resume`: one run that goes straight on, and a second from the files at its save."""

import os
import shlex

from msgspec.structs import replace

from modinspect.errors import InspectError
from modinspect.facts.records import Restart, Take
from modinspect.guard import captures
from modinspect.jobs import takes
from modinspect.jobs.run import RunRequest, with_error
from modinspect.jobs.supervising import Outcome, Supervise
from modinspect.paths import shown
from modinspect.report.findings import LEVELS
from modinspect.report.loop import RunReport
from modinspect.report.runs import Resume
from modinspect.settings.length import Length


def run_and_resume(asked: RunRequest, typed: str | None, supervise: Supervise) -> Outcome:
    """`typed` is what `--resume-args` was given."""
    takes.refuse_under_launcher("--resume")
    if not any(rule.name == "resume-differs" for rule in asked.linter.rules):
        raise InspectError("--resume reports through the rule resume-differs, which is left out.")
    given = None if typed is None else takes.words_of(typed, "--resume-args")
    with captures.capture_folder() as folder:
        take = Take(role="straight", folder=folder)
        first = replace(asked, take=take).outcome(supervise)
        if (report := first.result) is None or first.error:
            return first
        straight: Restart | None = takes.left(take)
        if first.files.failed or not (straight and straight.checkpoint and straight.record.steps):
            return first._replace(result=with_error(report, _why_not(report)))
        checkpoint = shown(straight.checkpoint)
        path = checkpoint if os.path.abspath(checkpoint) == straight.checkpoint else None
        added = [w.replace("{}", path or straight.checkpoint) for w in given or _own(straight)]
        second = replace(
            asked,
            arguments=[*asked.arguments, *added],
            length=Length.of(epochs=1),
            batch_file=None,
            take=replace(take, role="resumed"),
        ).outcome(supervise)
    told = Resume(checkpoint=checkpoint, lost=(), arguments=tuple(added))
    return first.beside(second)._replace(result=_joined(report, second, told))


def _own(straight: Restart) -> list[str]:
    """The script's own switch, and the option that names a checkpoint, if it has just one each."""
    words = []
    for takes_path in (False, True):
        names = [name for name, takes in straight.options.items() if takes == takes_path]
        names = [name for name in names if name.strip("-") == "resume"] or names
        if len(names) == 1:
            words += [*names, *["{}"] * takes_path]
    return words


def _why_not(report: RunReport) -> str:
    if "checkpoint" not in report.reached:
        why = report.not_reached.get("checkpoint", "")
        return f"The script saved no checkpoint, so there is nothing to resume from: {why}."
    return (
        "The script took no step after saving a checkpoint to a file, so a resumed run has nothing "
        "to be compared with. Give it more epochs, or more --steps."
    )


def _joined(report: RunReport, outcome: Outcome, told: Resume) -> RunReport:
    second = outcome.result
    if outcome.error or second.resume is None:
        how = f"with {shlex.join(told.arguments)}" if told.arguments else "with the same arguments"
        when = f"Started again {how}, after saving {told.checkpoint}:"
        return with_error(report, when, outcome.error)
    main, *rest = report.models
    findings = [*(f for model in second.models for f in model.findings), *main.findings]
    main = replace(
        main,
        findings=tuple(sorted(findings, key=lambda finding: LEVELS.index(finding.severity))),
        skipped=(*main.skipped, *(skip for model in second.models for skip in model.skipped)),
    )
    told = replace(told, lost=second.resume.lost, steps=second.resume.steps)
    return replace(report, models=(main, *rest), resume=told)
