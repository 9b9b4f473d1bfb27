from collections.abc import Iterator

from modinspect.names import grouped, pattern
from modinspect.rules.facts import Facts
from modinspect.rules.rule import Fault, rule

_DROPOUT = ("dropout", "bernoulli", "attention")


@rule(
    "warning",
    needs="draws",
    wants="read",
    yields_to=("unregistered-module", "unregistered-parameter"),
)
def random_in_eval(facts: Facts) -> Iterator[Fault]:
    """An output that is random in eval mode.

    `F.dropout(x)` drops in eval mode too, since its `training` defaults to True; so does the
    `dropout_p` of `scaled_dot_product_attention`, and an `nn.Dropout` that is made in forward.
    Predictions then change from call to call, and are worse than they could be.

    Pass `training=self.training`, or use a registered `nn.Dropout`.

    Random numbers that do not change the output are fine. For a model that samples on purpose,
    list the call under `ignore-names`.

    Wrong:

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(8, 8)

            def forward(self, x):
                return F.dropout(self.layer(x), 0.5)

    Right:

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(8, 8)

            def forward(self, x):
                return F.dropout(self.layer(x), 0.5, training=self.training)
    """
    # What forward builds, it also fills with random numbers.
    built = {stray.owner: (stray.name,) for stray in facts.seen.read if stray.made_in_forward}
    for draws in grouped(facts.seen.draws, lambda draw: pattern(draw.fqn)):
        fqn, operator = draws[0].fqn, draws[0].operator or "Python's or numpy's generator"
        doubt = "" if draws[0].sure else " That is no fault if the graph was saved in train mode."
        yield Fault(
            subjects=tuple(dict.fromkeys(draw.fqn for draw in draws)),
            message=f"{facts.call_name(fqn)} draws random numbers in eval mode ({operator}), "
            f"so the same input gives different outputs.{doubt}",
            fix="Pass training=self.training to dropout, or use a registered nn.Dropout."
            if any(word in operator for word in _DROPOUT)
            else "Draw only if self.training or, if it samples on purpose, use `ignore-names`.",
            owner=fqn,
            traces_to=built.get(fqn),
            severity="note" if doubt else None,
        )
