"""What each rank holds and sends, added to a report."""

from collections import Counter

from msgspec.structs import replace

from modinspect.report.model import ModelReport
from modinspect.report.ranks import Ranks


def with_ranks(report: ModelReport) -> ModelReport:
    """Add the bytes of each rank. A step's cost is one rank's, so its weights are that rank's."""
    ranks, cost, notes = _ranks_of(report), report.cost, report.notes
    if ranks is not None and cost is not None:
        trained = (t for t in report.tensors if t.trainable and t.has_grad is not False)
        gradients = sum(t.placement.rank_bytes[0] for t in trained if t.placement)
        cost = replace(
            cost, weights=ranks.rank_bytes[0], gradients=gradients, adam_state=2 * gradients
        )
        notes += ("FLOPs and memory are those of rank 0.",)
    return replace(report, ranks=ranks, cost=cost, notes=notes)


def _ranks_of(report: ModelReport) -> Ranks | None:
    """From the placements of a report's tensors, and the collectives of its calls."""
    repeated = {name for g in report.shared if g.relation == "view" for name in g.names[1:]}
    placed = [(row, row.placement) for row in report.tensors if row.placement]
    if not placed or report.totals is None:
        return None
    held = [report.totals.bytes] * len(placed[0][1].rank_bytes)
    alike = Counter((r.bytes or 0, p.rank_bytes) for r, p in placed if r.name not in repeated)
    for (whole, parts), count in alike.items():
        held = [so_far - count * (whole - part) for so_far, part in zip(held, parts, strict=True)]
    traffic: Counter[str] = Counter()
    for call in () if report.error else report.calls:  # a part of a step would pass for one
        for collective in call.collectives:
            traffic[collective.name] += collective.bytes
    return Ranks(
        world_size=len(held), rank_bytes=tuple(held), traffic=dict(sorted(traffic.items()))
    )
