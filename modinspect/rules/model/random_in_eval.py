from modinspect.facts.behaviour import Draw
from modinspect.facts.strays import ReadStrays
from modinspect.names import grouped, pattern
from modinspect.rules.rule import Facts, Fault, Faults, rule


@rule("warning", yields_to=("unregistered-module", "unregistered-parameter"))
def random_in_eval(facts: Facts, found: tuple[Draw, ...], read: ReadStrays | None = None) -> Faults:
    """An output that is random in eval mode.

    `F.dropout(x)` drops in eval mode too, since its `training` defaults to True; so does the
    `dropout_p` of `scaled_dot_product_attention`, and an `nn.Dropout` that is made in forward.
    Predictions are then noisy, and worse.

    Pass `training=self.training`, or use a registered `nn.Dropout`.

    The warning is for dropout, stochastic depth, RReLU and hand-made masks. Other draws are a note,
    since policies and VAEs sample on purpose, as is dropout that an installed library forces on.
    Draws that do not change the output, or that only the first call makes, are fine.

    Example:

        class Net(nn.Linear):
            def forward(self, x):
      -         return F.dropout(super().forward(x), 0.5)
      +         return F.dropout(super().forward(x), 0.5, training=self.training)

        model = Net(8, 8)
    """
    # What forward builds, it also fills with random numbers.
    built = {stray.owner: (stray.name,) for stray in read or () if stray.made_in_forward}
    dropping = [draw for draw in found if draw.drops]
    for draws in grouped(dropping, lambda draw: pattern(draw.fqn)):
        doubt = "" if draws[0].sure else " That is no fault if the graph was saved in train mode."
        if draws[0].meant:
            doubt = " The library passes training=True, so that is probably meant."
        yield Fault(
            subjects=tuple(dict.fromkeys(draw.fqn for draw in draws)),
            message=f"{_drawn(facts, draws[0])}{doubt}",
            fix="Pass training=self.training to dropout, or use a registered nn.Dropout.",
            owner=draws[0].fqn,
            traces_to=built.get(draws[0].fqn),
            severity="note" if doubt else None,
        )
    if sampling := [draw for draw in found if not draw.drops]:
        yield Fault(
            subjects=tuple(draw.fqn for draw in sampling),
            message=f"{_drawn(facts, sampling[0])} It is no dropout, so that may well be meant.",
            fix="If the model is not meant to sample, draw only when self.training is true.",
            owner=sampling[0].fqn,
            traces_to=built.get(sampling[0].fqn),
            severity="note",
        )


def _drawn(facts: Facts, draw: Draw) -> str:
    operator = draw.operator or "Python's or numpy's generator"
    return (
        f"{facts.call_name(draw.fqn)} draws random numbers in eval mode ({operator}), "
        "so the same input gives different outputs."
    )
