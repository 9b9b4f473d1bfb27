"""What a rule is: a pure function from facts to faults, beside its explanation."""

import re
from collections.abc import Callable, Iterator
from inspect import Parameter, cleandoc, signature

from msgspec import Struct

from modinspect.facts import CannotCheck as CannotCheck
from modinspect.facts import Need, Place, Reads, types_of
from modinspect.facts import NotAsked as NotAsked
from modinspect.report.findings import Severity
from modinspect.rules.facts import Facts as Facts

NEEDS_A_LOOP = "it needs a training loop: use `modinspect run`"


class Fault(Struct, frozen=True, kw_only=True):
    """A finding, before it has its rule's name and a place in the source."""

    subjects: tuple[str, ...] = ()
    message: str
    fix: str
    owner: str | None = ""  # the fqn whose class is to be edited; None if the file is at fault
    place: Place | None = None  # a file and line, in place of the owner's
    also_at: Place | None = None  # another line on which a comment may silence it
    model: str | None = None  # from a fact of the whole loop: the title, if not the main model's
    severity: Severity | None = None  # where the evidence is weaker than the rule's level
    joint: bool = False  # the subjects are at fault together, so excusing one excuses all
    traces_to: tuple[str, ...] | None = None  # for `yields_to`, if not the subjects
    explains_all: bool = False  # every fault of a rule that yields to it is its echo


class Unchecked(Struct, frozen=True):
    """A part of a rule's work that could not be done."""

    reason: str
    asked: bool = False  # the user asked for this part by name, so lint must not pass without it
    model: str | None = None


class Remark(Struct, frozen=True):
    """A note on the run, which is no finding."""

    text: str
    model: str | None = None


Faults = Iterator[Fault | Unchecked | Remark]
Check = Callable[..., Faults]


class Example(Struct, frozen=True):
    """Code that breaks a rule, and the same code mended. tests/rules/test_examples.py runs both."""

    diff: str

    @property
    def wrong(self) -> str:
        return self._without("+")

    @property
    def right(self) -> str:
        return self._without("-")

    def _without(self, mark: str) -> str:
        return "\n".join(line[2:] for line in self.diff.split("\n") if not line.startswith(mark))


class Rule(Struct, frozen=True, kw_only=True):
    """`needs` has the type of each argument of `check`. It can do without those that it `wants`.

    A fault that a rule in `yields_to` has named, at its level or a graver one, is dropped.
    """

    name: str
    severity: Severity
    summary: str
    explanation: str
    example: Example
    check: Check
    needs: dict[str, Need]
    wants: frozenset[str]
    yields_to: tuple[str, ...]
    reads: tuple[Reads, ...]

    @property
    def required(self) -> list[Need]:
        return [need for name, need in self.needs.items() if name not in self.wants]

    @property
    def in_loop(self) -> bool:
        return ".loop." in self.check.__module__


def rule(
    severity: Severity, *, yields_to: tuple[str, ...] = (), reads: tuple[Reads, ...] = ()
) -> Callable[[Check], Rule]:
    """The function gives the rule its name, and the docstring gives it its text.

    Its arguments are given by their types: `Facts`, or any fact that a collector gives. Without
    that fact the rule is skipped, unless the argument has a default. It is also skipped under a
    wrapper that hides what it `reads`.

    The first paragraph is the summary. The docstring ends with `Example:` and an indented diff,
    whose `-` lines are only in the wrong code, and whose `+` lines are only in the right code.
    """

    def make(check: Check) -> Rule:
        text, _, diff = cleandoc(check.__doc__ or "").partition("\n\nExample:\n\n")
        summary, *paragraphs = text.split("\n\n")
        arguments = signature(check).parameters.values()
        return Rule(
            name=check.__name__.replace("_", "-"),
            severity=severity,
            summary=summary,
            explanation="\n\n".join(paragraph.replace("\n", " ") for paragraph in paragraphs),
            example=Example(re.sub(r"(?m)^  ", "", diff)),
            check=check,
            needs={name: need for name, need in types_of(check).items() if name != "return"},
            wants=frozenset(a.name for a in arguments if a.default is not Parameter.empty),
            yields_to=yields_to,
            reads=reads,
        )

    return make
