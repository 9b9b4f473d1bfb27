"""The unregistered things that a forward pass reads."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import torch
from msgspec.structs import replace
from torch import Tensor, jit, nn

from modinspect.facts.strays import ReadStrays, Strangers, Stray
from modinspect.formats import traits_of
from modinspect.names import ancestors, join, parent
from modinspect.runtime.events import FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.nested import all_tensors, is_inexact
from modinspect.runtime.model.parallel import stand_ins
from modinspect.runtime.model.storages import storages_of
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.probes.attributes import Attributes, Held
from modinspect.runtime.probes.dataflow import Dataflow, Source
from modinspect.runtime.probes.first_step import Forwarded, StepCollector
from modinspect.runtime.probes.left_behind import left_behind
from modinspect.runtime.probes.mentions import functions_of
from modinspect.runtime.probes.methods import changed_later
from modinspect.runtime.probes.runs import Runs, from_steps
from modinspect.runtime.step import Step
from modinspect.runtime.watching.loop import Loop, from_loop
from modinspect.runtime.watching.models import Model

_MOVES = ("type_as", "cuda", "new_tensor", "_assert_tensor_metadata")
_INDEXING = {"aten.index", "aten.index_put", "aten.index_put_"}
_ANY_ATTRIBUTE = {"setattr", "vars", "__dict__"}
_MOVES_IN_SCRIPT = re.compile(r"prim\.device\(|torch\.type_as\(")


class _Reads(StepCollector):
    """On the device that it already is on, `.to()` runs no operator. Only its function is seen."""

    def start(self) -> None:
        step = self.first.step
        self._before, self.moved = Attributes(step.tree), set[str]()
        # The plain tensors that each was made from, until it meets one that moves with the model.
        self._behind = {key: {h.name for h in same} for key, same in self._before.tensors.items()}
        self._behind |= {key: {name} for key, name in _graph_constants(step).items()}
        self._placed = {id(tensor) for _, _, tensor in step.tree.tensors()}
        self._placed.update(map(id, self.first.given))
        self._alive: list[Tensor] = []

    @on(FunctionRan, "device")
    def asked_for_device(self, ran: FunctionRan) -> None:
        """A cache that is rebuilt for each device is first asked for its own."""
        self.moved.update(self._behind.get(id(ran.args[0]), ()))

    @on(FunctionRan)
    def ran(self, ran: FunctionRan) -> None:
        if not self._behind:
            return
        given = list(map(id, all_tensors((ran.args, ran.kwargs))))
        names = {name for key in given for name in self._behind.get(key, ())}
        made = all_tensors(ran.result)
        places = any(isinstance(arg, torch.device | str | Tensor) for arg in ran.args[1:])
        moves = ran.name in _MOVES or (ran.name == "to" and places)
        if moves or ran.kwargs.get("device") is not None:
            self.moved |= names
        if not self._placed.isdisjoint(given):
            self._placed.update(map(id, made))
        else:
            self._placed.difference_update(map(id, made))  # an id may be used again
            self._alive += made if names else []
            self._behind |= dict.fromkeys(map(id, made if names else ()), names)

    @on(Forwarded)
    def forwarded(self, event: Forwarded) -> None:
        step = self.first.step
        self.found = list(_strays_read(step, self._before, self.first.flow, self.first.given))
        self.moved |= {stray.name for stray in self.found if _script_moves(step, stray)}
        self._alive.clear()


@from_steps("train", "eval", watching=_Reads)
def strays(runs: Runs) -> ReadStrays:
    tree = Tree(runs.experiment.loaded.module)
    if explaining := left_behind(tree, runs.failure()):
        return explaining
    runs.experiment.require_operators()
    known = {stray.name for stray in Attributes(tree).strays()}
    found = []
    for first in runs.whose_forward_ran():
        # What the very first call made is no stray in the second.
        seen = first.cold.bus.collected(_Reads)
        fresh = [stray for stray in seen.found if stray.name not in known]
        known.update(stray.name for stray in fresh)
        found += [each for each in fresh if each.kind != "tensor" or each.name not in seen.moved]
    return ReadStrays(tuple(found))


@from_loop
def strangers(loop: Loop, model: Model) -> Strangers | None:
    """An optimizer may hold what a model does not."""
    untrained = loop.ledger.untrained_strangers(loop.optimizers.held())
    plain = (held for key, held in model.plain_leaves.items() if key in untrained)
    strays = (Stray(name=h.name, owner=h.owner, kind="parameter", how="plain") for h in plain)
    all_train = not untrained and not loop.ledger.saw_passing_parameter
    return Strangers(all_train=all_train, untrained=tuple(strays)) if loop.steps.passes else None


def _strays_read(
    step: Step, before: Attributes, flow: Dataflow, given: list[Tensor]
) -> Iterator[Stray]:
    expected = before.accounted | stand_ins(step.tree).keys()
    expected |= set(map(id, given))
    constants, strangers = _graph_constants(step), []
    for key, source in flow.sources.items():
        tensor = source.tensor
        if key in expected:
            continue
        if holders := before.tensors.get(key):
            calls = {operation.fqn for operation in source.readers}
            held = next((each for each in holders if each.owner in calls), holders[0])
            if (stray := held.stray()).kind == "parameter":
                yield stray
            elif tensor.dim() and not _moved_with_the_model(step.tree, held):
                yield replace(stray, how=_why_harmless(step.tree, held, source) or "held")
        elif key in constants and tensor.dim():
            yield Stray(name=constants[key], owner=parent(constants[key]), kind="tensor")
        elif isinstance(tensor, nn.Parameter) and tensor.requires_grad:
            strangers.append(source)
    if strangers:
        # PEFT wraps the transpose of a frozen weight in a Parameter, only to keep its type.
        old = (tensor for _, _, tensor in step.tree.tensors() if id(tensor) in before.accounted)
        known = {storage for tensor in old for storage in storages_of(tensor)}
        new = [source for source in strangers if known.isdisjoint(storages_of(source.tensor))]
        # BigBird builds a layer in forward, and swaps its own weights in for the new ones.
        new = [source for source in new if not flow.useful.isdisjoint(source.readers)]
        late = {id(tensor): name for name, _, tensor in Tree(step.loaded.module).tensors()}
        yield from (_stranger(each, step.tree, late.get(id(each.tensor))) for each in new)


def _why_harmless(tree: Tree, held: Held, source: Source) -> Literal["index", "cache"] | None:
    """torch takes indices and single numbers from the CPU, whichever device the model is on."""
    reads = {operation.name for operation in source.readers}
    indexes = reads <= _INDEXING and not is_inexact(held.tensor)
    if indexes or reads == {"aten._local_scalar_dense"}:
        return "index"
    return "cache" if _attribute_of(held) in changed_later(tree.by_name.get(held.owner)) else None


def _attribute_of(held: Held) -> str:
    return re.split(r"[.\[]", held.name.removeprefix(held.owner).lstrip("."))[0]


def _moved_with_the_model(tree: Tree, held: Held) -> bool:
    """Whether a module around it overrides `_apply` or `to`, and sees to it there."""
    for fqn in filter(tree.by_name.__contains__, ("", *ancestors(held.name))):
        for method, function in functions_of(type(tree.by_name[fqn])):
            if method in ("_apply", "to", "cuda") and (code := getattr(function, "__code__", None)):
                names = {*code.co_names, *(c for c in code.co_consts if isinstance(c, str))}
                if _attribute_of(held) in names or (fqn == held.owner and names & _ANY_ATTRIBUTE):
                    return True
    return False


def _graph_constants(step: Step) -> dict[Any, str]:
    """An exported graph keeps plain attributes under their names, and numbers its literals."""
    named = step.loaded.constants if traits_of(step.loaded.format).program == "export" else ()
    return {entry.identity: entry.name for entry in named if "lifted_tensor" not in entry.name}


def _stranger(source: Source, tree: Tree, late_name: str | None) -> Stray:
    """A Parameter that nothing held when forward began."""
    frame = source.readers[-1].frame  # the first may only initialise it
    calls = [each.fqn for each in frame.lineage()] if frame else []
    depth = next((depth for depth, fqn in enumerate(calls) if fqn in tree.by_name), 0)
    owner = calls[depth] if calls else ""
    if depth:
        name = calls[depth - 1]
        how: Any = "nowhere" if "<" in name else "late"
        return Stray(name=name, owner=owner, kind="module", how=how)
    if late_name is not None:
        return Stray(name=late_name, owner=parent(late_name), kind="parameter", how="late")
    return Stray(name=join(owner, "<Parameter>"), owner=owner, kind="parameter", how="nowhere")


def _script_moves(step: Step, held: Stray) -> bool:
    """TorchScript's calls reach no function mode, so its code has to tell."""
    owner = step.tree.by_name.get(held.owner)
    code = getattr(owner, "code", "") if isinstance(owner, jit.ScriptModule) else ""
    return bool(_MOVES_IN_SCRIPT.search(code))
