"""From facts to findings: each rule in turn, without echoes, and placed in the source."""

from collections.abc import Collection, Iterable

from modinspect.names import lineage
from modinspect.report.findings import Finding, Skipped
from modinspect.rules.facts import Facts
from modinspect.rules.rule import CannotCheck, Fault, NotAsked, Rule, Unchecked
from modinspect.rules.suppressions import Suppressions

_LEVELS = ("error", "warning", "note")


class Verdict:
    """`idle` has the reason for each rule that checked nothing at all."""

    def __init__(self, facts: Facts, rules: Collection[Rule], named: Collection[str]) -> None:
        self._facts, self._rules = facts, rules
        self._faults: dict[str, list[Fault]] = {}
        self.skipped: list[Skipped] = []
        self.idle: dict[str, str] = {}
        for rule in rules:
            try:
                self._run(rule)
            except CannotCheck as reason:
                self.idle[rule.name] = str(reason)
                if rule.name in named or not isinstance(reason, NotAsked):
                    self.skipped.append(Skipped(rule.name, str(reason)))

    def findings(self, suppressions: Suppressions) -> tuple[Finding, ...]:
        sources = self._sources()
        findings = []
        for rule in self._rules:
            for fault in self._without_echoes(rule):
                subjects = suppressions.remaining(rule.name, fault, self._facts.call_name(""))
                if subjects is None:
                    continue
                around = (*reversed([*lineage(fault.owner)]), "")
                file, line = next((sources[fqn] for fqn in around if fqn in sources), (None, None))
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
        return tuple(sorted(findings, key=lambda finding: _LEVELS.index(finding.severity)))

    def _run(self, rule: Rule) -> None:
        if rule.needs in self._facts.seen.unanswered:
            raise CannotCheck(self._facts.seen.unanswered[rule.needs])
        results = list(rule.check(self._facts))
        self._faults[rule.name] = [r for r in results if isinstance(r, Fault)]
        self.skipped += [Skipped(rule.name, r.reason) for r in results if isinstance(r, Unchecked)]

    def _without_echoes(self, rule: Rule) -> Iterable[Fault]:
        louder = [fault for name in rule.yields_to for fault in self._faults.get(name, ())]
        named = {name for fault in louder for name in fault.subjects}
        for fault in self._faults.get(rule.name, ()):
            names = fault.subjects if fault.traces_to is None else fault.traces_to
            if not (names and named and all(not named.isdisjoint(lineage(n)) for n in names)):
                yield fault

    def _sources(self) -> dict[str, tuple[str, int | None]]:
        """The user's own classes or, in a model with none, those of its library."""
        modules = [info for info in self._facts.inventory.modules if info.file]
        own = [info for info in modules if info.fqn in self._facts.seen.own_code]
        return {
            name: (str(info.file), info.line)
            for info in own or (m for m in modules if not str(m.file).startswith("torch/"))
            for name in (info.fqn, *info.aliases)
        }


def at_or_above(level: str, findings: Iterable[Finding]) -> list[Finding]:
    return [f for f in findings if _LEVELS.index(f.severity) <= _LEVELS.index(level)]
