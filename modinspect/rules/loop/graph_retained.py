from modinspect.facts.training import Retained
from modinspect.rules.rule import Fault, Faults, rule


@rule("warning")
def graph_retained(found: Retained | None) -> Faults:
    """The autograd graphs of earlier steps stay alive.

    `total += loss` makes `total` a part of every step's graph, and a list of losses or outputs
    holds each one. Memory then grows until the epoch ends, or runs out.

    Keep `loss.item()` or `output.detach()`.

    It takes three earlier graphs in a row, and so four steps; the last loss and the best may stay.
    The graphs of a validation without `no_grad` are not counted.

    Example:

        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        total = 0
        for _ in range(4):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 4)).square().mean()
            loss.backward()
            optimizer.step()
      -     total += loss
      +     total += loss.item()
    """
    if found:
        holder = f"`{found.variable}`" if found.variable else "Something"
        yield Fault(
            message=f"{holder} keeps the autograd graph of every earlier step alive, so memory "
            "grows with each step.",
            fix="Keep loss.item() or tensor.detach(), and not the tensor itself.",
            place=found.place,
            model=found.model,
        )
