"""The config's `ignore-names`, the comments that ask for silence, and which of them are stale."""

import re
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from fnmatch import fnmatchcase
from functools import partial
from io import StringIO
from typing import NamedTuple

from modinspect.names import lineage
from modinspect.report.findings import Finding
from modinspect.rules import RULES
from modinspect.rules.rule import Fault
from modinspect.source import parsed, text_of

STALE = "stale-suppression"
_IGNORE = re.compile(r"#\s*modinspect:\s*ignore\b\s*(?:\[([^\]]*)\])?")


class Comment(NamedTuple):
    """One rule in a `modinspect: ignore[...]` comment."""

    file: str
    line: int
    rule: str


def comments_in(file: str) -> Iterator[Comment]:
    text = text_of(file)
    if "modinspect:" in text and parsed(text).body:
        for token in tokenize.generate_tokens(StringIO(text).readline):
            if token.type == tokenize.COMMENT and (found := _IGNORE.search(token.string)):
                names = re.findall(r"[^,\s]+", (found[1] or "").lower().replace("_", "-"))
                yield from (Comment(file, token.start[0], name) for name in names or [""])


class Suppressions:
    def __init__(self, globs: Mapping[str, Sequence[str]]) -> None:
        self._globs = globs
        self.used: set[tuple[str, str] | Comment] = set()
        self.comments: set[Comment] = set()

    def silence(self, rule: str, lines: Iterable[tuple[str | None, int | None] | None]) -> bool:
        """Whether a comment on one of these lines names the rule."""
        asked = {Comment(file, line, rule) for file, line in filter(None, lines) if file and line}
        found = asked.intersection(c for each in asked for c in comments_in(each.file))
        self.used |= found
        return bool(found)

    def merge(self, other: "Suppressions") -> None:
        self.used |= other.used
        self.comments |= other.comments

    def remaining(self, rule: str, fault: Fault, root: str = "") -> tuple[str, ...] | None:
        """The subjects that are not excused, or None if the whole fault is."""
        if rule not in self._globs:
            return fault.subjects
        subjects = fault.subjects or ("",)
        kept = tuple(name for name in subjects if not self._excuses(rule, name, root))
        if len(kept) == len(subjects):
            return fault.subjects
        return kept if kept and not fault.joint else None

    def stale(
        self, checked: Set[str], config_file: str | None, all_seen: bool
    ) -> Iterator[Finding]:
        """Only a rule that was `checked` can show that something excuses nothing.

        A glob may be for a model that was not looked at, so it is judged only if `all_seen`.
        """
        warn = partial(Finding, rule=STALE, severity="warning", file=config_file)
        for rule, globs in self._globs.items() if all_seen else ():
            unused = tuple(glob for glob in globs if (rule, glob) not in self.used)
            if unused and rule in checked:
                message = f"This `ignore-names` entry for {rule} matches no finding."
                yield warn(subjects=unused, message=message, fix="Remove it, or correct the name.")
        for file, line, rule in sorted(self.comments - self.used):
            is_allowed = Comment(file, line, STALE) in self.comments
            if (rule in checked or rule not in RULES) and not is_allowed:
                message = f"This line has no finding of {rule or 'a named rule'} to ignore."
                fix = "Remove the comment, or put ignore[rule] on the finding's own line."
                yield warn(subjects=(), message=message, fix=fix, file=file, line=line)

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
