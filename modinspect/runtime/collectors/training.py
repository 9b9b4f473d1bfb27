"""What became of a loop's weights, and what its optimizers did."""

from collections import defaultdict
from functools import partial
from typing import Any

from torch import Tensor, nn

from modinspect.facts import Place
from modinspect.facts.training import Network, Optimizer, Outcome, StepFunction, Training, Weight
from modinspect.names import lineage
from modinspect.runtime.collectors.gradients import LoopPaths
from modinspect.runtime.collectors.zero_gradients import STEP_FUNCTIONS
from modinspect.runtime.events import BeforeBackward, FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.autograd_graph import leaves_of, node_of, nodes_between
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import AfterBackward, BeforeUpdate
from modinspect.runtime.watching.fingerprints import are_nonzero
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.models import Model, is_criterion
from modinspect.runtime.watching.optimizers import Tracked
from modinspect.runtime.watching.parameters import NOWHERE, Entry
from modinspect.runtime.watching.touches import Touches

_EARLY_PASSES = 3


class Updates(LoopCollector):
    """How the gradients that each step found came to be as they were."""

    def start(self) -> None:
        self._touches = self.using(Touches)
        self.cleared_at: dict[Tracked, Place | None] = {}
        self.lost_at: defaultdict[Tracked, list[Place | None]] = defaultdict(list)
        self.repeats: defaultdict[Tracked, list[tuple[Outcome, Place | None]]] = defaultdict(list)
        self.zeroed_by: tuple[str, Place | None] | None = None
        self._passes_at_step: dict[Tracked, int] = {}
        self._last_pass: object = None
        self._lost: dict[Entry, Place | None] = {}
        self._all_zero = self._some_zero = False
        self.step_functions: dict[tuple[str, Place | None], list[Tensor]] = {}

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        """An attack or a GAN clears gradients too, but between passes from different lines.

        After an overflow, a GradScaler rightly drops them.
        """
        this = [(f.f_code, f.f_lineno) for f in stack.user_frames()], self.loop.steps.overflows
        entries, cleared_at = self.loop.ledger.entries.values(), self._touches.lately.get("cleared")
        lost = {entry: cleared_at for entry in entries if entry.dropped and not entry.waiting}
        self._lost, self._last_pass = self._lost | lost if this == self._last_pass else {}, this

    @on(AfterBackward)
    def passed(self, event: AfterBackward) -> None:
        entries = self.loop.ledger.entries.values()
        self._all_zero = bool(event.reached) and not any(entry.nonzero for entry in entries)
        is_early = self.loop.steps.passes <= _EARLY_PASSES
        self._some_zero = is_early and any(entry.passes and not entry.nonzero for entry in entries)

    @on(FunctionRan, *(name.lower() + end for name in STEP_FUNCTIONS for end in ("", "_")))
    def flattened(self, ran: FunctionRan) -> None:
        """The experiments run each model alone, and so see none that comes after its output."""
        if self._some_zero and (node := node_of(ran.result)):
            use, leaves = self.loop.uses.running(), leaves_of(nodes_between([ran.result]))
            if use is None or use.model.parameter_ids().isdisjoint(map(id, leaves)):
                key = ran.name.rstrip("_"), stack.user_place()
                node.register_prehook(self.guarded(partial(self._came_back, key, leaves)))

    @on(FunctionRan)
    def ran(self, ran: FunctionRan) -> None:
        """After a pass that gave only zeros, the next is followed node by node."""
        if self._all_zero and not self.zeroed_by and (node := node_of(ran.result)):
            node.register_hook(self.guarded(partial(self._passed_on, ran.name, stack.user_place())))

    @on(BeforeUpdate)
    def updating(self, event: BeforeUpdate) -> None:
        tracked, touched, passes = event.tracked, self._touches.before_step, self.loop.steps.passes
        lost, self._lost, self._last_pass = self._lost, {}, None
        # LBFGS evaluates its closure many times, and a script may gather gradients itself.
        if not event.has_closure and not touched.keys() & {"cleared", "rewritten"}:
            entries = map(self.loop.ledger.entry, tracked.tensors() if lost else ())
            self.lost_at[tracked] += [lost[entry] for entry in entries if entry in lost][:1]
        if event.outcome == "cleared":
            self.cleared_at[tracked] = touched.get("cleared") or touched.get("scaled")
        is_repeat = self._passes_at_step.get(tracked) == passes > 0 and not self.loop.running_pass
        if is_repeat and not event.has_closure and not (touched and event.outcome == "gradients"):
            self.repeats[tracked].append((event.outcome, stack.user_place()))
        self._passes_at_step[tracked] = passes

    def _came_back(self, key: tuple[str, Place | None], leaves: list[Tensor], given: Any) -> None:
        if any(are_nonzero(given)):
            self.step_functions[key] = leaves

    def _passed_on(self, name: str, place: Place | None, passed: Any, given: Any) -> None:
        if not self.zeroed_by and any(are_nonzero(given)) and not any(are_nonzero(passed)):
            self.zeroed_by = name, place


