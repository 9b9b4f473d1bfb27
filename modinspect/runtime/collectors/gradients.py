"""Which parameters get a gradient, and why the others get none: in our steps, or in a loop's."""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from modinspect.facts import CannotCheck, Place
from modinspect.facts.gradients import Cause, Cut, Gradients, Idle
from modinspect.names import grouped
from modinspect.paths import shown
from modinspect.runtime.events import BeforeBackward, Ended
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.equality import identical
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors, is_inexact
from modinspect.runtime.model.parallel import stand_ins
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.probes.attributes import parameters_behind
from modinspect.runtime.probes.cuts import CutFinder, cut_off_loss
from modinspect.runtime.probes.dataflow import ESCAPES, NEW_LEAF, Dataflow, FunctionFlow, Operation
from modinspect.runtime.probes.first_step import FirstStep, Forwarded, StepCollector, trainable
from modinspect.runtime.probes.idle import IdleParts, handed_out
from modinspect.runtime.probes.runs import Runs, from_steps
from modinspect.runtime.probes.variation import varied
from modinspect.runtime.step import Step
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import (
    AfterBackward,
    BeforeUpdate,
    ModelCalled,
    ModelReturned,
)
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.models import Model
from modinspect.runtime.watching.optimizers import Tracked

# The fewest, and the most where chance may steer forward: enough to see, 29 times in 30,
# a single layer that is dropped with probability 0.1.
_STEPS = 3, 32
# A large model has many layers to drop, and each step is slow.
_STEPS_IF_LARGE = 1, 6
_MOST_OPERATIONS = 100_000  # that are kept of a loop
_MAY_BE_MEANT = ("detach", "no_grad", "sample")
# What the line of a cut says, where that is above the line that was running.
_WRITTEN_AS = {
    "no_grad": "no_grad|inference_mode",
    "checkpoint": "checkpoint",
    NEW_LEAF: "Variable|Parameter",
}

Readers = Mapping[str, list[Operation]]


class _StepPaths(StepCollector):
    @on(Forwarded)
    def forwarded(self, event: Forwarded) -> None:
        flow, step, output = self.first.flow, self.first.step, event.output
        self.readers = _readers(trainable(step.tree), step.tree, flow)
        self.finder = CutFinder.of_output(flow, output, step.tree.modules)
        self.cut_off_loss = cut_off_loss(flow, output, self.first.given, self.readers)
        self.handed_out = handed_out(output, step.tree)
        self.route, self.may_vary = _route(step, output), _may_be_steered(flow, self.first.given)
        self.arrivals: Counter[str] = Counter()
        # On the nodes and not on the tensors, where a hook would leave its table behind.
        for name, tensor in trainable(step.tree).items():
            if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor):
                node = torch.autograd.graph.get_gradient_edge(tensor).node
                self.bus.undo.callback(id, node)  # a node that nothing holds is made anew
                self.bus.undo.enter_context(node.register_prehook(partial(self._arrived, name)))

    @on(Ended)
    def ended(self, event: Ended) -> None:
        self.trained = _with_gradients(self.first.step)

    def _arrived(self, name: str, gradients: tuple[Tensor | None, ...]) -> None:
        self.arrivals[name] += gradients[0] is not None


