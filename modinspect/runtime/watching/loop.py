"""What a training loop is made of, kept up to date as the watcher tells what happens."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from modinspect.facts import CannotCheck, Need, Place, types_of
from modinspect.facts.training import NO_BACKWARD
from modinspect.patching import Patches
from modinspect.runtime import private
from modinspect.runtime.events import BeforeBackward, Entered, Exited, FunctionRan
from modinspect.runtime.events.bus import Bus, Collector
from modinspect.runtime.model.autograd_graph import node_of, nodes_between
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.model.parallel import stand_ins
from modinspect.runtime.model.summaries import norm_of
from modinspect.runtime.private.watching import CHECK_FOR_OVERFLOW
from modinspect.runtime.recording.recorder import Frame
from modinspect.runtime.recording.recording import Recording
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.backward import Pass
from modinspect.runtime.watching.events import (
    AfterBackward,
    AfterUpdate,
    BeforeUpdate,
    ModelCalled,
    ModelReturned,
    UpdatedByHand,
)
from modinspect.runtime.watching.models import Model, Models, titles
from modinspect.runtime.watching.optimizers import Optimizers, Tracked
from modinspect.runtime.watching.parameters import Entry, Ledger
from modinspect.runtime.watching.rehearsal.passes import Passes
from modinspect.runtime.watching.steps import Steps
from modinspect.runtime.watching.uses import Use, Uses
from modinspect.runtime.watching.wrapped import WrappedRan


class Loop:
    """It changes nothing of the script's. Its records are up to date when it sends an event."""

    def __init__(self, recording: Recording, steps: int, *, stats: bool) -> None:
        self.recorder, self._stats = recording.recorder, stats
        self.optimizers = Optimizers()
        self.models = Models(recording.names, self.optimizers.held_now)
        self.uses = Uses(self.recorder, stats=stats)
        self.ledger = Ledger()
        self.steps = Steps(steps, self.optimizers, self.ledger)
        self.running_pass: Pass | None = None
        self.backward_at: Place | None = None
        self.tried_backward = False
        self.cut_short = False
        self.titles: dict[Model, str] = {}  # at the end: the models to report, the main one first
        self._recomputing: dict[Frame, int] = {}
        self._recomputed: list[Use] = []
        bus = self.bus = Bus(self.recorder, recording.names, self)
        self.patches = bus.undo.enter_context(Patches())
        bus.subscribe(Entered, self._entered)
        bus.subscribe(Exited, self._exited)
        bus.subscribe(FunctionRan, self._look_for_direct_call)
        bus.subscribe(WrappedRan, self._building, "torch.optim:Optimizer.add_param_group")
        bus.subscribe(FunctionRan, self._unscaled, CHECK_FOR_OVERFLOW.__name__)
        self.passes = Passes(bus, self.steps, self.optimizers)

    def name_models(self) -> None:
        models = sorted(self.models.distinct(), key=lambda model: not model.has_backward)
        named = titles(models)
        self.titles = {model: named[model] for model in models}

    def home_of(self, module: int | None) -> Model:
        """At the end: the model that has the module with this id, or else the main one."""
        return next((m for m in self.titles if module in m.tree.names), next(iter(self.titles)))

    def title_of(self, model: Model) -> str:
        return self.titles.get(model) or self.titles[self.home_of(id(model.root))]

    def homes(self) -> dict[int, tuple[str, str]]:
        """At the end, by the id of each parameter: its first model's title, and its name there."""
        return {
            id(tensor): (title, name)
            for model, title in reversed(self.titles.items())
            for name, tensor in model.parameters().items()
        }

    def entries_of(self, model: Model) -> dict[str, Entry]:
        entries = self.ledger.entries
        return {name: entries[id(t)] for name, t in model.parameters().items() if id(t) in entries}

    def require_backward(self) -> None:
        if not self.steps.passes:
            raise CannotCheck(NO_BACKWARD)

    def before_pass(self, outputs: Any, *, accumulates: bool) -> Pass:
        self.tried_backward, roots = True, all_tensors(outputs)
        backward = Pass(roots, self.recorder, self.uses, accumulates=accumulates)
        self.backward_at, by_hand = backward.place, self.steps.by_hand
        self._look_for_unseen_models(backward)
        self.take_stock(set(backward.leaves))
        self.steps.before_pass()
        if self.steps.by_hand > by_hand:
            self.bus.send(UpdatedByHand())
        self.ledger.before(backward, self.models.all)
        self.running_pass = backward
        self.passes.before_backward(backward)
        self.bus.send(BeforeBackward(roots))
        return backward

    def after_pass(self, backward: Pass, result: Any, inputs: Any) -> None:
        if not backward.accumulates:
            backward.returned(inputs, result)
        uses, self._recomputed = [*backward.uses, *self._recomputed], []
        reached = self.ledger.after(backward, self.models.all)
        for entry in reached if self._stats else ():
            if entry.passes == 1 and entry.tensor.grad is not None:
                entry.norm = norm_of(entry.tensor.grad)
        self.ledger.forget_passing(backward, self.optimizers.held())
        self.uses.keep_traces(uses, backward.owners)
        self.recorder.failures.clear()  # a checkpoint ends its recomputing with an exception
        self.steps.passes += 1
        self.steps.passes_since_step += 1
        self.bus.send(AfterBackward(backward, uses, reached))

    def take_stock(self, leaves: set[int]) -> None:
        """Read the models' parameters anew, and find the optimizers that hold any."""
        for model in self.models.all:
            self.models.refresh(model)
            self.ledger.add_model(model)
            model.keep_inventory()
        trainable = (key for key, each in self.ledger.entries.items() if each.tensor.requires_grad)
        if self.steps.passes or (leaves and self.steps.wanted == 1):
            self.optimizers.look_for_older(trainable)
        self.optimizers.adopt(self.ledger.entries.keys() | leaves)
        held = (tensor for each in self.optimizers.all for tensor in each.tensors())
        self.ledger.note_values(tensor for tensor in held if tensor.requires_grad)

    def before_step(self, optimizer: Optimizer) -> Tracked:
        tracked = self.optimizers.of(optimizer)
        if not tracked.steps:
            self.take_stock(set())
            tracked.note_samples(self.ledger)
        return tracked

    def gradients_are_ready(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        tracked = self.optimizers.of(optimizer)
        outcome = tracked.take_gradients(self.ledger)
        self.bus.send(BeforeUpdate(optimizer, tracked, outcome, has_closure))

    def stepped(self, optimizer: Optimizer) -> None:
        tracked = self.optimizers.of(optimizer)
        tracked.steps += 1
        tracked.stepped_at = stack.user_place()
        self.steps.passes_since_step = 0
        self.bus.send(AfterUpdate(optimizer, tracked))

    def _entered(self, call: Entered) -> None:
        frame, running = call.frame, self.uses.running()
        if call.module is None or not (use := running or self._begin(call, call.module)):
            return
        use.frames.append(frame)
        use.model.called.add(frame.source)
        if frame.recompute and frame is use.frame:
            self._recomputing[frame] = private.next_sequence_number()

    def _exited(self, call: Exited) -> None:
        frame, use = call.frame, self.uses.running()
        if use is not None and use.frame is frame:
            self.uses.end(use, call.output)
            first_number = self._recomputing.pop(frame, None)
            if first_number is not None and self.running_pass is not None:
                self.running_pass.recomputed(call.output, first_number)
                self._recomputed.append(use)
            elif not frame.recompute:
                self.bus.send(ModelReturned(use, call.output))
                self.uses.tidy()
        elif use is None and frame.parent is None:
            self.uses.tidy()

    def _begin(self, call: Entered, module: nn.Module) -> Use | None:
        if not self.tried_backward and stack.is_building_a_module():
            return None  # a constructor tries its layers, to learn a shape
        if (model := self.models.of(module)) is None:
            return None
        self._meet_models()
        use = self.uses.begin(model, call.frame, module, Inputs(args=call.args, kwargs=call.kwargs))
        inputs = all_tensors((call.args, call.kwargs))
        if use.place not in model.fed_at and any(node_of(tensor) for tensor in inputs):
            model.fed_at.add(use.place)
            for earlier in self.uses.behind(nodes_between(inputs)):
                earlier.model.feeds.add(model)
        if not call.frame.recompute:
            self.bus.send(ModelCalled(use, call.args, call.kwargs))
        return use

    def _meet_models(self) -> None:
        while self.models.replaced:
            gone = self.models.replaced.pop()
            self.ledger.forget_model(gone)
            for model in self.models.all:
                model.feeds.discard(gone)
        while self.models.fresh:
            fresh = self.models.fresh.pop()
            fresh.keep_inventory()
            fresh.find_plain_leaves()
            self.ledger.note_values(held.tensor for held in fresh.plain_leaves.values())

    def _look_for_unseen_models(self, backward: Pass) -> None:
        fresh = (leaf for key, leaf in backward.leaves.items() if key not in self.ledger.entries)
        strangers = {id(leaf): leaf for leaf in fresh if isinstance(leaf, nn.Parameter)}
        for model in self.models.all if strangers else ():
            self.models.refresh(model)
            for key in (*model.parameter_ids(), *stand_ins(model.tree)):
                strangers.pop(key, None)
        for model in self.models.add_owners(list(strangers.values())) if strangers else ():
            self.uses.keep_unseen(model, backward.place)
        self._meet_models()

    def _unscaled(self, ran: FunctionRan) -> None:
        self.steps.overflows += bool(ran.args[1])

    def _look_for_direct_call(self, ran: FunctionRan) -> None:
        if not self.tried_backward and self.recorder.open_frame() is None:
            self.uses.direct.note_caller()

    def _building(self, ran: WrappedRan) -> None:
        self.optimizers.building(ran.args[0])


class LoopCollector(Collector):
    """One that only a user's loop can feed."""

    @property
    def loop(self) -> Loop:
        loop: Loop = self.bus.driver
        return loop


class LoopSource(NamedTuple):
    gives: Need
    make: Callable[..., Any]
    takes: list[Any]

    def fact(self, loop: Loop, model: Model) -> Any:
        given = {Loop: loop, Model: model}
        return self.make(*(given.get(kind) or loop.bus.collected(kind) for kind in self.takes))


def from_loop(make: Callable[..., Any]) -> LoopSource:
    """For a function that returns a fact, or raises CannotCheck, once the watch has ended.

    Its arguments are given by their types: any collectors, which then listen, and the `Loop`. If
    it takes a `Model`, it is asked for each. If not, its fact is about the loop as a whole.
    """
    types = types_of(make)
    return LoopSource(types.pop("return"), make, list(types.values()))
