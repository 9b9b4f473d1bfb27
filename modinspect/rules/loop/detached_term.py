from modinspect.facts.losses import Term
from modinspect.names import grouped
from modinspect.rules.rule import Fault, Faults, rule
from modinspect.text import at_place, figure

_KEEP_TENSOR = "Keep it a tensor, and compute it with torch's functions alone."
_FIXES = {
    "detach": "Remove the detach().",
    "data": "Use the tensor itself, without .data.",
    "no_grad": "Compute it outside no_grad().",
    "autograd.grad": "Pass create_graph=True.",
    **dict.fromkeys(("item", "float", "numpy", "array"), _KEEP_TENSOR),
    "tensor": "Use the tensor itself, or torch.stack for several.",
}
_SMOOTH = "Compute it from the probabilities or scores, with no argmax, threshold or cast between."


@rule("warning", yields_to=("no-update", "detached-parameter"))
def detached_term(terms: tuple[Term, ...]) -> Faults:
    """A term of the loss was computed from trainable tensors, and carries no gradient.

    It shows in the logged loss and trains nothing. The usual causes are `.item()`, `.data`,
    `detach()`, numpy, `torch.tensor(...)`, `no_grad`, an argmax, and a gradient penalty without
    `create_graph`.

    Keep the term a tensor with its graph.

    Targets, teachers, baselines, weights of terms and straight-through estimators are fine.

    Example:

        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
      -     penalty = model.weight.data.abs().sum()
      +     penalty = model.weight.abs().sum()
            (model(torch.randn(8, 4)).square().mean() + 0.01 * penalty).backward()
            optimizer.step()
    """
    real = [t for t in terms if any(t.values) and (t.is_sure or len(set(t.values)) > 2)]
    for term, *_ in grouped(real, lambda each: each.cut_at):
        where = at_place(term.added_at) if term.cut_at not in (None, term.added_at) else ""
        yield Fault(
            message=f"A term of {figure(next(filter(None, term.values)))} is added to the loss"
            f"{where} and trains nothing: {term.cut_by.strip('_')} on this line cuts it off from "
            "the weights.",
            fix=_FIXES.get(term.cut_by, _SMOOTH),
            place=term.cut_at or term.added_at,
            also_at=term.added_at,
        )