@from_steps("train", watching=_StepPaths)
def in_steps(runs: Runs) -> Gradients:
    first = runs.ran("train")
    paths, experiment, tree = first.bus.collected(_StepPaths), first.experiment, first.step.tree
    if not first.has_outputs:
        raise CannotCheck("forward returns no tensor to start a backward pass from")
    if first.step.control_flow.chose:
        raise CannotCheck("torch.cond gives gradients to both its branches, and only one ran")
    if any(operation.name.startswith("quantized.") for operation in first.flow.operations):
        raise CannotCheck("a model with quantized layers is past its training")
    if not on_any_rank(bool(paths.readers)):
        raise CannotCheck("the model has no trainable parameter")
    trained = _trained_by_each_route(first, paths)
    ever, always = set.union(*trained), set.intersection(*trained)
    never = {name: readers for name, readers in paths.readers.items() if name not in ever}
    cuts = _cuts(paths.finder, never)
    written = first.written | runs.written_in_eval() if on_any_rank(bool(never)) else set()
    inputs, method = experiment.inputs, experiment.options.method
    called = {frame.fqn for frame in first.step.recorder.frames}
    parts = IdleParts(
        tree, ever, called, lambda a, b: experiment.has_values and identical(a, b), method
    )
    noted = dict.fromkeys(paths.handed_out, "returned") | dict.fromkeys(written, "written")
    can_choose = _has_choices(tree.modules[0], method, inputs)
    made_up = inputs.guess is not None  # such inputs need not reach every route
    return Gradients(
        unread=tuple(name for name, readers in never.items() if not readers),
        cuts=cuts,
        cut_off_loss=paths.cut_off_loss,
        idle=dict(parts.reasons(never, cuts, noted, inputs, can_choose=can_choose)),
        sometimes=tuple(name for name in paths.readers if name in ever and name not in always),
        twice=tuple(name for name in paths.readers if paths.arrivals[name] > 1),
        deciding=_deciding(op for op in first.flow.choices if op.learned or made_up),
        branching=frozenset(operation.fqn for operation in first.flow.branches),
    )


class LoopPaths(LoopCollector):
    """Keeps a loop's flow for as long as some parameter that should train has had no gradient."""

    def start(self) -> None:
        self.flow = self.using(FunctionFlow)
        self._floats: set[Operation] = set()  # what made the models' outputs
        self._results: set[Operation] = set()
        self._roots: set[Operation] = set()  # of the backward passes since the last step
        self._stepped = False
        self._roots_for: defaultdict[Tracked | None, set[Operation]] = defaultdict(set)
        self._known: set[Model] = set()
        self.cuts = cache(self._cuts_in)

    @on(ModelCalled)
    def called(self, event: ModelCalled) -> None:
        if len(self.flow.operations) > _MOST_OPERATIONS and not self.loop.steps.passes:
            self.flow.start()
            self._floats, self._results = set(), set()
        self.flow.is_on |= event.use.model not in self._known and event.use.with_grad
        self.flow.is_on &= len(self.flow.operations) <= _MOST_OPERATIONS
        self._known.update([event.use.model] * event.use.with_grad)

    @on(ModelReturned)
    def returned(self, event: ModelReturned) -> None:
        outputs = all_tensors(event.output) if self.flow.is_on and event.use.with_grad else []
        self._results |= self.flow.makers_of(outputs)
        self._floats |= self.flow.makers_of(filter(is_inexact, outputs))

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        if self.flow.is_on:
            for root in event.roots:
                self.flow.trace_back(root)
            earlier = set() if self._stepped else self._roots
            self._roots, self._stepped = earlier | self.flow.makers_of(event.roots), False
            self._roots_for[None] |= self._roots

    @on(AfterBackward)
    def passed(self, event: AfterBackward) -> None:
        loop, held = self.loop, self.loop.optimizers.held()
        entries = (e for key, e in loop.ledger.entries.items() if key in held or not held)
        self.flow.is_on &= any(not e.passes and e.tensor.requires_grad for e in entries)

    @on(BeforeUpdate)
    def updating(self, event: BeforeUpdate) -> None:
        """A GAN rightly detaches before one optimizer's step. Only the other's tells the fault."""
        self._roots_for[event.tracked] |= self._roots
        self._stepped = True

    def never_reached(self, model: Model) -> dict[str, Tensor]:
        """Only what the script means to train: not a teacher, nor an average that it moves."""
        entries = self.loop.entries_of(model)
        by_hand = not self.loop.optimizers.all and any(e.passes for e in entries.values())
        return {
            name: entry.tensor
            for name, entry in entries.items()
            if model.used_with_grad and not (entry.passes or entry.steps_with_gradient)
            if entry.steps or (by_hand and entry.tensor.requires_grad)
            if entry.tensor.numel() and (entry.is_padding or not entry.has_moved())
        }

    def _cuts_in(self, model: Model) -> tuple[tuple[Cut, ...], bool]:
        """Also whether the model only makes a target: it meets the loss beside another's output."""
        flow, never = self.flow, self.never_reached(model)
        if not never:
            return (), False
        held = set(map(id, never.values()))
        holders = [t for t in self.loop.optimizers.stepping() if held & set(map(id, t.tensors()))]
        roots = [self._roots_for[tracked] for tracked in holders] or [self._roots_for[None]]
        loss = flow.behind(set().union(*roots))
        readers = _readers(never, model.tree, flow)
        ahead = flow.reached_from(*(op for each in readers.values() for op in each))
        weights = (s for s in flow.sources.values() if id(s.tensor) not in held)
        is_target = bool(ahead & loss) and not any(ahead.intersection(s.readers) for s in weights)
        if not ahead & loss and not model.has_backward:
            # The result left torch, and came back in a way that cannot be followed. A metric
            # leaves too, and so does a logged number, if the loss has its gradient from others.
            rounded = flow.reached_from(*(op for op in ahead if op.cut == "number" and op.users))
            leaving = ESCAPES[:-1] if any(op.learned for op in loss) else ESCAPES
            escapes = [op for op in ahead - rounded if op.name in leaving and op.frame is None]
            loss |= flow.behind(sorted(escapes, key=lambda op: (op.cut is None, op.index))[-1:])
        flow.useful = loss | flow.behind(self._results)
        floats = loss | flow.behind(self._floats)
        finder = CutFinder(flow, model.tree.modules, loss=loss, floats=floats, scalars=loss)
        # The script may read a weight only to log it.
        readers = {n: [op for op in ops if op.frame or op in loss] for n, ops in readers.items()}
        return _cuts(finder, readers, model.tree), is_target


