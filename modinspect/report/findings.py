"""What lint found, and what it could not check."""

from typing import Literal, get_args

from msgspec import Struct

Severity = Literal["error", "warning", "note"]
LEVELS: tuple[Severity, ...] = get_args(Severity)  # the gravest first


class Finding(Struct, frozen=True, kw_only=True):
    """`message` is the cause. `file` and `line` say where to mend it, if there is source."""

    rule: str
    severity: Severity
    subjects: tuple[str, ...]
    message: str
    fix: str
    file: str | None = None
    line: int | None = None


class Skipped(Struct, frozen=True):
    rule: str
    reason: str
