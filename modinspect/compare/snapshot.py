"""What stays the same when a model is retrained: tensors, ties, trainability and call order."""

from typing import Literal

from msgspec import Struct

from modinspect.report.model import ModelReport
from modinspect.report.tensors import Kind, Relation

Source = Literal["module", "torchscript", "export", "weights"]

_GRAPHS: dict[str | None, Source] = {"torchscript": "torchscript", "pt2": "export"}
_WEIGHTS_THAT_KEEP_TIES = ("torch-zip", "torch-legacy")


class Tensor(Struct, frozen=True, kw_only=True, gc=False):
    kind: Kind
    shape: tuple[int, ...] | None
    dtype: str | None
    trainable: bool | None


class Tie(Struct, frozen=True, kw_only=True):
    names: tuple[str, ...]
    relation: Relation


class Snapshot(Struct, frozen=True, kw_only=True):
    """`tensors` has every name, aliases too. What the source cannot tell is None."""

    source: Source
    mode: str | None  # of the run that gave `calls`
    tensors: dict[str, Tensor]
    ties: tuple[Tie, ...] | None
    calls: tuple[str, ...] | None

    @property
    def shapes(self) -> dict[str, tuple[int, ...] | None]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    @property
    def knows_every_tie(self) -> bool:
        """Metadata can declare a tie, but its silence does not prove that there is none."""
        return self.ties is not None and all(tie.relation != "declared" for tie in self.ties)


def snapshot_of(report: ModelReport) -> Snapshot:
    source = _GRAPHS.get(report.format, "module" if report.modules else "weights")
    keeps_ties = source != "weights" or report.format in _WEIGHTS_THAT_KEEP_TIES
    ties = tuple(
        Tie(names=group.names, relation=group.relation if keeps_ties else "declared")
        for group in report.shared
        if keeps_ties or group.relation != "overlap"
    )
    # A run that failed has only the start of the order.
    calls = () if report.error else tuple(call.fqn for call in report.calls if not call.recompute)
    return Snapshot(
        source=source,
        mode=report.run.mode if calls and report.run else None,
        tensors={
            name: Tensor(kind=row.kind, shape=row.shape, dtype=row.dtype, trainable=row.trainable)
            for row in report.tensors
            for name in (row.name, *row.aliases)
        },
        ties=ties if ties or keeps_ties else None,
        calls=calls or None,
    )
