from collections.abc import Iterable, Iterator

from modinspect.facts.training import Network, Optimizer, Training, Weight
from modinspect.names import common_start, grouped, names_a_copy
from modinspect.rules.rule import Fault, Faults, rule

_Diagnosis = tuple[str, list[Weight], Optimizer | None]  # a cause, and the optimizer at fault

_WORDS = {
    "left-out": (
        "These parameters get gradients, but {about} was not given them, so they never train.",
        "Give them to the optimizer, or freeze what is not meant to train with "
        "requires_grad_(False).",
    ),
    "replaced": (
        "These parameters never train, because they were replaced after {about} was built. The "
        "optimizer still holds the old tensors, which the model no longer uses.",
        "Build the optimizer after the last change to the model.",
    ),
    "other-model": (
        "These parameters get gradients and never train, because {about} was given the "
        "parameters of another model.",
        "Build the optimizer from this model's parameters.",
    ),
    "twice": (
        "These parameters get gradients and never train, because this {about} was given the same "
        "parameters as another optimizer.",
        "Build the optimizer from this model's parameters.",
    ),
    "by-hand": (
        "These parameters get gradients, but the script's own update skips them, so they never "
        "train.",
        "Update them too, or freeze what is not meant to train with requires_grad_(False).",
    ),
    "untrained": (
        "This network gets gradients, but no optimizer holds it, so it does not train.",
        "If it is meant to train, give it to an optimizer. If not, freeze it with "
        "requires_grad_(False), which saves time and memory.",
    ),
}


@rule("error")
def not_in_optimizer(training: Training) -> Faults:
    """A parameter that gets gradients, that no optimizer holds, and that never moves.

    The loss falls while this part keeps its first values. It was left out of the optimizer's list,
    or replaced after the optimizer was built, as a new head often is.

    Build the optimizer last, from `model.parameters()`, or freeze what is not meant to train.

    Updates by hand, a GAN's other network and master copies are fine. A whole network that nothing
    trains, such as a teacher, is a note. It stays an error if it is in train mode and either feeds
    one that trains, as an encoder does, or is its twin and no copy, as a second critic is.

    Example:

        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 10))
      + model[1] = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      - model[1] = nn.Linear(4, 2)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    """
    training.require_updates()
    for cause, weights, optimizer in _diagnoses(training):
        (model, names), (message, fix) = names_of(weights), _WORDS[cause]
        place = optimizer.place if optimizer else training.backward_at
        if cause == "untrained":
            place = next(each.called_at for each in training.networks if each.title == model)
        yield Fault(
            subjects=names or tuple(weight.name for weight in weights),
            message=message.format(about=optimizer and optimizer.type),
            fix=fix,
            place=place,
            model=model,
            severity="note" if cause == "untrained" else None,
        )


def misdirected(training: Training) -> list[Optimizer]:
    """The optimizers that were given other tensors in place of those that this rule names."""
    found = [(cause, each) for cause, _, each in _diagnoses(training) if each]
    starved = _starved(training)
    any_starved = any(each in starved for _, each in found)
    return [*starved * any_starved, *(each for cause, each in found if cause == "twice")]


def names_of(weights: Iterable[Weight]) -> tuple[str | None, tuple[str, ...]]:
    """The first model that has any of these, and their names in it."""
    own = next(iter(grouped((w for w in weights if w.model), lambda weight: weight.model)), [])
    return own[0].model if own else None, tuple(weight.name for weight in own)


