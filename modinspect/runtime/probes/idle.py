"""Why a parameter that got no gradient may be meant to get none from this pass."""

import gc
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn, optim

from modinspect.facts.gradients import Cut, Idle
from modinspect.names import ancestors, names_a_copy, parent, pattern, words_of
from modinspect.runtime.model.attributes import attributes_of
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import plain_objects
from modinspect.runtime.model.tree import Tree, is_container, type_name
from modinspect.runtime.probes.methods import is_behind_a_switch, is_copied_into
from modinspect.runtime.probes.reach import Reach, Route

_OTHER_SIDE = re.compile(r"source|src", re.IGNORECASE)  # of a translator, whose target is no copy
_OPPONENT = {"critic", "critics", "discriminator", "discriminators", "disc"}
_BESIDE_D = {"net", "model", "a", "b", "x", "y"}  # as in `netD_A`, and not in `d_proj`
_MOST_OBJECTS = 20_000


class IdleParts:
    """`active` names the parameters that got a gradient, and `called` the modules that ran."""

    def __init__(
        self,
        tree: Tree,
        active: Collection[str],
        called: Collection[str],
        began_equal: Callable[[Tensor, Tensor], bool],
        method: str = "forward",
    ) -> None:
        self._tree, self._method, self._began_equal = tree, method, began_equal
        self._modules = tree.by_name
        self._parameters = {name: t for name, kind, t in tree.tensors() if kind == "parameter"}
        self._active = {id(self._parameters[name]) for name in active if name in self._parameters}
        live = (name for name, tensor in self._parameters.items() if id(tensor) in self._active)
        self._alive = {fqn for name in live for fqn in ancestors(name)}
        self._called = {id(self._modules[fqn]) for fqn in called if fqn in self._modules}
        self._called_names = set(called)
        self._reach = cache(self._reach_to)
        self._is_copy = cache(self._has_original)
        self._switched = cache(lambda fqn, *rest: is_behind_a_switch(self._modules[fqn], *rest))

    def reasons(
        self,
        never: Iterable[str],
        cuts: Collection[Cut],
        noted: Mapping[str, Any],
        inputs: Inputs | None,
        *,
        can_choose: bool,
    ) -> Iterator[tuple[str, Idle]]:
        """For each of these parameters that may be meant to get no gradient.

        `noted` has the reasons that the run itself showed. There are no `inputs` for a loop, whose
        real training leaves less in doubt.
        """
        causes = {name: cut.cause for cut in cuts for name in cut.names}
        targets = {name for cut in cuts if cut.makes_target for name in cut.names}
        read = self._called_names.union(*map(ancestors, causes))
        left_out = inputs is None or bool(inputs.left_out)
        weak = inputs is not None and inputs.guess is not None and left_out
        for name in never:
            cause = causes.get(name)
            part, routes = self.routes_to(name, () if cause else read)
            ways = {each.way: each.method for each in reversed(routes) if not each.to_result}
            if cause is None:
                may_need_argument = ("unknown" in ways and left_out) or ("forward" in ways and weak)
            else:
                chosen = can_choose and any(r.to_result and r.way == "argument" for r in routes)
                may_need_argument = cause == "discarded" and (weak or chosen)
            # Later batches, or validation, may take a branch that a loop's first steps did not.
            may_be_passed = inputs is None and "forward" in ways
            idle = self.by_design(name, makes_target=name in targets)
            idle = idle or (self.as_a_teacher(name) if name in targets else None)
            if idle and (inputs or (self._active and idle.reason != "separate")):
                yield name, idle
            elif name in noted:
                yield name, Idle(noted[name], part)
            elif inputs is None and cause not in (None, "discarded"):
                continue
            elif "training" in ways and (inputs or cause is None):
                yield name, Idle("method", part, ways["training"])
            elif cause is None and can_choose and "argument" in ways:
                yield name, Idle("argument", part)
            elif "method" in ways and (cause is None or (inputs and not self._active)):
                yield name, Idle("method", part, ways["method"])
            elif may_need_argument:
                yield name, Idle("argument", part)
            elif cause is None and self._switched(*self._holder_of(part), may_be_passed):
                yield name, Idle("switch", part)

    def by_design(self, name: str, *, makes_target: bool) -> Idle | None:
        """As a copy of another part, or a network that is trained apart from the rest."""
        parts = [fqn for fqn in ancestors(name) if fqn not in self._alive]
        for fqn in (*parts, name):
            if self._is_copy(fqn, makes_target):
                return Idle("copy", fqn)
        for fqn in parts[:1]:
            own, words = self._layout(self._modules[fqn]), words_of(fqn)
            scores = any(len(t) == 1 and t.dim() > 1 for _, t in own)
            is_d = "d" in words and (_is_network(own) or words - _BESIDE_D == {"d"})
            if (scores and (is_d or words & _OPPONENT)) or self._has_own_optimizer(name):
                return Idle("separate", fqn)
        return None

    def as_a_teacher(self, name: str) -> Idle | None:
        """For a part that is cut off on purpose, and makes a target. It may be like no other."""
        parts = (fqn for fqn in ancestors(name) if fqn not in self._alive)
        named = (fqn for fqn in parts if names_a_copy(fqn) or "ref" in words_of(fqn))
        return next((Idle("teacher", fqn) for fqn in named), None)

    def routes_to(self, name: str, read: Collection[str] = ()) -> tuple[str, list[Route]]:
        """The outermost idle part around a parameter, and the code that leads to that part.

        The modules in `read` do not count as idle, though nothing in them got a gradient.
        """
        steps = [*ancestors(name), name]
        part = next(fqn for fqn in steps if fqn not in self._alive and fqn not in read)
        owner, attribute = self._holder_of(part)
        return part, self._reach(owner).routes_to(attribute)

    def _holder_of(self, part: str) -> tuple[str, str]:
        """The module whose code can name a part, and the attribute that the part is in."""
        while parent(part) and self._is_list(parent(part)):
            part = parent(part)
        return parent(part), part.rpartition(".")[2]

    def _is_list(self, fqn: str) -> bool:
        module = self._modules[fqn]
        return is_container(module) or (
            type(module) is nn.Sequential and id(module) not in self._called
        )

    def _reach_to(self, owner: str) -> Reach:
        fqns = ["", *(fqn for fqn in (*ancestors(owner), owner) if fqn and not self._is_list(fqn))]
        return Reach([self._modules[fqn] for fqn in fqns], self._method, self._called)

    def _has_original(self, fqn: str, makes_target: bool) -> bool:
        """A part with the same layout, whose copy this is by its name, its upkeep or its values."""
        module, attribute = self._modules.get(fqn), fqn.rpartition(".")[2]
        if module is None:
            shapes = (t.shape for t in self._parameters.values() if id(t) in self._active)
            return names_a_copy(fqn) and self._parameters[fqn].shape in shapes
        if "*" in pattern(attribute):
            return False  # the layers of a stack are often clones of each other
        own, holder = self._layout(module), self._modules[parent(fqn)]
        # A wrapper, such as torch's AveragedModel, is named for the copy that it holds.
        wrapper = (parent(fqn), *words_of(type_name(holder))) if parent(fqn) else ()
        # Two lone layers often have one shape by chance, so a vague name needs more to go by.
        is_named = names_a_copy(fqn, loosely=makes_target or _is_network(own))
        is_copy = is_named or any(map(names_a_copy, wrapper))
        is_copy = is_copy or is_copied_into(holder, attribute)
        for name, other in self._tree.named:
            if other is module or type_name(other) != type_name(module):
                continue
            theirs = self._layout(other)
            if [(n, t.shape) for n, t in own] != [(n, t.shape) for n, t in theirs]:
                continue
            if is_copy and not _OTHER_SIDE.search(name):
                return True
            if name in self._alive and parent(name) == parent(fqn) and self._same(own, theirs):
                return True
        return False

    def _layout(self, module: Any) -> list[tuple[str, Tensor]]:
        tensors = Tree(module).tensors()
        return [(n, t) for n, _, t in tensors if not nn.parameter.is_lazy(t) and t.dim()]

    def _same(self, own: list[tuple[str, Tensor]], theirs: list[tuple[str, Tensor]]) -> bool:
        """Two fresh norms are equal too, so only matrices count."""
        pairs = [(a, b) for (_, a), (_, b) in zip(own, theirs, strict=True) if a.dim() > 1]
        return bool(pairs) and all(self._began_equal(a, b) and a.any() for a, b in pairs)

    def _has_own_optimizer(self, name: str) -> bool:
        holders = (self._modules[fqn] for fqn in ("", *ancestors(name)))
        for value in (value for holder in holders for value in attributes_of(holder).values()):
            if isinstance(value, optim.Optimizer):
                held = {id(tensor) for group in value.param_groups for tensor in group["params"]}
                if (
                    id(self._parameters[name]) in held
                    and self._active
                    and held.isdisjoint(self._active)
                ):
                    return True
        return False


def handed_out(output: Any, tree: Tree) -> set[str]:
    """The parameters that a returned object can still compute with, as a lazy distribution can."""
    pending: list[Any] = [*plain_objects(output), *([output] if callable(output) else [])]
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        item = pending.pop()
        if id(item) not in seen and not isinstance(item, type | ModuleType):
            seen[id(item)] = item
            if isinstance(item, FunctionType):
                pending += item.__closure__ or ()
            elif not isinstance(item, Tensor | nn.Module):
                pending += gc.get_referents(item)
    modules = (item for item in seen.values() if isinstance(item, nn.Module))
    held = {id(tensor) for module in modules for _, _, tensor in Tree(module).tensors()}
    return {name for name, _, tensor in tree.tensors() if id(tensor) in held or id(tensor) in seen}


def _is_network(layout: list[tuple[str, Tensor]]) -> bool:
    """Not a lone layer."""
    return any(parent(name) for name, _ in layout)
