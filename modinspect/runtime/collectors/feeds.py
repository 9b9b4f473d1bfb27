"""The data as it reaches each model and loss, and the loader that it came from."""

import re
from collections import Counter
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from modinspect.facts import Place
from modinspect.facts.data import Call, Label, Likeness, Loader, Role, Round
from modinspect.names import join
from modinspect.runtime import private
from modinspect.runtime.collectors.losses import BINARY, ELEMENTWISE, OVER_CLASSES, operands
from modinspect.runtime.collectors.modes import Site, Sites
from modinspect.runtime.events import FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.feeding import glances
from modinspect.runtime.feeding.datasets import Datasets, likeness_in
from modinspect.runtime.feeding.glances import Glance
from modinspect.runtime.feeding.later import evaluates_later
from modinspect.runtime.model.nested import all_tensors, named_tensors, tensors_among
from modinspect.runtime.private.operators import view_base
from modinspect.runtime.recording.drivers.data_parallel import SCATTER
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import (
    AfterBackward,
    AfterUpdate,
    ModelCalled,
    ModelReturned,
)
from modinspect.runtime.watching.fingerprints import sample
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.models import Model
from modinspect.runtime.watching.readings import has_values
from modinspect.runtime.watching.rehearsal.events import BatchDrawn, LoaderPass, PassEnded
from modinspect.runtime.watching.uses import Use

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_LABELS = re.compile(r"(^|[._])labels?$")
# What is kept, however long the loop goes on.
_ROUNDS, _ROUNDS_OF_A_LINE, _LINES, _CALLS, _TENSORS, _INDICES = 128, 16, 8, 8, 6, 64


class Feeding:
    """Becomes a `Call`."""

    def __init__(self, call: Call, inputs: list[Glance], given: list[Glance]) -> None:
        self.call, self.inputs = call, inputs
        self.given = given  # the labels among its arguments
        self.labels: dict[Place | None, tuple[Glance, dict[str, Any]]] = {}
        self.is_labelled_by_hand = True
        self.first_layer: Glance | None = None
        self.draws: Glance | None = None
        self.sites: list[Site] = []
        self.trains = False

    def all_glances(self) -> list[Glance]:
        labels = (glance for glance, _ in self.labels.values())
        return [*self.inputs, *self.given, *labels, *filter(None, (self.first_layer, self.draws))]

    def fact(self) -> Call:
        labels = [
            Label(values=glance.values, place=place, **rest)
            for place, (glance, rest) in self.labels.items()
        ]
        for given in self.given:  # a loss gets it flattened, and knows what it ignores
            if labels and labels[0].values.dtype == given.values.dtype:
                shown = replace(labels[0].values, name=given.values.name, shape=given.values.shape)
                labels[0] = replace(labels[0], values=shown)
            else:
                labels.append(Label(values=given.values, place=self.call.place))
        targets = {label.values.digest for label in labels}
        inputs = [glance.values for glance in self.inputs]
        inputs[1:] = [each for each in inputs[1:] if not each.digest or each.digest not in targets]
        return replace(
            self.call,
            trains=self.trains,
            scored=any(site.scored and not site.trains for site in self.sites),
            inputs=tuple(inputs),
            labels=tuple(labels),
            first_layer=self.first_layer and self.first_layer.values,
            draws=self.draws.values.digest if self.draws else (),
        )


class Supply:
    """Becomes a `Round`."""

    def __init__(self, number: int, loader: Loader | None, place: Place | None) -> None:
        self.number, self.loader = number, loader
        self.round = Round(loader=loader, role="other", place=place)
        self.calls: dict[tuple[str, Place | None], list[Feeding]] = {}
        self.sizes: set[tuple[int, int]] = set()  # the rows and the values of the last batch's
        self.indices: list[int] = []
        self.likeness: list[Likeness] = []
        self.mode = False, False  # of the last call: with gradients, and training
        self.is_fed = self.carries_state = self.more_follows = False

    def holds(self, tensor: Tensor) -> bool:
        return tensor.dim() > 0 and (len(tensor), tensor.numel()) in self.sizes

    def fact(self) -> Round:
        calls = [each.fact() for line in self.calls.values() for each in line]
        role: Role = self.round.role
        is_peek = self.loader is not None and not self.is_fed and bool(calls)
        if role == "other" and any(call.trains for call in calls):
            role = "training"
        elif role == "other" and any(call.scored for call in calls):
            role = "validation"
        return replace(
            self.round,
            role=role,
            indices=tuple(self.indices),
            is_peek=is_peek,
            carries_state=self.carries_state,
            more_follows=self.more_follows,
            likeness=tuple(self.likeness),
            calls=tuple(calls),
        )