@from_loop
def training(updates: Updates, paths: LoopPaths) -> Training:
    loop, variables = updates.loop, stack.variable_names()
    weights: dict[int, Weight] = {}

    def weight(tensor: Tensor, model: Model | None = None, name: str = "") -> Weight:
        if id(tensor) not in weights:
            entry = loop.ledger.entries.get(id(tensor)) or Entry(tensor)
            cuts, is_target = paths.cuts(model) if model and not entry.passes else ((), False)
            weights[id(tensor)] = Weight(
                model=loop.titles[model] if model else None,
                name=name or variables.get(id(tensor), ""),
                shape=tuple(tensor.shape),
                is_parameter=isinstance(tensor, nn.Parameter),
                trainable=tensor.requires_grad,
                passes=entry.passes,
                stepped=entry.steps_with_gradient > 0,
                nonzero=entry.nonzero,
                faint=entry.faint,
                moved=entry.has_moved(),
                first_values=entry.first_checksum,
                apart=model is not None and not entry.moved and _is_kept_apart(model, name),
                cut_off=not is_target and any(name in cut.names for cut in cuts),
                reached_at=entry.reached_at,
                stale=entry.stale is not None,
                stale_at=None if entry.stale == NOWHERE else entry.stale,
            )
        return weights[id(tensor)]

    networks = tuple(
        Network(
            title=title,
            type=model.type,
            variable=model.variable,
            weights=tuple(weight(t, model, name) for name, t in model.parameters().items()),
            has_backward=model.has_backward,
            training=getattr(model.root, "training", True),
            is_criterion=is_criterion(model.root),
            feeds=frozenset(map(loop.title_of, model.feeds)),
            called_at=model.called_at,
        )
        for model, title in loop.titles.items()
    )
    awaited = {tracked: tracked.lines_that_step() for tracked in loop.steps.awaited()}
    optimizers = tuple(
        Optimizer(
            type=tracked.type,
            variable=variables.get(id(tracked.optimizer() or tracked), ""),
            place=tracked.place,
            weights=tuple(map(weight, tracked.tensors())),
            is_torchs=tracked.is_torchs,
            has_copies=tracked.has_copies,
            is_scheduled=tracked.is_scheduled,
            rates=tuple(tracked.rates),
            share_moved=tracked.share_moved(),
            steps=tracked.steps,
            outcomes=frozenset(tracked.outcomes),
            stepped_at=tracked.stepped_at,
            cleared_at=updates.cleared_at.get(tracked),
            lost_at=tuple(updates.lost_at[tracked]),
            repeats=tuple(updates.repeats[tracked]),
            awaited=tracked in awaited,
            has_step_line=bool(awaited.get(tracked)),
            next_step_line=_step_after(loop.backward_at, awaited.get(tracked, [])),
        )
        for tracked in loop.optimizers.all
    )
    for entry in list(loop.ledger.entries.values()):
        weight(entry.tensor)
    return Training(
        networks=networks,
        optimizers=optimizers,
        weights=tuple(weights.values()),
        tried=loop.tried_backward or bool(loop.optimizers.stepping()),
        passes=loop.steps.passes,
        steps=loop.steps.taken,
        by_hand=loop.steps.by_hand,
        overflows=loop.steps.overflows,
        backward_at=loop.backward_at,
        zeroed_by=updates.zeroed_by,
        step_functions=tuple(
            StepFunction(*key, tuple(weights[id(leaf)] for leaf in leaves if id(leaf) in weights))
            for key, leaves in updates.step_functions.items()
        ),
        cut_short=loop.cut_short,
    )


def _step_after(backward: Place | None, steps: list[Place]) -> Place | None:
    """The step that belongs to this backward pass: in its function, before any other pass."""
    lines = {*steps, *stack.matching_lines(r"\bbackward\(")} if steps else set()
    later = min((line for line in lines if backward and line > backward), default=None)
    return later if later and later in steps and stack.is_in_running_function(later) else None


def _is_kept_apart(model: Model, name: str) -> bool:
    around = [model.tree.by_name[fqn] for fqn in lineage(name) if fqn in model.tree.by_name]
    in_eval = model.trace and model.trace.run and model.trace.run.mode == "eval"
    if any(map(is_criterion, around[:-1])):
        return True
    return not in_eval and model.root.training and any(not module.training for module in around)
