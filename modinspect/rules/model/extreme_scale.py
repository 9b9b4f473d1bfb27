from modinspect.facts.behaviour import ScaleChange, Unfilled
from modinspect.rules.rule import Facts, Fault, Faults, rule


@rule("note")
def extreme_scale(
    facts: Facts, change: ScaleChange | None, unfilled: Unfilled | None = None
) -> Faults:
    """Activations or gradients grow or shrink a millionfold through the model.

    The first layers then learn nothing, or the first update is enormous, and float16 cannot hold
    both ends. The finding names the call where it starts. `trace --stats` shows every layer.

    Use an initialisation that suits the activation function, or add norms or residual connections.

    Only the model's two ends are compared, so a branch that is scaled down on purpose is fine.

    Example:

        model = nn.Sequential(*[nn.Linear(32, 32, bias=False) for _ in range(10)])
        for layer in model:
      -     nn.init.normal_(layer.weight, std=0.01)
      +     nn.init.xavier_normal_(layer.weight)
    """
    if change is None or unfilled:
        return
    how, factor = ("grow", change.factor) if change.factor > 1 else ("shrink", 1 / change.factor)
    yield Fault(
        subjects=(change.fqn,),
        message=f"The {change.of} {how} by a factor of {factor:.0e} on their way through the "
        f"model, from {facts.call_name(change.fqn)} on.",
        fix="Check the initialisation, or add norms or residual connections.",
        owner=change.fqn,
    )
