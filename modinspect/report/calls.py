"""Calls: the executions of modules."""

from msgspec import Struct

from modinspect.report.cost import Flops, Memory, Operator, Timing
from modinspect.report.ranks import Collective
from modinspect.report.tensors import Stats


class Value(Struct, frozen=True, omit_defaults=True, gc=False):
    """A tensor that entered or left a call; `name` is its keyword, key or field, if any."""

    shape: tuple[int | None, ...]  # None for a ragged or data-dependent size
    dtype: str
    name: str | None = None


class CallStats(Struct, frozen=True, kw_only=True):
    """Over a call's floating outputs, and over the gradients that reached them. Null if none."""

    output: Stats | None
    gradient: Stats | None
    output_elements: int = 0
    gradient_elements: int = 0


class Call(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One execution of a module. `id` is its index in the report's calls."""

    id: int
    parent: int | None
    fqn: str
    type: str
    recompute: bool
    error: str | None
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    inferred: bool = False  # deduced from parameter reads, not seen
    flops: Flops | None = None  # with the calls inside
    self_flops: Flops | None = None
    memory: Memory | None = None  # with the calls inside
    self_memory: Memory | None = None
    time: Timing | None = None
    ops: tuple[Operator, ...] | None = None  # its own, not those of the calls inside
    collectives: tuple[Collective, ...] = ()
    stats: CallStats | None = None
