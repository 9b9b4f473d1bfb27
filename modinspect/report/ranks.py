"""What a model that spans several ranks adds to a report."""

from msgspec import Struct

from modinspect.report.cost import Phase
from modinspect.report.findings import Finding


class Placement(Struct, frozen=True, kw_only=True):
    """How a tensor lies on its device mesh, such as `Shard(0)`, and its bytes on each rank."""

    placements: tuple[str, ...]
    mesh: tuple[int, ...]
    rank_bytes: tuple[int, ...]


class Collective(Struct, frozen=True, kw_only=True):
    """`name` is `all-gather`, `reduce-scatter`, `all-reduce` or the like."""

    name: str
    phase: Phase
    bytes: int


class Ranks(Struct, frozen=True, kw_only=True):
    """The tensor bytes that each rank holds, and the bytes of one step's collectives by name."""

    world_size: int
    rank_bytes: tuple[int, ...]
    traffic: dict[str, int]


class Issued(Struct, frozen=True):
    """A collective that a rank asked for, and the call that it was in, if any."""

    name: str
    bytes: int
    fqn: str | None


class Activity(Struct, frozen=True, kw_only=True):
    """What one rank did in one step, or between two, as far as it got."""

    root: str = ""  # its class
    parameters: dict[str, str] = {}  # name -> its shape, dtype and whether it is frozen
    calls: tuple[str, ...] = ()
    trained: tuple[str, ...] | None = None  # what the output depends on; None until forward ends
    collectives: tuple[Issued, ...] = ()
    blocked: bool = False  # in the last of its collectives
    error: str | None = None

    def call_name(self, fqn: str) -> str:
        return ".".join(filter(None, (self.root, fqn)))


class Outcome(Struct, frozen=True, kw_only=True):
    """What a rank sends to rank 0."""

    error: str | None = None
    stopped: bool = False
    stuck: str | None = None  # where
    activities: dict[int, Activity] = {}
    findings: tuple[Finding, ...] = ()
    tensor_bytes: dict[str, int] = {}
    bytes: int | None = None