@from_loop
def in_a_loop(paths: LoopPaths, model: Model) -> Gradients:
    loop, tree, flow = paths.loop, model.tree, paths.flow
    loop.require_backward()
    entries, never, (cuts, _) = (
        loop.entries_of(model),
        paths.never_reached(model),
        paths.cuts(model),
    )
    judged = {n: e for n, e in entries.items() if e.steps or not loop.optimizers.all}
    called = [tree.names[key][0] for key in model.called & tree.names.keys()]
    at_first = {id(e.tensor): e.first_checksum for e in entries.values() if e.first_checksum}

    def began_equal(one: Tensor, other: Tensor) -> bool:
        return id(one) in at_first and at_first[id(one)] == at_first.get(id(other))

    parts = IdleParts(tree, entries.keys() - never.keys(), called, began_equal)
    unread = never.keys() - {name for cut in cuts for name in cut.names}
    idle = dict(parts.reasons(never, cuts, {}, None, can_choose=True))
    for name in unread - idle.keys():
        if _is_called_by_script(part := parts.routes_to(name)[0], model):
            idle[name] = Idle("method", part)
    sometimes = {
        k for each in loop.optimizers.all for k in each.with_gradient & each.without_gradient
    }
    own = [op for op in flow.choices if op.frame and op.frame.source in tree.names]
    return Gradients(
        unread=tuple(name for name in never if name in unread),
        cuts=tuple(
            replace(c, place=loop.backward_at) if c.cause == "not-in-loss" else c for c in cuts
        ),
        idle=idle,
        sometimes=tuple(name for name, entry in judged.items() if id(entry.tensor) in sometimes),
        twice=tuple(name for name, entry in judged.items() if entry.twice),
        deciding=_deciding(own) | {""} if own else frozenset(),
        branching=frozenset(op.fqn for op in set(own).intersection(flow.branches)),
    )


def _readers(parameters: dict[str, Tensor], tree: Tree, flow: Dataflow) -> Readers:
    gathered = stand_ins(tree)
    by_id = {
        id(gathered.get(k, source.tensor)): source.readers for k, source in flow.sources.items()
    }
    return {name: by_id.get(id(tensor), []) for name, tensor in parameters.items()}


def _cuts(finder: CutFinder, never: Readers, within: Tree | None = None) -> tuple[Cut, ...]:
    """In a loop, a cut may lie outside the model, whose tree is then `within`."""
    endings = {name: finder.ending(name, readers) for name, readers in never.items() if readers}
    cuts = []
    for names in grouped(endings, lambda n: (endings[n][0], endings[n][1].fqn, endings[n][1].name)):
        cause, where = endings[names[0]]
        outside = within and not (where.frame and where.frame.lineage()[-1].source in within.names)
        fqn, place = None if outside else where.fqn, _line_of(cause, where)
        readers = (op for name in names for op in never[name])
        cuts.append(
            Cut(
                cause=cause,
                fqn=fqn,
                operator=where.name,
                names=tuple(names),
                place=place,
                makes_target=cause in _MAY_BE_MEANT and finder.makes_target(readers),
            )
        )
    return tuple(cuts)


