"""What differs between two models."""

from typing import ClassVar

from msgspec import Struct

from modinspect.report.printable import Printable


class Change(Struct, frozen=True, kw_only=True):
    """`message` says for people what changed, such as `float32 → bfloat16`."""

    kind: str
    names: tuple[str, ...]
    message: str


class DiffReport(Printable, frozen=True, kw_only=True):
    command: ClassVar[str] = "diff"
    before: str
    after: str
    changes: tuple[Change, ...]
    notes: tuple[str, ...] = ()
