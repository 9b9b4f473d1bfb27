"""From a training script, or a loop in a `with` block, to the report of `run`."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

from msgspec import Struct
from msgspec.structs import replace

from modinspect import guard
from modinspect.errors import InspectError, OwnFault
from modinspect.facts import CannotCheck
from modinspect.facts.records import Resumption, Take
from modinspect.guard import captures
from modinspect.guard.programs import is_python_script
from modinspect.jobs import takes
from modinspect.jobs.batch_file import with_batch_saved
from modinspect.jobs.following import Leader, Post
from modinspect.report.findings import Finding
from modinspect.report.loop import RunReport, Stage
from modinspect.report.model import ModelReport
from modinspect.report.runs import Resume
from modinspect.rules.facts import Facts
from modinspect.rules.rule import Rule
from modinspect.settings.length import Length
from modinspect.settings.options import Options
from modinspect.subject import Subject
from modinspect.tensors.summary import summarize

if TYPE_CHECKING:
    from modinspect.jobs.lint import Linter
    from modinspect.jobs.supervising import Outcome, Supervise
    from modinspect.runtime.watching.results import Results, SeenModel
    from modinspect.runtime.watching.script import Script
    from modinspect.runtime.watching.watcher import Watcher

_NO_MODEL = "No model was called, so nothing was checked. A model is an nn.Module with parameters."
_REPEATING = "The script failed, perhaps for want of batches. Starting again with --steps {}."
_SECONDS_FOR_RANKS = 10.0  # the others may not be watching at all


class RunRequest(Struct, frozen=True, kw_only=True):
    """What `run` was asked to do. It goes to each process that is watched."""

    name: str
    arguments: list[str]
    is_module: bool
    length: Length
    linter: Linter
    options: Options
    batch_file: Path | None = None
    take: Take | None = None

    def outcome(self, supervise: Supervise, tell: Callable[[str], None] | None = None) -> Outcome:
        """Its result is a report or an error, or None on a rank that leaves those to rank 0.

        With `tell`, a rehearsal that failed may be run again, to see whether a cut was the cause.
        """
        first = supervise(self._led)
        if not isinstance(post := first.result, Post):
            return first
        first = first._replace(result=post.report)
        # With --epochs, the length must not depend on the clock.
        if not (tell and post.uncut_steps) or self.length.epochs or first.files.failed:
            return first
        tell(_REPEATING.format(post.uncut_steps))
        uncut = Length.of(post.uncut_steps)._replace(is_repeat=True)
        second = replace(self, length=uncut).outcome(supervise).beside(first)
        # A trainer may validate far later than it was made to, and then nothing is settled.
        if second.error or {*first.result.reached} <= {*second.result.reached}:
            return second
        return second._replace(result=first.result)

    def _led(self) -> Post:
        """In the script's own process: what it and its followers saw."""
        if self.take and self.take.role == "resumed":
            captures.replay(self.take.folder)
        file = self.name if self.is_module else script_file(self.name)
        from modinspect.runtime.watching.script import Script

        leader = Leader(self)
        script = Script(file, self.arguments, leader, is_module=self.is_module)
        with leader.leading(script), script.as_main():
            own = self.watched(script)
        if own.report is None and own.error:
            raise InspectError(own.error)
        others = leader.posts()
        return own._replace(
            report=own.report and _most_telling(own, others, is_late=script.is_late),
            uncut_steps=next(filter(None, (post.uncut_steps for post in (own, *others))), None),
        )

    def watched(self, script: Script) -> Post:
        from modinspect.runtime import collectors
        from modinspect.runtime.watching import experiments

        linter = self.linter
        options = replace(self.options, causal=self.options.causal or linter.config.causal)
        take = self.take
        only_records = take is not None and take.role != "straight"
        needs = {*(() if only_records else linter.needs), *([takes.need_of(take)] if take else ())}
        sources = collectors.of_loop(needs, again=True)
        if only_records:
            sources = [source for source in sources if source.gives in needs]
        results = script.watched(
            self.length, options, sources, takes.preparation(take, script) if take else None
        )
        if script.rank:
            error = results.error and f"On rank {script.rank}: {results.error}"
            return Post(None, error, script.trains)
        record = takes.leave(take, results) if take and results.models and script.trains else None
        if take and only_records:
            return Post(self._recorded(take, record, results), results.error, script.trains)
        if results.models:
            if self.batch_file and (script.trains or not guard.has_trained()):
                results = with_batch_saved(results, self.batch_file)
            experiments.leave_group()
            again = collectors.of_experiments(linter.needs)
            results = experiments.experimented(results, options, again)
        # With `--resume`, the second run answers for its rule.
        rules = [rule for rule in linter.rules if not (take and Resumption in rule.required)]
        report, steps = _judged(self.name, results, linter, rules), script.uncut_steps
        # Also before any training, a follower that may be run again has to stop the script.
        return Post(report, results.error, script.trains or bool(steps), steps)

    def _recorded(self, take: Take, record: Any, results: Results) -> RunReport:
        """It says only whether the script failed, and what a resumed run has lost."""
        model = ModelReport(
            target=self.name, error=results.error or (None if record else takes.NO_STEP)
        )
        report = RunReport(models=(model,), steps=results.steps, optimizers=())
        if model.error or take.role != "resumed":
            return report
        try:
            found = takes.resumption_of(take, record)
        except InspectError as error:
            return with_error(report, str(error))
        main = results.models[0]
        main = replace(main, seen=replace(main.seen, found={Resumption: found}))
        rules = [rule for rule in self.linter.rules if Resumption in rule.required]
        lost = tuple(each.part for each in found.lost if each.part)
        return replace(
            report,
            models=(self.linter.judge(_facts(main, self.linter), rules),),
            resume=Resume(checkpoint="", lost=lost, steps=found.steps),
        )


