"""What lint found, and what it could not check."""

from typing import Literal

from msgspec import Struct

Severity = Literal["error", "warning", "note"]


class Finding(Struct, frozen=True, kw_only=True):
    """`message` is the cause. `file` and `line` are the owning class's, where there is source."""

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
