from collections.abc import Iterator

from modinspect.rules.facts import Facts
from modinspect.rules.loop import Words, faults
from modinspect.rules.rule import Fault, Unchecked, rule

_WORDS: Words = {
    "left-out": (
        "Gradients arrive here, but this was left out of {about}, so it never trains.",
        "Give it to the optimizer, or freeze what is not meant to train with "
        "requires_grad_(False).",
        None,
    ),
    "replaced": (
        "Gradients arrive here, but this was replaced after {about} was built. That still holds "
        "the old tensors, which are in no model, so the new ones never train.",
        "Build the optimizer after the last change to the model.",
        None,
    ),
    "other-model": (
        "Gradients arrive here, but {about} holds the parameters of another model, which get "
        "none. Nothing trains.",
        "Build the optimizer from this model's parameters.",
        None,
    ),
    "by-hand": (
        "Gradients arrive here, but the script's own update leaves this out, so it never trains.",
        "Update it too, or freeze what is not meant to train with requires_grad_(False).",
        None,
    ),
    "untrained": (
        "Gradients are computed for this network, and no optimizer holds it.",
        "If it is meant to train, give it to an optimizer. If not, freeze it with "
        "requires_grad_(False), which saves their time and memory.",
        "note",
    ),
}


@rule("error")
def not_in_optimizer(facts: Facts) -> Iterator[Fault | Unchecked]:
    """A parameter that gets gradients, that no optimizer holds, and that never moves.

    The loss falls, since the rest of the model trains, while this part keeps its first values.
    Either it was left out of the list that the optimizer was given, or it was replaced after the
    optimizer was built, as a new head often is. The optimizer then holds tensors of no model.

    Build the optimizer last, from `model.parameters()`, or freeze what is not meant to train.

    A parameter that the script updates by hand is fine, and so are a GAN's other network and an
    optimizer that steps master copies. It is a note for a whole network that nothing trains, such
    as a perceptual loss. `run` and `watch` check this, and `lint(model, batch,
    optimizer=optimizer)` does without a loop.

    Wrong:

        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 10))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model[1] = nn.Linear(4, 2)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()

    Right:

        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 10))
        model[1] = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    """
    return faults(facts, "unheld", _WORDS)
