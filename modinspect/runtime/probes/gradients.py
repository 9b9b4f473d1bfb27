"""Which parameters get a gradient, over several training steps."""

from modinspect.report.observations import CannotCheck, Gradients
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.probes.experiment import Experiment
from modinspect.runtime.probes.first_step import FirstStep, route, with_gradients
from modinspect.runtime.probes.variation import varied

# The fewest, and the most where chance may steer forward: enough to see, 29 times in 30,
# a single layer that is dropped with probability 0.1.
_STEPS = 3, 32
# A large model has many layers to drop, and each step is slow.
_STEPS_IF_LARGE = 1, 6


def gradients(experiment: Experiment, first: FirstStep) -> Gradients:
    if not first.has_outputs:
        raise CannotCheck("forward returns no tensor to start a backward pass from")
    if first.step.control_flow.chose:
        raise CannotCheck("torch.cond gives gradients to both its branches, and only one ran")
    if any(operation.name.startswith("quantized.") for operation in first.flow.operations):
        raise CannotCheck("a model with quantized layers is past its training")
    by_route = {first.route: first.trained}
    route_may_vary = first.flow.drew_few_numbers or first.flow.choices or first.python_drew
    fewest, most = _STEPS_IF_LARGE if experiment.is_large else _STEPS
    for number in range(1, most):
        if number >= fewest and not on_any_rank(bool(route_may_vary) or len(by_route) > 1):
            break
        inputs = varied(experiment, number)
        with experiment.step("train", number) as step:
            output = step.forward(inputs)
            taken = route(step, output)
            if on_any_rank(taken not in by_route):
                step.backward(output)
                if step.error is None:
                    by_route[taken] = with_gradients(step)

    ever, always = set.union(*by_route.values()), set.intersection(*by_route.values())
    never = {name: readers for name, readers in first.readers.items() if name not in ever}
    made_up = experiment.inputs.guess is not None  # such inputs need not reach every route
    choosers = [op.frame for op in first.flow.choices if (op.learned or made_up) and op.frame]
    return Gradients(
        unread=tuple(name for name, readers in never.items() if not readers),
        cuts=first.cut_finder.cuts({name: readers for name, readers in never.items() if readers}),
        sometimes=tuple(name for name in first.readers if name in ever and name not in always),
        twice=tuple(name for name in first.readers if first.arrivals[name] > 1),
        # A router is often a child of the module that acts on its choice.
        deciding=frozenset(f.fqn for frame in choosers for f in frame.lineage()[:2]),
        branching=frozenset(operation.fqn for operation in first.flow.branches),
    )
