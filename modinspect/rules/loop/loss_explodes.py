from itertools import pairwise
from math import inf, isfinite

from modinspect.facts.training import Training
from modinspect.facts.updates import Moves
from modinspect.names import grouped
from modinspect.report.training import Update
from modinspect.rules.rule import Fault, Faults, rule
from modinspect.text import figure

_GROWTH = 100
_GROWTH_OF_ANY = 10_000  # a critic's or a policy's loss may start near zero, and swing widely
_LEAST_UPDATE = 0.02


@rule("warning")
def loss_explodes(history: tuple[Update, ...], moves: Moves, training: Training) -> Faults:
    """The loss grows a hundredfold or more, and stays there for two steps.

    The updates are too large. The finding gives their size against that of the weights.

    Lower the rate or warm it up, and check the scale of inputs and targets.

    One spike is fine. So is a loss that changes its sign, and a GAN's or a policy's loss has to
    grow ten thousandfold.

    Example:

        model = nn.Linear(4, 2)
      - optimizer = torch.optim.SGD(model.parameters(), lr=30)
      + optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    """
    series = list(grouped(history, lambda update: update.optimizer))
    has_rivals = len({updates[0].loss for updates in series}) > 1
    for updates in series:
        first, number = updates[0], updates[0].optimizer
        losses = [update.loss for update in updates if update.loss is not None]
        if len(losses) < len(updates) or not isfinite(losses[0]) or any(n <= 0 for n in losses):
            continue
        norms = [update.grad_norm for update in updates if update.grad_norm]
        is_sure = first.chance or (norms and max(norms) > 10 * norms[0])
        growth = _GROWTH if is_sure and not has_rivals else _GROWTH_OF_ANY
        high = growth * max(losses[0], first.chance or 0)
        # A loss that has become NaN is no lower than it was.
        if not any(high < one < inf and not other <= high for one, other in pairwise(losses)):
            continue
        peak = max(filter(isfinite, losses))
        message = f"The loss grows from {figure(losses[0])} to {figure(peak)}"
        message += f" by step {losses.index(peak) + 1}."
        if sizes := [size for size in moves.sizes.get(number, ()) if isfinite(size)]:
            if max(sizes) < _LEAST_UPDATE:
                continue  # the data has changed, and not the model
            size = next(size for size in sizes if size >= _LEAST_UPDATE)
            message += f" Update {sizes.index(size) + 1} is {figure(size)} times the weights' size."
        rate = max((update.lr or 0 for update in updates), default=0)
        own = (each for each in training.stepping if rate in each.rates or not has_rivals)
        yield Fault(
            message=message,
            fix=f"Lower the rate{f' from {figure(rate)}' if rate else ''}, or warm it up. Check "
            "the scale of the inputs and the targets.",
            place=next((each.place for each in own), None) or training.backward_at,
        )
