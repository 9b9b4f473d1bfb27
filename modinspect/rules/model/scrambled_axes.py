from modinspect.facts.axes import MovedAxis
from modinspect.rules.rule import Facts, Fault, Faults, rule
from modinspect.text import shape_text


@rule("warning")
def scrambled_axes(facts: Facts, found: tuple[MovedAxis, ...]) -> Faults:
    """A `view` or `reshape` puts an axis in another place, as only `permute` can.

    The shape comes out right and the values keep their old order, so the next layer reads a mix of
    samples, positions and features.

    Move the axes with `permute` or `transpose`, and reshape only to split or merge neighbours.

    Flattening, splitting heads and pixel shuffle are fine. It is a note where the sizes may agree
    by chance, and it cannot show where the two axes have one size.

    Example:

        class Net(nn.Conv1d):
            def forward(self, x):
                batch, length, width = x.shape
      -         return super().forward(x.view(batch, width, length))
      +         return super().forward(x.transpose(1, 2))

        model, x = Net(6, 2, 3), torch.randn(4, 10, 6)
    """
    for each in found:
        is_doubtful = each.may_regroup and (
            each.computes_sizes or len(each.before + each.after) == 4
        )
        if facts.seen.guessed and each.may_regroup:
            continue  # the sizes are ours
        yield Fault(
            subjects=(each.fqn or "",),
            message=f"{each.function} turns {shape_text(each.before)} into "
            f"{shape_text(each.after)}, which moves the axis of {each.size:,} without moving its "
            f"values. {each.read_by} then reads them out of order.",
            fix=_fix(each),
            owner=each.fqn or "",
            place=each.place,
            severity="note" if is_doubtful or facts.seen.guessed else None,
        )


def _fix(each: MovedAxis) -> str:
    if sorted(each.before) == sorted(each.after) and len({*each.before}) == len(each.before):
        return f"Use permute{tuple(map(each.before.index, each.after))}."
    return "Move the axis with permute or transpose, and reshape only to split or merge neighbours."
