"""Which parameters get a gradient, over several training steps."""

import inspect
from collections.abc import Collection, Iterator

from torch import Tensor

from modinspect.names import ancestors
from modinspect.report.observations import CannotCheck, Cut, Gradients, Idle
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.probes.first_step import FirstStep, route, with_gradients
from modinspect.runtime.probes.idle import IdleParts
from modinspect.runtime.probes.runs import Runs
from modinspect.runtime.probes.variation import varied
from modinspect.runtime.step import Step

# The fewest, and the most where chance may steer forward: enough to see, 29 times in 30,
# a single layer that is dropped with probability 0.1.
_STEPS = 3, 32
# A large model has many layers to drop, and each step is slow.
_STEPS_IF_LARGE = 1, 6


def gradients(runs: Runs) -> Gradients:
    first = runs.ran("train")
    if not first.has_outputs:
        raise CannotCheck("forward returns no tensor to start a backward pass from")
    if first.step.control_flow.chose:
        raise CannotCheck("torch.cond gives gradients to both its branches, and only one ran")
    if any(operation.name.startswith("quantized.") for operation in first.flow.operations):
        raise CannotCheck("a model with quantized layers is past its training")
    if not on_any_rank(bool(first.readers)):
        raise CannotCheck("the model has no trainable parameter")
    trained = _trained_by_each_route(first)
    ever, always = set.union(*trained), set.intersection(*trained)
    never = {name: readers for name, readers in first.readers.items() if name not in ever}
    unread = tuple(name for name, readers in never.items() if not readers)
    cuts = first.cut_finder.cuts({name: readers for name, readers in never.items() if readers})
    written = first.written | runs.written_in_eval() if on_any_rank(bool(never)) else set()
    made_up = first.experiment.inputs.guess is not None  # such inputs need not reach every route
    choosers = [op.frame for op in first.flow.choices if (op.learned or made_up) and op.frame]
    return Gradients(
        unread=unread,
        cuts=cuts,
        cut_off_loss=first.cut_off_loss,
        idle=dict(_idle(first, ever, unread, cuts, written)) if never else {},
        sometimes=tuple(name for name in first.readers if name in ever and name not in always),
        twice=tuple(name for name in first.readers if first.arrivals[name] > 1),
        # A router is often a child of the module that acts on its choice.
        deciding=frozenset(f.fqn for frame in choosers for f in frame.lineage()[:2]),
        branching=frozenset(operation.fqn for operation in first.flow.branches),
    )


def _trained_by_each_route(first: FirstStep) -> list[set[str]]:
    by_route = {first.route: first.trained}

    def attempt(inputs: Inputs, number: int) -> Step:
        with first.experiment.step("train", number) as step:
            output = step.forward(inputs)
            taken = route(step, output)
            if on_any_rank(taken not in by_route):
                step.backward(output, keep_graph=first.keeps_graph)
                if step.error is None:
                    by_route[taken] = with_gradients(step)
        return step

    may_vary = first.may_take_other_routes or first.python_drew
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


def _idle(
    first: FirstStep,
    trained: Collection[str],
    unread: Collection[str],
    cuts: Collection[Cut],
    written: Collection[str],
) -> Iterator[tuple[str, Idle]]:
    """The reason, for each parameter with no gradient that may be meant to have none."""
    experiment, step = first.experiment, first.step
    inputs, method = experiment.inputs, experiment.options.method
    called = {frame.fqn for frame in step.recorder.frames}
    parts = IdleParts(step.tree, trained, called, method=method, has_values=experiment.has_values)
    causes = {name: cut.cause for cut in cuts for name in cut.names}
    read = called.union(*map(ancestors, causes))
    can_choose = _has_choices(step.tree.modules[0], method, inputs)
    weak_guess = inputs.guess is not None and bool(inputs.left_out)
    for name in (*unread, *causes):
        cause = causes.get(name)
        part, routes = parts.routes_to(name, () if cause else read)
        ways = {each.way: each.method for each in reversed(routes) if not each.to_result}
        later_ways = {each.way for each in routes if each.to_result}
        on_purpose = cause in ("detach", "no_grad")
        if idle := parts.by_design(name) or (parts.as_a_teacher(name) if on_purpose else None):
            yield name, idle
        elif name in written:
            yield name, Idle("written", part)
        elif name in first.handed_out:
            yield name, Idle("returned", part)
        elif "training" in ways:
            yield name, Idle("method", part, ways["training"])
        elif cause is None and can_choose and "argument" in ways:
            yield name, Idle("argument", part)
        elif "method" in ways and (cause is None or not trained):
            yield name, Idle("method", part, ways["method"])
        elif (
            cause is None
            and (("unknown" in ways and inputs.left_out) or ("forward" in ways and weak_guess))
        ) or (cause == "discarded" and (weak_guess or (can_choose and "argument" in later_ways))):
            yield name, Idle("argument", part)
        elif cause is None and parts.is_behind_a_switch(part):
            yield name, Idle("switch", part)


def _has_choices(root: object, method: str, inputs: Inputs) -> bool:
    """Whether the method takes anything but the tensors that it was given."""
    function = inspect.getattr_static(root, method, None)
    if not inspect.isfunction(function):
        return bool(inputs.left_out)
    tensors = sum(isinstance(each, Tensor) for each in (*inputs.args, *inputs.kwargs.values()))
    return len(inspect.signature(function).parameters) - 1 > tensors
