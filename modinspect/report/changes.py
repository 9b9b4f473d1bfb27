"""What differs between two models."""

from typing import ClassVar

from msgspec import Struct

from modinspect.report.printable import Printable


class Movement(Struct, frozen=True, kw_only=True):
    """How far a tensor's values moved, over the elements that are finite on both sides."""

    changed: int
    elements: int
    max_abs: float | None
    relative: float | None  # the norm of the difference over the old norm, if that is not zero


class Change(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`message` says for people what changed, such as `float32 → bfloat16`."""

    kind: str
    names: tuple[str, ...]
    message: str
    movement: Movement | None = None


class DiffReport(Printable, frozen=True, kw_only=True):
    command: ClassVar[str] = "diff"
    before: str
    after: str
    changes: tuple[Change, ...]
    unchanged: tuple[str, ...] | None = None  # with --values: the tensors that did not move at all
    notes: tuple[str, ...] = ()
