"""The mode of Dropout and BatchNorm in each call, and what the script does with the output."""

import re
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from modinspect.facts import Place
from modinspect.facts.modes import CallSite, Modes, TrainedInEval
from modinspect.names import lineage, parent
from modinspect.runtime.events import BeforeBackward, Entered, FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.nested import all_tensors, tensors_among
from modinspect.runtime.private.watching import BatchNorm, Dropout
from modinspect.runtime.recording.backward import named_losses
from modinspect.runtime.watching.events import (
    AfterBackward,
    BeforeUpdate,
    ModelCalled,
    ModelReturned,
    UpdatedByHand,
)
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.models import Model
from modinspect.runtime.watching.parameters import Entry
from modinspect.runtime.watching.uses import Use

# The torch functions that compare a prediction with a target.
_SCORING = re.compile(r".*(loss|cross_entropy).*|kl_div|_*(eq|ne|r?sub)_*")
_PREDICTING = ("argmax", "max", "topk", "softmax", "sigmoid", "numpy", "tolist", "item")
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")

_InEval = tuple[Model, str, tuple[str, ...], Place | None]


class Layers(LoopCollector):
    """Those whose result depends on their mode."""

    def start(self) -> None:
        self.any_ran = False
        self.active: WeakKeyDictionary[Use, dict[str, None]] = WeakKeyDictionary()  # in train mode
        self.trained_in_eval: dict[_InEval, None] = {}
        # Those in eval mode, under the outermost module that is.
        self._inactive: WeakKeyDictionary[Use, dict[str, dict[str, None]]] = WeakKeyDictionary()
        self._gradients: dict[Entry, _InEval] = {}  # which count once a step uses them

    @on(Entered)
    def entered(self, call: Entered) -> None:
        if call.module is not None and _depends_on_mode(call.module):
            self._note(call.module, call.args)

    @on(FunctionRan, *_DROPOUTS)
    def dropped(self, ran: FunctionRan) -> None:
        module = self.bus.module_of(self.recorder.open_frame())
        rate, training = ran.kwargs.get("p"), ran.kwargs.get("training")
        if module is not None and rate and training == module.training:
            self._note(module, ran.args)

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        self._gradients = {entry: why for entry, why in self._gradients.items() if entry.waiting}

    @on(AfterBackward)
    def passed(self, event: AfterBackward) -> None:
        for use in filter(self._inactive.__contains__, event.uses):
            modules, inactive = use.model.tree.by_name, self._inactive[use]
            reached = set(event.reached)
            for name, entry in self.loop.entries_of(use.model).items():
                # A norm that alone is kept in eval mode is so on purpose.
                if entry in reached and not isinstance(modules.get(parent(name)), BatchNorm):
                    for fqn in inactive.keys() & {"", *lineage(name)}:
                        self._gradients[entry] = use.model, fqn, tuple(inactive[fqn]), use.place

    @on(BeforeUpdate)
    @on(UpdatedByHand)
    def updating(self, event: object) -> None:
        self.trained_in_eval |= {why: None for entry, why in self._gradients.items() if entry.used}
        self._gradients = {entry: why for entry, why in self._gradients.items() if entry.waiting}

    def _note(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        use = self.loop.uses.running()
        if use is None or id(module) not in use.model.tree.names:
            return
        self.any_ran, fqn = True, use.model.tree.fqn(module)
        if module.training:
            self.active.setdefault(use, {})[fqn] = None
        elif use.with_grad and _is_in_training(module, args):
            modules = use.model.tree.by_name
            around = (name for name in ("", *lineage(fqn)) if name in modules)
            outermost = next(name for name in around if not modules[name].training)
            self._inactive.setdefault(use, {}).setdefault(outermost, {})[fqn] = None


class Site:
    def __init__(self) -> None:
        self.layers: dict[str, None] = {}
        self.scored: set[int] = set()  # which of its calls were compared with a target
        self.calls = self.graphs = 0
        self.trains = self.after_training = self.predicts = False
        self.only_dropout = True


class Sites(LoopCollector):
    """Follows each model's outputs through the script, to a score or to a backward pass."""

    def start(self) -> None:
        self.layers = self.using(Layers)
        self.all: dict[tuple[Model, Place | None, bool], Site] = {}
        self._sources = WeakIdKeyDictionary()  # tensor -> the sites that it was computed from
        self._needs_graph = False
        self._given: WeakKeyDictionary[Use, frozenset[Site]] = WeakKeyDictionary()

    def behind(self, tensors: Iterable[Tensor]) -> frozenset[Site]:
        return frozenset().union(*(self._sources.get(tensor, ()) for tensor in tensors))

    @on(ModelCalled)
    def called(self, event: ModelCalled) -> None:
        inputs = all_tensors((event.args, event.kwargs))
        self._given[event.use] = self.behind(inputs)
        # Forces, attacks and saliency need the graph.
        self._needs_graph = any(each.requires_grad and each.is_leaf for each in inputs)
        # A script may make a copy of its model for each task.
        self.all = {key: site for key, site in self.all.items() if key[0] in self.loop.models.all}

    @on(ModelReturned)
    def returned(self, event: ModelReturned) -> None:
        use, outputs = event.use, all_tensors(event.output)
        sites, active = self._given.pop(use), self.layers.active.pop(use, {})
        if active or not (use.with_grad and use.training):
            site = self.all.setdefault((use.model, use.place, use.with_grad), Site())
            site.layers |= active
            site.calls += 1
            if active and site.only_dropout:
                modules = use.model.tree.by_name
                has_norm = any(isinstance(modules.get(name), BatchNorm) for name in active)
                site.only_dropout = not (use.training or has_norm)
            if not (use.training or self._needs_graph):
                site.graphs += any(tensor.grad_fn for tensor in outputs)
            site.after_training |= self.loop.steps.passes > 0
            sites |= {site}
            scalars = (t for t in outputs if t.is_floating_point() and not t.dim())
            if named_losses(event.output) or next(scalars, None) is not None:
                _score([site])
        if sites:
            self._sources.update((tensor, sites) for tensor in outputs)

    @on(FunctionRan)
    def ran(self, ran: FunctionRan) -> None:
        if not self._sources or self.loop.uses.running():
            return
        inputs, made = tensors_among(*ran.args, *ran.kwargs.values()), tensors_among(ran.result)
        if (made or ran.name == "__setitem__") and (sites := self.behind(inputs)):
            self._sources.update((tensor, sites) for tensor in made or inputs[:1])
            targets = (t for t in inputs if t.dim() and t not in self._sources)
            if _SCORING.fullmatch(ran.name) and next(targets, None) is not None:
                _score(sites)

    @on(FunctionRan, *_PREDICTING)
    def read(self, ran: FunctionRan) -> None:
        if self._sources and not self.loop.uses.running():
            for site in self.behind(tensors_among(*ran.args[:1])):
                site.predicts = True

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        uses = self.loop.running_pass.uses if self.loop.running_pass else []
        direct = (self.all.get((use.model, use.place, use.with_grad)) for use in uses)
        for site in (*self.behind(event.roots), *filter(None, direct)):
            site.trains = True


@from_loop
def modes(sites: Sites) -> Modes:
    title_of, layers = sites.loop.title_of, sites.layers
    return Modes(
        in_eval=tuple(
            TrainedInEval(title_of(each[0]), *each[1:]) for each in layers.trained_in_eval
        ),
        sites=tuple(
            CallSite(
                model=title_of(model),
                place=place,
                with_grad=with_grad,
                layers=tuple(site.layers),
                scored=len(site.scored),
                trains=site.trains,
                after_training=site.after_training,
                predicts=site.predicts,
                only_dropout=site.only_dropout,
                graphs=site.graphs,
            )
            for (model, place, with_grad), site in sites.all.items()
        ),
        matter=layers.any_ran,
    )


def _score(sites: Iterable[Site]) -> None:
    for site in sites:
        if len(site.scored) < 2:
            site.scored.add(site.calls)


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, Dropout):
        return bool(module.p)
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return bool(module.dropout) and getattr(module, "num_layers", 2) > 1
    return isinstance(module, BatchNorm) and module.track_running_stats


def _is_in_training(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """As opposed to a frozen BatchNorm, or to a dropout in a frozen backbone."""
    own = [tensor.requires_grad for tensor in module.parameters(recurse=False)]
    if isinstance(module, BatchNorm) and own:
        return any(own)
    return any(own) or any(tensor.requires_grad for tensor in all_tensors(args))
