"""From targets to the report of `lint`: which rules run, and what their findings come to."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from msgspec.structs import replace

from modinspect.errors import InspectError
from modinspect.jobs.each import report_each
from modinspect.jobs.gathering import STATIC, gather
from modinspect.jobs.ranks import launch
from modinspect.report.findings import Finding, Severity, Skipped
from modinspect.report.model import LintReport, ModelReport
from modinspect.rules import RULES, find_rule
from modinspect.rules.judging import Verdict, at_or_above
from modinspect.rules.rank_divergence import settled
from modinspect.rules.suppressions import STALE, Suppressions
from modinspect.settings.config import Config, load_config
from modinspect.settings.quantities import parse_bytes, parse_count
from modinspect.subject import Subject

if TYPE_CHECKING:
    from modinspect.runtime.model.inputs import Inputs

Names = str | Iterable[str]


class Linter:
    """The config, with what the command line or a Python caller puts in its place."""

    KEYWORDS = (
        *("static", "select", "ignore", "fail_on", "baseline"),
        *("ignore_names", "ties", "max_params", "max_bytes"),
    )

    def __init__(
        self,
        *,
        static: bool = False,
        select: Names = (),
        ignore: Names = (),
        fail_on: str | None = None,
        baseline: str | os.PathLike[str] | None = None,
        ignore_names: Mapping[str, Names] | None = None,
        ties: Iterable[Sequence[str]] | None = None,
        max_params: int | str | None = None,
        max_bytes: int | str | None = None,
    ) -> None:
        self._static = static
        self.config = config = load_config()
        self._fail_on = (fail_on or config.fail_on).strip().lower()
        if self._fail_on not in get_args(Severity):
            raise InspectError(f"--fail-on takes one of error, warning, note, but got {fail_on!r}.")

        self._named = _rule_names(select, "--select")
        selected = self._named or _rule_names(config.select, f"{config.file}: select") or RULES
        ignored = _rule_names(ignore, "--ignore")
        ignored |= _rule_names(config.ignore, f"{config.file}: ignore") - self._named
        self._rules = [r for name, r in RULES.items() if name in selected and name not in ignored]
        if not self._rules:
            raise InspectError("Every selected rule is also ignored, so there is nothing to check.")
        self._reports_stale = STALE not in ignored

        globs = config.ignore_names if ignore_names is None else ignore_names
        self._suppressions = Suppressions(
            {find_rule(name, "ignore-names").name: _listed(each) for name, each in globs.items()}
        )
        given = {
            "baseline": baseline and Path(baseline),
            "ties": ties and tuple(map(tuple, ties)),
            "max_params": max_params and parse_count("--max-params", max_params),
            "max_bytes": max_bytes and parse_bytes("--max-bytes", max_bytes),
        }
        self._given = {name: value for name, value in given.items() if value is not None}
        self._checked: set[str] = set()
        self._in_doubt: set[str] = set()

    def lint_all(self, subjects: Sequence[Subject]) -> LintReport:
        *models, last = report_each(subjects, self._lint)
        # A suppression may be for a model that was not looked at this time.
        paths = {os.path.abspath(subject.name) for subject in subjects}
        everything = all(os.path.abspath(model.target) in paths for model in self.config.models)
        if everything and self._reports_stale and not any(m.error for m in (*models, last)):
            file = self.config.file.as_posix() if self.config.file else None
            stale = self._suppressions.stale(self._checked - self._in_doubt, file)
            last = replace(last, findings=(*last.findings, *stale))
        return LintReport(models=(*models, last))

    def lint(self, subject: Subject, inputs: Inputs | None = None) -> LintReport:
        """One target or live model. An error inside the model is part of the report."""
        return LintReport(models=(self._lint(subject, inputs),))

    def failing(self, report: LintReport) -> list[Finding]:
        return at_or_above(self._fail_on, (f for model in report.models for f in model.findings))

    def _lint(self, subject: Subject, inputs: Inputs | None = None) -> ModelReport:
        report = launch.across_ranks(self._lint_here)(subject, inputs)
        return settled(report, [rule.name for rule in self._rules], self._suppressions)

    def _lint_here(self, subject: Subject, inputs: Inputs | None) -> ModelReport:
        asked = {q for rule in self._rules for q in (rule.needs, rule.wants) if q}
        config = self._config_for(subject)
        facts = gather(subject, inputs, config, asked, static=self._static)
        if facts is None:
            idle = dict.fromkeys((rule.name for rule in self._rules), STATIC)
            skipped = tuple(Skipped(*each) for each in idle.items())
            report = ModelReport(target=subject.name, skipped=skipped)
        else:
            verdict = Verdict(facts, self._rules, self._named)
            findings, idle = verdict.findings(self._suppressions), verdict.idle
            report = replace(facts.report, findings=findings, skipped=tuple(verdict.skipped))
        self._checked.update(rule.name for rule in self._rules if rule.name not in idle)
        if self._static or subject.options.fake:
            self._in_doubt.update(idle)
        refused = [
            f"{name} cannot run: {why}." for name, why in idle.items() if name in self._named
        ]
        return replace(report, error=report.error or "\n".join(refused) or None)

    def _config_for(self, subject: Subject) -> Config:
        if not subject.is_live:
            return replace(self.config, **subject.settings | self._given)
        # The project's baseline is of one target, which a live model need not be.
        return replace(replace(self.config, baseline=None), **self._given)


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _rule_names(typed: Names, where: str) -> set[str]:
    words = [word for text in _listed(typed) for word in re.split(r"[,\s]+", text) if word]
    stale = where.endswith("ignore") and STALE
    return {word if word == stale else find_rule(word, where).name for word in words}