def _line_of(cause: Cause, cut: Operation) -> Place | None:
    words = _WRITTEN_AS.get(cause) or _WRITTEN_AS.get(cut.name)
    for file, line in cut.lines if words else ():
        found = stack.matching_lines(rf"\b({words})\(", [file])
        if above := [at for at in found if at[0] == shown(file) and 0 <= line - at[1] <= 10]:
            return above[-1]
    return next(((shown(file), line) for file, line in cut.lines), None)


def _deciding(choices: Iterable[Operation]) -> frozenset[str]:
    """A router is often a child of the module that acts on its choice."""
    return frozenset(call.fqn for op in choices if op.frame for call in op.frame.lineage()[:2])


def _is_called_by_script(part: str, model: Model) -> bool:
    """`F.linear(...)` and `x.norm()` are no uses of a layer with that name."""
    key = re.escape(next((s for s in reversed(part.split(".")) if not s.isdecimal()), ""))
    is_function = hasattr(torch, key) or hasattr(nn.functional, key)
    holder = re.escape(model.variable or "_") if is_function else r"(?!self\b)\w+"
    return bool(key and stack.matching_lines(rf"\b{holder}\.{key}(\[.*\])?\("))


def _with_gradients(step: Step) -> set[str]:
    return {name for name, tensor in trainable(step.tree).items() if tensor.grad is not None}


def _route(step: Step, output: Any) -> frozenset[str]:
    """The calls made and the parameters in the graph, which settle what gets a gradient."""
    behind = set(map(id, parameters_behind(all_tensors(output))))
    names = [name for name, tensor in trainable(step.tree).items() if id(tensor) in behind]
    return frozenset([*names, *(frame.fqn for frame in step.recorder.frames)])


def _may_be_steered(flow: Dataflow, given: list[Tensor]) -> bool:
    """By what later steps vary: the seed and the first input. A test of a mask never changes."""
    leading = next((tensor for tensor in given if not tensor.is_nested and tensor.dim()), None)
    source = flow.sources.get(id(leading))
    varying = [*flow.draws, *(source.readers if source else ())]
    learned = any(choice.learned for choice in flow.choices)
    return flow.drew_few_numbers or learned or not flow.behind(flow.choices).isdisjoint(varying)


def _trained_by_each_route(first: FirstStep, paths: _StepPaths) -> list[set[str]]:
    by_route = {paths.route: paths.trained}

    def attempt(inputs: Inputs, number: int) -> Step:
        with first.experiment.step("train", number) as step:
            output = step.forward(inputs)
            taken = _route(step, output)
            if on_any_rank(taken not in by_route):
                step.backward(output, keep_graph=first.keeps_graph)
                if step.error is None:
                    by_route[taken] = _with_gradients(step)
        return step

    may_vary = paths.may_vary or first.python_drew
    fewest, most = _STEPS_IF_LARGE if first.experiment.is_large else _STEPS
    for number in range(1, most):
        if number >= fewest and not on_any_rank(may_vary or len(by_route) > 1):
            break
        if on_any_rank(attempt(varied(first.experiment, number), number).error is not None):
            # The values that we made up may be to blame, so only the seed stays changed.
            step = attempt(first.experiment.inputs, number)
            if on_any_rank(step.error is not None):
                first.later_failure = step
                break
    return list(by_route.values())


def _has_choices(root: object, method: str, inputs: Inputs) -> bool:
    """Whether the method takes anything but the tensors that it was given."""
    function = inspect.getattr_static(root, method, None)
    if not inspect.isfunction(function):
        return bool(inputs.left_out)
    tensors = sum(isinstance(each, Tensor) for each in (*inputs.args, *inputs.kwargs.values()))
    return len(inspect.signature(function).parameters) - 1 > tensors
