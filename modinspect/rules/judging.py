"""From facts to findings: each rule in turn, without echoes, and placed in the source."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from modinspect.names import lineage
from modinspect.report.findings import LEVELS, Finding
from modinspect.rules.facts import Facts
from modinspect.rules.places import Places
from modinspect.rules.rule import CannotCheck, Fault, NotAsked, Rule, Unchecked
from modinspect.rules.suppressions import Suppressions


class Skip(Struct, frozen=True, kw_only=True):
    rule: str
    reason: str
    whole: bool = True  # False where the rule did the rest of its work
    applies: bool = True  # False where no run of this target could have checked it
    asked: bool = False  # the user named what could not be checked


class Coverage(Struct, frozen=True, kw_only=True):
    """The rules that ran on a target, and what they left out."""

    checked: frozenset[str] = frozenset()
    skips: tuple[Skip, ...] = ()


class Judgement:
    def __init__(self, facts: Facts, rules: Collection[Rule]) -> None:
        self._facts, self._rules = facts, rules
        self._faults: dict[str, list[Fault]] = {}
        skips = tuple(skip for rule in rules for skip in self._run(rule))
        self.coverage = Coverage(checked=frozenset(self._faults), skips=skips)

    def findings(self, suppressions: Suppressions) -> tuple[Finding, ...]:
        places, findings = Places(self._facts), []
        for rule in self._rules:
            for fault in self._without_echoes(rule):
                subjects = suppressions.remaining(rule.name, fault, self._facts.call_name(""))
                if subjects is None:
                    continue
                file, line = places.of(fault)
                findings.append(
                    Finding(
                        rule=rule.name,
                        severity=fault.severity or rule.severity,
                        subjects=subjects,
                        message=fault.message,
                        fix=fault.fix,
                        file=file,
                        line=line,
                    )
                )
        return tuple(sorted(findings, key=lambda finding: LEVELS.index(finding.severity)))

    def _run(self, rule: Rule) -> list[Skip]:
        try:
            if rule.needs in self._facts.seen.unanswered:
                raise CannotCheck(self._facts.seen.unanswered[rule.needs])
            results = list(rule.check(self._facts))
        except CannotCheck as why:
            applies = not isinstance(why, NotAsked)
            return [Skip(rule=rule.name, reason=str(why), applies=applies, asked=why.asked)]
        self._faults[rule.name] = [result for result in results if isinstance(result, Fault)]
        return [
            Skip(rule=rule.name, reason=part.reason, whole=False, asked=part.asked)
            for part in results
            if isinstance(part, Unchecked)
        ]

    def _without_echoes(self, rule: Rule) -> Iterable[Fault]:
        louder = [fault for name in rule.yields_to for fault in self._faults.get(name, ())]
        named = {name for fault in louder for name in fault.subjects}
        for fault in self._faults.get(rule.name, ()):
            names = fault.subjects if fault.traces_to is None else fault.traces_to
            if not (names and named and all(not named.isdisjoint(lineage(n)) for n in names)):
                yield fault
