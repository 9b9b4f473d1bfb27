"""An optimizer that a caller hands to `lint`, checked without a loop."""

from typing import Any

from torch import Tensor, nn, optim

from modinspect.errors import InspectError
from modinspect.facts.training import Network, Optimizer, Training, Weight
from modinspect.runtime.model.equality import identical
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.watching.optimizers import tensors_in


def training_of(model: nn.Module, title: str, given: Any, without_gradient: set[str]) -> Training:
    """`given` is an optimizer, or several."""
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    if not optimizers or not all(isinstance(each, optim.Optimizer) for each in optimizers):
        raise InspectError(f"optimizer= takes an optimizer or a list of them, but got {given!r}.")
    named, weights = Tree(model).parameters(), {}
    for name, tensor in named.items():
        learns = tensor.requires_grad and name not in without_gradient
        weights[id(tensor)] = Weight(
            model=title, name=name, trainable=tensor.requires_grad, passes=learns, nonzero=learns
        )
    network = Network(title=title, type=title, weights=tuple(weights.values()))

    def weight(held: Tensor) -> Weight:
        if id(held) in weights:
            return weights[id(held)]
        mastered = (weights[id(own)] for own in named.values() if _is_master(held, own))
        return next(mastered, Weight(model=None, name="", trainable=held.requires_grad))

    described = tuple(
        Optimizer(type=type(each).__name__, weights=tuple(map(weight, tensors_in(each))))
        for each in optimizers
    )
    return Training(
        networks=(network,), optimizers=described, weights=network.weights, watched=False
    )


def _is_master(held: Tensor, weight: Tensor) -> bool:
    """A copy in a wider type, which the optimizer steps in the weight's place."""
    return held.itemsize > weight.itemsize and identical(held.to(weight), weight)
