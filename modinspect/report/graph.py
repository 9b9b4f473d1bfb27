"""The operator graph, and the edits that a pass made to it."""

from typing import Literal

from msgspec import Struct

from modinspect.report.cost import Phase


class Node(Struct, frozen=True, kw_only=True):
    name: str
    op: str
    target: str
    fqn: str | None
    phase: Phase | None


class Edit(Struct, frozen=True, kw_only=True):
    action: Literal["create", "erase", "replace"]
    node: str
    fqn: str | None
