"""An optimizer that a caller hands to `lint`, checked without a loop."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from modinspect.errors import InspectError
from modinspect.report.loop import Evidence, Loop
from modinspect.runtime.model.equality import identical
from modinspect.runtime.model.tree import Tree


def loop_of(model: nn.Module, given: Any, without_gradient: set[str]) -> Loop:
    """`given` is an optimizer, or several."""
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise InspectError(f"optimizer= takes an optimizer or a list of them, but got {given!r}.")
    tensors = [t for each in optimizers for group in each.param_groups for t in group["params"]]
    held, names = set(map(id, tensors)), dict[int, str]()
    trainable, named = [], {}
    for name, kind, tensor in Tree(model).tensors():
        if kind == "parameter" and names.setdefault(id(tensor), name) == name:
            named[name] = tensor
            trainable += [id(tensor)] * tensor.requires_grad
    strangers = [tensor for tensor in tensors if id(tensor) not in names]
    left = tuple(names[k] for k in trainable if k not in held and names[k] not in without_gradient)
    left = tuple(name for name in left if not any(_is_master(t, named[name]) for t in strangers))
    about, found = type(optimizers[0]).__name__, []
    if left:
        cause = "replaced" if strangers else "left-out"
        found.append(Evidence(topic="unheld", cause=cause, names=left, about=about))
    elif not trainable:
        frozen = tuple(name for key, name in names.items() if key in held)
        found.append(Evidence(topic="idle", cause="frozen", names=frozen, about=about))
    return Loop(evidence=tuple(found), checked=frozenset(("unheld", "idle")))


def _is_master(held: Tensor, weight: Tensor) -> bool:
    """A copy in a wider type, which the optimizer steps in the weight's place."""
    return held.itemsize > weight.itemsize and identical(held.to(weight), weight)
