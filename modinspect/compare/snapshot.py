"""What stays the same when a model is retrained: its tensors, its modules and what they compute."""

from math import prod
from typing import Any, Literal

from msgspec import Struct

from modinspect.formats import traits_of
from modinspect.report.model import ModelReport
from modinspect.report.tensors import Kind, Relation

Source = Literal["module", "torchscript", "export", "weights"]

SCHEMA = 2
UNKNOWN_REST = "..."  # ends the operators of a module in which chance or values choose the rest

_CONTAINERS = ("ModuleList", "ModuleDict", "ParameterList", "ParameterDict")


class Tensor(Struct, frozen=True, kw_only=True, gc=False):
    kind: Kind
    shape: tuple[int, ...] | None
    dtype: str | None
    trainable: bool | None


class Tie(Struct, frozen=True, kw_only=True):
    names: tuple[str, ...]
    relation: Relation


class Module(Struct, frozen=True, kw_only=True, omit_defaults=True):
    type: str
    settings: dict[str, Any] = {}
    outputs: tuple[str, ...] | None = None  # their shapes, with `*` for a size that may vary
    varies: bool = False  # chance or values choose what it calls, so `calls` leaves that out
    wiring: tuple[str, ...] | None = None  # what goes where, in steps whose sources look alike
    code: str | None = None  # a digest of its source, where a run may not show all of that


class Snapshot(Struct, frozen=True, kw_only=True):
    """`tensors` has every name, aliases too. What the source cannot tell is None."""

    schema: int = SCHEMA
    source: Source
    mode: str | None  # of the run that gave `calls`
    fake: bool = False
    inputs: tuple[str, ...] | None = None  # their shapes
    tensors: dict[str, Tensor]
    ties: tuple[Tie, ...] | None
    modules: dict[str, Module] | None = None
    operators: dict[str, tuple[str, ...]] | None = None  # none for torch's own layers
    calls: tuple[str, ...] | None

    @property
    def shapes(self) -> dict[str, tuple[int, ...] | None]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    @property
    def parameters(self) -> int:
        """The elements of all but buffers and constants, a tied tensor counted once."""
        aliases = {n for tie in self.ties or () if tie.relation != "overlap" for n in tie.names[1:]}
        return sum(
            prod(tensor.shape)
            for name, tensor in self.tensors.items()
            if tensor.kind in ("parameter", "unknown") and name not in aliases
            if tensor.shape is not None
        )

    @property
    def knows_every_tie(self) -> bool:
        """Metadata can declare a tie, but its silence does not prove that there is none."""
        return self.ties is not None and all(tie.relation != "declared" for tie in self.ties)


def snapshot_of(report: ModelReport) -> Snapshot:
    traits = traits_of(report.format)
    source: Source = traits.program or ("module" if report.modules else "weights")
    keeps_ties = source != "weights" or traits.keeps_ties
    ties = tuple(
        Tie(names=group.names, relation=group.relation if keeps_ties else "declared")
        for group in report.shared
        if keeps_ties or group.relation != "overlap"
    )
    # A run that failed has only the start of the order.
    calls = () if report.error else tuple(call.fqn for call in report.calls if not call.recompute)
    modules = {m.fqn: Module(type=m.type) for m in report.modules if m.type not in _CONTAINERS}
    return Snapshot(
        source=source,
        mode=report.run.mode if calls and report.run else None,
        tensors={
            name: Tensor(kind=row.kind, shape=row.shape, dtype=row.dtype, trainable=row.trainable)
            for row in report.tensors
            for name in (row.name, *row.aliases)
        },
        ties=ties if ties or keeps_ties else None,
        modules=modules or None,
        calls=calls or None,
    )
