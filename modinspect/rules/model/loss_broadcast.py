from modinspect.facts.losses import Broadcast
from modinspect.names import grouped
from modinspect.rules.rule import Facts, Fault, Faults, rule
from modinspect.text import shape_text

_HERE = "Give both the same shape, with squeeze() on the one that has the extra axis."
_EARLIER = "The target is square already. Find the line that computes it, and squeeze() there."


@rule("warning")
def loss_broadcast(facts: Facts, found: tuple[Broadcast, ...]) -> Faults:
    """On the way to a loss or a metric, N×1 meets N and becomes N×N.

    Every prediction is compared with every target, and the model learns their mean. torch warns of
    this only in some of its own losses. B×1×H×W against B×H×W is the same fault, and `run` also
    finds it in an accuracy.

    Give both the same shape, with `squeeze(-1)` on the one that has the extra axis.

    Pairs that are meant are fine: an axis added by hand, as in `a[:, None] - b`, or a result that
    goes through more than elementwise arithmetic and sums.

    Example:

        class Net(nn.Linear):
            def forward(self, x, target):
      -         return (super().forward(x) - target).square().mean()
      +         return (super().forward(x).squeeze(-1) - target).square().mean()

        model, x = Net(8, 1), (torch.randn(4, 8), torch.randn(4))
    """
    for first, *_ in grouped(found, lambda each: each.site.place or each.site.fqn):
        site, (one, other) = first.site, map(shape_text, first.shapes)
        yield Fault(
            subjects=(site.producer or site.fqn or "",),
            message=f"{site.function} broadcasts {one} against {other} to "
            f"{shape_text(first.result)}, so the {'metric' if first.in_metric else 'loss'} pairs "
            "every sample with every other.",
            fix=_EARLIER if first.result in first.shapes else _HERE,
            owner=site.fqn or site.producer or "",
            place=site.place,
            # Made-up inputs say nothing of the shapes that the user's targets have.
            severity="note" if facts.seen.guessed else None,
        )