def script_file(name: str) -> str:
    """A file, or a Python command on PATH."""
    if os.path.isfile(name):
        return name
    if (command := shutil.which(name)) is None:
        hint = " To run a module, add -m." if not name.endswith(".py") else ""
        raise InspectError(f"There is no script {name}.{hint}")
    if not is_python_script(command):
        hint = "Leave it out" if name.startswith("python") else "Name the script that it runs"
        raise InspectError(f"{name} is not a Python script. {hint}, as in: modinspect run train.py")
    return command


def _most_telling(own: Post, others: list[Post], *, is_late: bool) -> RunReport:
    """The report of the process that trained, with what went wrong in the others."""
    reports = [(post, post.report) for post in (own, *others) if post.report]
    best, report = max(
        reports,
        key=lambda each: (each[0].trained, bool(each[1].models[0].totals), bool(each[0].error)),
    )
    told = "\n".join(model.error for model in report.models if model.error)
    # The launcher's own failure is the follower's, which is told already.
    failed = [post for post in others if post.report is None] + [own] * (is_late or not best.error)
    errors = [post.error for post in failed if post.error and post.error not in told]
    return with_error(report, *errors)


def with_error(report: RunReport, *errors: str) -> RunReport:
    """They follow any that its main model has."""
    main, *rest = report.models
    error = "\n".join(filter(None, (main.error, *errors))) or None
    return replace(report, models=(replace(main, error=error), *rest))