class Feeds(LoopCollector):
    def start(self) -> None:
        self._sites = self.using(Sites)
        self.supplies: list[Supply] = []
        self.supply_of: WeakKeyDictionary[Use, Supply] = WeakKeyDictionary()
        self._rounds: tuple[Round, ...] | None = None
        self._datasets, self._numbers = Datasets(), count()
        self._loaders = WeakIdKeyDictionary()  # DataLoader -> Loader
        self._drawn: Counter[Loader | None] = Counter()
        self._open: dict[LoaderPass, Supply] = {}
        self._bare: dict[tuple[Place | None, bool, bool], Supply] = {}
        self._latest: Supply | None = None  # that gave a batch
        self._last: Feeding | None = None
        self._feeding: WeakKeyDictionary[Use, Feeding] = WeakKeyDictionary()
        self._first_inputs: dict[int, Glance] = {}  # by id, until the first layer has run
        self._draws: Glance | None = None
        self._lives: WeakKeyDictionary[Model, int] = WeakKeyDictionary()
        self._left_at: WeakKeyDictionary[Model, tuple[Tensor, Tensor]] = WeakKeyDictionary()
        self._detached = WeakIdKeyDictionary()  # from a graph, as a state is to be carried

    @on(BatchDrawn)
    def drawn(self, event: BatchDrawn) -> None:
        of = event.of
        indices = [each for each in (event.indices or ())[:_INDICES] if type(each) is int]
        if of.batches == 1 and self._has_room(of.place):
            loader = self._loaders.get(of.loader)
            if loader is None or loader.length != of.length:
                place = of.built_at or of.place
                loader = self._datasets.describe(of.loader, of.length, place, tuple(indices))
                self._loaders[of.loader] = loader
            self._open[of] = self._add(loader, of.place)
        self._latest = supply = self._open.get(of)
        if supply is not None:
            self._drawn[supply.loader] += 1
            supply.indices += indices[: _INDICES - len(supply.indices)]
            tensors = (t for t in all_tensors(event.batch) if has_values(t) and t.dim())
            supply.sizes = {(len(tensor), tensor.numel()) for tensor in tensors}

    @on(PassEnded)
    def ended(self, event: PassEnded) -> None:
        of = event.of
        if supply := self._open.pop(of, None):
            supply.round = replace(
                supply.round,
                role=of.role,
                epoch=of.epoch,
                batches=of.batches,
                was_cut=of.was_cut,
                is_declared=of.is_trainers,
            )

    @on(ModelCalled)
    def called(self, event: ModelCalled) -> None:
        use, named = event.use, named_tensors((event.args, event.kwargs))
        data = [(name, tensor) for name, tensor in named if self._is_data(tensor)]
        self._first_inputs = {}
        if data:
            supply, self._last = self._supply(use, [tensor for _, tensor in data]), None
            if supply is not None:
                self.supply_of[use] = supply
                self._last = self._record(supply, use, data[:_TENSORS])
        if self._last is not None:
            self._feeding[use] = self._last
        self._look_for_state(use, [tensor for _, tensor in named])

    @on(ModelReturned)
    def returned(self, event: ModelReturned) -> None:
        use, self._first_inputs = event.use, {}
        site = self._sites.all.get((use.model, use.place, use.with_grad))
        if site and use in self._feeding and len(self._feeding[use].sites) < _LINES:
            self._feeding[use].sites.append(site)

    @on(FunctionRan, SCATTER)
    def scattered(self, ran: FunctionRan) -> None:
        """Under DataParallel, the layers that are watched get the first share."""
        if whole := self._first_inputs.get(id(ran.args[0])):
            self._first_inputs[id(ran.result[0])] = Glance(whole.values.name, ran.result[0])

    @on(FunctionRan, "conv1d", "conv2d", "conv3d", "linear")
    def weighed(self, ran: FunctionRan) -> None:
        if not self._first_inputs or self._last is None or len(ran.args) < 2:
            return
        given, weight = ran.args[:2]
        sizes = {torch.Size(glance.values.shape).numel() for glance in self._first_inputs.values()}
        if has_values(given) and given.numel() in sizes:
            # A fixed 1×1 convolution is one way to normalise.
            if weight.requires_grad or weight.shape[2:] != (1, 1):
                self._last.first_layer = self._first_inputs.get(id(given)) or Glance(None, given)
            self._first_inputs = {}

    @on(FunctionRan, *OVER_CLASSES, *ELEMENTWISE, *BINARY, "ctc_loss")
    def scored(self, ran: FunctionRan) -> None:
        last, (given, target) = self._last, operands(ran)
        if last is None or target is None or not self._is_data(target):
            return
        if last.is_labelled_by_hand:
            last.labels, last.is_labelled_by_hand = {}, False
        classes, ignored = None, None
        if ran.name in OVER_CLASSES and not target.is_floating_point():
            classes, ignored = given.shape[given.dim() > 1], ran.kwargs.get("ignore_index", -100)
        is_reduced = ran.kwargs.get("reduction") != "none"
        self._label(last, target, ignored, classes=classes, is_reduced=is_reduced)

    @on(FunctionRan, "sub", "__rsub__", "eq", "__eq__")
    def compared(self, ran: FunctionRan) -> None:
        """A loss or an accuracy that is written out."""
        last, pair = self._last, tensors_among(*ran.args)
        if last is None or last.labels or len(pair) != 2 or self.loop.uses.running():
            return
        data = [tensor for tensor in pair if self._is_data(tensor)]
        are_paired = all(map(has_values, pair)) and pair[0].numel() == pair[1].numel()
        if are_paired and len(data) == 1 and data[0].dim():
            self._label(last, data[0], None, is_reduced=False)

    @on(FunctionRan, "randint", "randperm", "multinomial")
    def drew(self, ran: FunctionRan) -> None:
        if self._draws is None and not self.loop.uses.running() and has_values(ran.result):
            with private.unwatched():
                self._draws = Glance(None, ran.result.flatten()[:_INDICES])

    @on(FunctionRan, "detach", "detach_", "data")
    def detached(self, ran: FunctionRan) -> None:
        if isinstance(ran.result, Tensor) and (ran.args[0].grad_fn or ran.name == "detach_"):
            self._detached[ran.result] = None

    @on(FunctionRan, *RECURRENT, *(f"{name}_cell" for name in RECURRENT))
    def recurred(self, ran: FunctionRan) -> None:
        if use := self.loop.uses.running():
            self._look_for_state(use, tensors_among(*ran.args[1:4]))

    @on(AfterBackward)
    def passed(self, event: AfterBackward) -> None:
        for use in filter(self._feeding.__contains__, event.uses):
            self._feeding[use].trains = True

    @on(AfterUpdate)
    def updated(self, event: AfterUpdate) -> None:
        """Note where some weights were left, to tell later whether the script has replaced them."""
        for model in self._lives if self._latest else ():
            entries = map(self.loop.ledger.entries.get, map(id, model.root.parameters()))
            if entry := next((each for each in entries if each and each.nonzero), None):
                self._left_at[model] = entry.tensor, sample(entry.tensor)

    def rounds(self) -> tuple[Round, ...]:
        if self._rounds is None:
            lines = (line for supply in self.supplies for line in supply.calls.values())
            glances.read(glance for line in lines for each in line for glance in each.all_glances())
            self._rounds = tuple(supply.fact() for supply in self.supplies)
        return self._rounds

    def _is_data(self, tensor: Tensor) -> bool:
        is_output = tensor.grad_fn or tensor in self._detached or self._sites.behind([tensor])
        return not is_output and not isinstance(tensor, torch.nn.Parameter) and has_values(tensor)

    def _has_room(self, place: Place | None) -> bool:
        alike = sum(supply.round.place == place for supply in self.supplies)
        return len(self.supplies) < _ROUNDS and alike < _ROUNDS_OF_A_LINE

    def _add(self, loader: Loader | None, place: Place | None) -> Supply:
        self.supplies.append(Supply(len(self.supplies), loader, place))
        return self.supplies[-1]

    def _supply(self, use: Use, data: list[Tensor]) -> Supply | None:
        passes = self.loop.passes.feeding(use)
        for of in sorted(passes, key=lambda of: not self._gave(self._open.get(of), data)):
            supply = self._open.get(of)
            # A validation on plain tensors may come in the middle of an epoch.
            is_aside = of.role == "training" and not (use.with_grad or use.training)
            if not is_aside or self._gave(supply, data):
                if supply is not None:
                    supply.is_fed, supply.mode = True, (use.with_grad, use.training)
                return supply
        latest = self._latest
        if not passes and latest and self._gave(latest, data):
            # The iterator is gone: it was only peeked at, or a prefetcher had its last batch.
            is_last = any(place == use.place for _, place in latest.calls)
            if not latest.is_fed or (is_last and latest.mode == (use.with_grad, use.training)):
                return latest
        key = use.place, use.with_grad, use.training
        if key not in self._bare and len(self.supplies) < _ROUNDS:
            self._bare[key] = self._add(None, use.place)
        return self._bare.get(key)

    def _gave(self, supply: Supply | None, data: list[Tensor]) -> bool:
        return supply is not None and any(map(supply.holds, data))

    def _record(
        self, supply: Supply, use: Use, data: list[tuple[str | None, Tensor]]
    ) -> Feeding | None:
        model, draws, self._draws = use.model, self._draws, None
        callee = join(model.type, model.tree.names.get(use.frame.source, [""])[0])
        line = supply.calls.get((callee, use.place), [])
        if len(line) >= _CALLS or (not line and len(supply.calls) >= _LINES):
            return None
        if not supply.calls:
            self._begin(supply, use, [tensor for _, tensor in data])
        inputs, given = {}, []
        for name, tensor in data:
            if _LABELS.search(name or ""):
                given.append(Glance(name, tensor, ignored=-100))
            else:
                inputs[id(tensor)] = Glance(name, tensor, is_drawn=supply.holds(tensor))
        call = Call(
            callee=callee,
            place=use.place,
            step=self.loop.steps.taken,
            batch=self._drawn[supply.loader],
            life=self._lives.setdefault(model, next(self._numbers)),
        )
        feeding = Feeding(call, list(inputs.values()), given)
        feeding.draws, self._first_inputs = draws, inputs
        supply.calls[callee, use.place] = [*line, feeding]
        return feeding

    @private.unwatched()
    def _begin(self, supply: Supply, use: Use, data: list[Tensor]) -> None:
        if supply.loader is None:
            for tensor in data if use.with_grad else ():
                if (store := glances.sliced_from(tensor)) is not None:
                    supply.likeness += likeness_in(store, len(tensor))
            return
        if left := self._left_at.get(use.model):
            weight, values = left
            if not torch.equal(sample(weight).to(values), values):
                del self._left_at[use.model]
                self._lives[use.model] = next(self._numbers)
        if not use.with_grad or not use.training:
            supply.more_follows = evaluates_later(self._loaders)

    def _label(self, last: Feeding, target: Tensor, ignored: int | None, **rest: Any) -> None:
        if len(last.labels) < _TENSORS and (place := stack.user_place()) not in last.labels:
            last.labels[place] = Glance(None, _unflattened(target), ignored=ignored), rest

    def _look_for_state(self, use: Use, tensors: list[Tensor]) -> None:
        supply = self.supply_of.get(use) or self._latest
        if supply and any(tensor in self._detached for tensor in tensors):
            supply.carries_state = True


@from_loop
def rounds(feeds: Feeds) -> tuple[Round, ...]:
    return feeds.rounds()


def _unflattened(target: Tensor) -> Tensor:
    base = view_base(target)
    return base if base is not None and target.shape == (base.numel(),) else target
