"""The operator graph, and the edits that a pass made to it."""

from typing import Literal

from msgspec import Struct

from modinspect.report.calls import Value
from modinspect.report.cost import Phase


class Node(Struct, frozen=True, kw_only=True):
    """`inputs` names the nodes that it reads. `fqn` is null only on a node that a pass made."""

    name: str
    op: str
    target: str
    fqn: str | None
    phase: Phase | None
    arguments: str = ""  # as Python, constants included
    inputs: tuple[str, ...] = ()
    outputs: tuple[Value, ...] = ()


class Edit(Struct, frozen=True, kw_only=True):
    """`by` is the node that took a replaced one's uses, or null if that was changed in place."""

    action: Literal["create", "erase", "replace"]
    node: str
    fqn: str | None
    by: str | None = None


class Check(Struct, frozen=True, kw_only=True):
    """What a pass left intact. `outputs_match` is null where only shapes could be compared."""

    outputs_match: bool | None
    difference: str | None
    lost_parameters: tuple[str, ...]
    lost_ties: tuple[tuple[str, ...], ...]