class Watch:
    """Watches the first steps of the loop in its block, and never stops it."""

    def __init__(self, steps: int, linter: Linter, options: Options) -> None:
        if type(steps) is not int or steps < 1:
            raise InspectError(f"steps takes a whole number from 1 up, but got {steps!r}.")
        self._steps, self._linter, self._options = steps, linter, options
        self._watcher: Watcher | None = None
        self._outcome: RunReport | InspectError | None = None
        self._last_hooks: Callable[[], None] = lambda: None

    @property
    def report(self) -> RunReport:
        """Ready once the steps have been seen, or the block has ended."""
        if isinstance(self._outcome, RunReport):
            return self._outcome
        raise self._outcome or InspectError("The report is ready after the steps, or the block.")

    def __enter__(self) -> Self:
        from modinspect.runtime import collectors
        from modinspect.runtime.watching.watcher import Watcher

        if self._watcher is not None:
            raise InspectError("This watch is running already.")
        self._outcome = None
        sources = collectors.of_loop(self._linter.needs, again=False)
        self._watcher = Watcher(self._steps, self._finish, sources, stats=self._options.stats)
        self._watcher.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._finish(error)
        self._last_hooks()

    def _finish(self, error: BaseException | None = None) -> None:
        """Make the report at once, so that nothing of the loop's has to be held for it."""
        watcher, self._watcher = self._watcher, None
        if watcher is None:
            return
        from modinspect.runtime.watching.results import results_of

        self._last_hooks = watcher.end()
        try:
            results = results_of(watcher, failure=error, rank_seconds=_SECONDS_FOR_RANKS)
            self._outcome = _judged(sys.argv[0], results, self._linter, self._rules())
        except Exception as fault:
            self._outcome = fault if isinstance(fault, InspectError) else OwnFault(fault)
            self._outcome.__cause__ = fault
        finally:
            watcher.release()

    def _rules(self) -> list[Rule]:
        """The model may not be run again, which leaves out the rules that would."""
        from modinspect.runtime.collectors import of_experiments

        if rules := [rule for rule in self._linter.rules if not of_experiments(rule.required)]:
            return rules
        raise InspectError(
            "The selected rules have to run the model again, which watch never does."
        )


def _judged(name: str, results: Results, linter: Linter, rules: list[Rule]) -> RunReport:
    from modinspect.runtime.collectors import SHOWN

    models = _without_repeats([linter.judge(_facts(m, linter), rules) for m in results.models])
    if not models:
        models = [ModelReport(target=name, error=results.error or _NO_MODEL)]
    # The facts that the report holds as they are, or else why each is missing.
    found = results.models[0].seen.found if results.models else {}
    shown = {key: found.get(need) for key, need in SHOWN.items()}
    if faults := [str(f) for f in shown.values() if isinstance(f, CannotCheck) and f.asked]:
        models[0] = replace(models[0], error=models[0].error or faults[0])
    given: dict[str, Any] = {key: fact for key, fact in shown.items() if type(fact) is tuple}
    missed = dict(results.reach.not_reached)
    if any(source.role == "validation" for source in given.get("data", ())):
        # Without a loader, only its being scored tells an averaged copy from a teacher.
        missed.pop("validation", None)
    return RunReport(
        models=linter.concluded(models),
        steps=results.steps,
        optimizers=results.optimizers,
        stopped=results.stopped,
        epochs=results.reach.epochs,
        reached=tuple(stage for stage in get_args(Stage) if stage not in missed),
        not_reached=missed,
        **given,
    )


def _without_repeats(models: list[ModelReport]) -> list[ModelReport]:
    """A fault of a class is told once, and not again for its target network or its average."""
    told: set[Finding] = set()
    kept = []
    for model in models:
        kept.append(replace(model, findings=tuple(f for f in model.findings if f not in told)))
        told.update(model.findings)
    return kept


def _facts(watched: SeenModel, linter: Linter) -> Facts:
    report = summarize(watched.title, watched.inventory).with_trace(watched.trace)
    if norms := watched.gradient_norms:
        rows = (replace(row, grad_norm=norms.get(row.name)) for row in report.tensors)
        report = replace(report, tensors=tuple(rows))
    return Facts(
        inventory=watched.inventory,
        report=report,
        stored=None,
        config=linter.config_for(Subject(watched.model.root, {})),
        seen=watched.seen,
    )