def _diagnoses(training: Training) -> Iterator[_Diagnosis]:
    optimizers = training.optimizers
    if any(each.has_copies for each in optimizers):
        return  # it steps master copies, and an update need not show in the model yet
    held = {weight for each in optimizers for weight in each.weights}
    left = [weight for weight in training.weights if weight.nonzero and weight not in held]
    # A bias before a norm has only noise for a gradient, which an update by hand rounds away.
    by_hand = any(weight.moved for weight in left)
    left = [weight for weight in left if not (weight.moved or (by_hand and weight.faint))]
    for network in training.networks:
        if own := [weight for weight in left if weight.model == network.title]:
            yield from (each for each in _in_network(network, own, training) if each[1])
    # One that a model holds without registering it is another rule's.
    if loose := [w for w in left if not w.model and w.passes > 1 and w.name.isidentifier()]:
        yield ("left-out", loose, optimizers[0]) if optimizers else ("by-hand", loose, None)


def _in_network(network: Network, left: list[Weight], training: Training) -> Iterator[_Diagnosis]:
    holding = [each for each in training.optimizers if _holds(each, network)]
    orphaned = [each for each in training.optimizers if any(map(_is_orphan, each.weights))]
    if holding or any(weight.passes and weight.moved for weight in network.weights):
        at_fault = next(iter(orphaned or holding), None)
        cause = "replaced" if orphaned else "left-out" if holding else "by-hand"
        sure = at_fault in _starved(training)
        apart = [weight for weight in left if _is_kept_apart(weight) and not sure]
        yield "untrained", apart, None
        yield cause, [weight for weight in left if weight not in apart], at_fault
    elif starved := _starved(training):
        yield "replaced" if starved[0] in orphaned else "other-model", left, starved[0]
    else:
        cause, at_fault = _meant_for(network, training) or ("untrained", None)
        yield cause, left, at_fault


def _starved(training: Training) -> list[Optimizer]:
    """Those that find no gradient, unless that is because the graph is cut behind their weights."""
    return [
        each
        for each in (training.stepping if training.watched else training.optimizers)
        if each.outcomes <= {"none", "frozen"}
        if not any(
            weight.cut_off or (weight.nonzero and not training.watched) for weight in each.weights
        )
    ]


def _meant_for(network: Network, training: Training) -> tuple[str, Optimizer] | None:
    """The optimizer that a whole network was meant for. None for a teacher or a perceptual loss."""
    if not network.training or names_a_copy(network.variable or "", loosely=True):
        return None
    for alike in grouped(training.stepping, lambda each: frozenset(each.weights)):
        if alike[1:]:
            return "twice", _named_after(network, alike)
    holders = {n: each for n in training.networks for each in training.stepping if _holds(each, n)}
    shapes, values = (
        [getattr(w, key) for w in network.weights] for key in ("shape", "first_values")
    )
    twins = [
        n for n in holders if n.type == network.type and [w.shape for w in n.weights] == shapes
    ]
    if any([weight.first_values for weight in twin.weights] == values for twin in twins):
        return None  # it began as a copy, as a target network does
    partners = [*twins, *(other for other in holders if other.title in network.feeds)]
    if network.is_criterion:  # with weights of its own, as a centre loss has
        partners += [other for other in holders if network.title in other.feeds]
    return ("left-out", holders[partners[0]]) if partners else None


def _named_after(network: Network, alike: list[Optimizer]) -> Optimizer:
    """`optimizer_G` for `netG` or for `generator`. Otherwise the one that was built last."""
    names, own = (
        [each.variable.lower() for each in alike],
        (network.variable or network.type).lower(),
    )
    start, end = len(common_start(names)), len(common_start(name[::-1] for name in names))
    marks = zip(alike, (name[start : len(name) - end] for name in names), strict=True)
    return next((o for o, m in marks if m and (own.startswith(m) or own.endswith(m))), alike[-1])


def _holds(optimizer: Optimizer, network: Network) -> bool:
    return not set(optimizer.weights).isdisjoint(network.weights)


def _is_orphan(weight: Weight) -> bool:
    return weight.is_parameter and not (weight.model or weight.passes or weight.stepped)


def _is_kept_apart(weight: Weight) -> bool:
    return weight.apart or names_a_copy(weight.name.partition(".")[0], loosely=True)
