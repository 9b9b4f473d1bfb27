from itertools import islice, pairwise

from modinspect.facts.data import Tally
from modinspect.rules.rule import Fault, Faults, rule
from modinspect.text import plural


@rule("warning")
def stale_metric(tallies: tuple[Tally, ...]) -> Faults:
    """A metric enters a validation with earlier batches still in it.

    Each score is then an average over all epochs so far, or over training too. It lags behind the
    model, and misleads early stopping and the choice of the best checkpoint.

    Reset the metric, the sum or the list before each validation.

    It covers torchmetrics, and variables that the script adds to and then divides or averages.
    Running averages of training are fine. It needs validations of two batches or more.

    Example:

        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        total = 0.0
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
      +     total = 0.0
            with torch.no_grad():
                for x, y in zip(torch.randn(3, 8, 4), torch.randn(3, 8, 2)):
                    total += F.mse_loss(model(x), y).item()
            print(total / 3)
    """
    yield from islice(filter(None, map(_fault, tallies)), 1)


def _fault(tally: Tally) -> Fault | None:
    if tally.is_metric:
        held = [plural(int(v[0]), "update") for v in tally.values if _grows(v) and v[0]]
        fix = "Call its reset() after each compute(), and give training a metric of its own."
    else:
        pairs = (pair for pair in pairwise(tally.values) if all(map(_grows, pair)))
        held = [f"a total of {two[0]:.4g}" for one, two in pairs if abs(two[0]) >= abs(one[-1])]
        fix = "Set it to zero, or empty it, before each validation."
    if not held:
        return None
    return Fault(
        message=f"{tally.name} begins a validation with {held[0]} from earlier batches, and goes "
        "on adding to that.",
        fix=fix,
        place=tally.place,
    )


def _grows(values: tuple[float, ...]) -> bool:
    sizes = [abs(value) for value in values]
    return len(sizes) > 1 and sizes == sorted(sizes) and sizes[-1] > sizes[0]
