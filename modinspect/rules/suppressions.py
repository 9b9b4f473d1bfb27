"""The config's `ignore-names`, and which of them no longer excuse anything."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from modinspect.names import lineage
from modinspect.report.findings import Finding
from modinspect.rules.rule import Fault

STALE = "stale-suppression"


class Suppressions:
    def __init__(self, globs: Mapping[str, Sequence[str]]) -> None:
        self._globs = globs
        self.used: set[tuple[str, str]] = set()

    def remaining(self, rule: str, fault: Fault, root: str = "") -> tuple[str, ...] | None:
        """The subjects that are not excused, or None if the whole fault is."""
        if rule not in self._globs:
            return fault.subjects
        subjects = fault.subjects or ("",)
        kept = tuple(name for name in subjects if not self._excuses(rule, name, root))
        if len(kept) == len(subjects):
            return fault.subjects
        return kept if kept and not fault.joint else None

    def stale(self, checked: Collection[str], file: str | None) -> Iterator[Finding]:
        """Only a rule that was `checked` can show that its globs match nothing."""
        for rule, globs in self._globs.items():
            unused = tuple(glob for glob in globs if (rule, glob) not in self.used)
            if unused and rule in checked:
                yield Finding(
                    rule=STALE,
                    severity="warning",
                    subjects=unused,
                    message=f"This `ignore-names` entry for {rule} matches no finding.",
                    fix="Remove it, or correct the name.",
                    file=file,
                )

    def _excuses(self, rule: str, name: str, root: str) -> bool:
        """A module's name stands for all that is in it. The terminal's spelling is accepted too."""
        steps = list(lineage(name))
        shown = {f"{root}.{step}" for step in steps if step} if name else {root, "(root)"}
        matching = {
            (rule, glob)
            for glob in self._globs[rule]
            if glob in shown or any(step == glob or fnmatchcase(step, glob) for step in steps)
        }
        self.used |= matching
        return bool(matching)
