"""The modules and tensors that a model's attributes hold without registering them."""

from typing import NamedTuple

from torch import Tensor, nn

from modinspect.facts.strays import Stray
from modinspect.names import join
from modinspect.runtime.libraries import bookkeeping
from modinspect.runtime.model.attributes import held_by
from modinspect.runtime.model.autograd_graph import leaves_of, nodes_between
from modinspect.runtime.model.tree import Tree


class Held(NamedTuple):
    name: str
    owner: str
    tensor: Tensor

    def stray(self) -> Stray:
        """What it is at fault for, if forward reads it."""
        if self.tensor.requires_grad and self.tensor.is_leaf:
            return Stray(name=self.name, owner=self.owner, kind="parameter", how="plain")
        return Stray(name=self.name, owner=self.owner, kind="tensor")


class Attributes:
    """`accounted` has the ids of tensors that are registered, or are in an unregistered module."""

    def __init__(self, tree: Tree) -> None:
        self.modules: list[Stray] = []
        self.tensors: dict[int, list[Held]] = {}  # under each of its names
        self.accounted = {id(tensor) for _, _, tensor in tree.tensors()}
        known = set(tree.names)
        holders = [(tree.fqn(module), module) for module in tree.modules]
        for owner, holder in holders:
            for path, value in held_by(holder):
                if path.startswith(tuple(bookkeeping(holder))):
                    continue
                name = join(owner, path)
                if isinstance(value, Tensor):
                    self.tensors.setdefault(id(value), []).append(Held(name, owner, value))
                elif id(value) not in known:
                    inside = Tree(value, name)
                    if id(tree.modules[0]) in inside.names:
                        continue  # the way back to a larger model, of which this is a part
                    fresh = [m for m in inside.modules if id(m) not in known]
                    holders += [(inside.fqn(module), module) for module in fresh]
                    known.update(inside.names)
                    if state := {id(tensor) for _, _, tensor in inside.tensors()} - self.accounted:
                        self.accounted |= state
                        frozen = {t.requires_grad for t in inside.parameters().values()} == {False}
                        found = Stray(name=name, owner=owner, kind="module", frozen=frozen)
                        self.modules.append(found)
        self.tensors = {key: h for key, h in self.tensors.items() if key not in self.accounted}

    def strays(self) -> tuple[Stray, ...]:
        """Those that are a fault whether forward reads them or not."""
        found = list(self.modules)
        for (name, owner, tensor), *_ in self.tensors.values():
            if isinstance(tensor, nn.Parameter):
                if tensor.requires_grad:
                    found.append(Stray(name=name, owner=owner, kind="parameter"))
            elif (ids := {*map(id, parameters_behind([tensor]))}) and not ids & self.accounted:
                found.append(Stray(name=name, owner=owner, kind="parameter", how="computed"))
        return tuple(found)


def parameters_behind(tensors: list[Tensor]) -> list[Tensor]:
    return [leaf for leaf in leaves_of(nodes_between(tensors)) if isinstance(leaf, nn.Parameter)]
