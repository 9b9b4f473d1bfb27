"""A model as one flat graph of ATen operators."""

from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, fx
from torch.nn.parameter import is_lazy

from modinspect.errors import InspectError
from modinspect.report.trace import Run
from modinspect.runtime.graphs.assembly import Assembly
from modinspect.runtime.graphs.remarks import remarks
from modinspect.runtime.graphs.taping import Tape
from modinspect.runtime.inputs.resolve import resolve_inputs
from modinspect.runtime.inputs.signature import signature_of
from modinspect.runtime.loading import Loaded, misfit
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.private import graphs as private
from modinspect.runtime.recognising import load_or_recognise
from modinspect.runtime.step import Step
from modinspect.settings.options import Options
from modinspect.subject import Subject


class Captured(NamedTuple):
    module: fx.GraphModule
    arguments: tuple[Any, ...]  # the model's, as the module takes them
    cotangents: list[Tensor]  # only their shapes and dtypes
    run: Run
    notes: tuple[str, ...]


def graph_of(subject: Subject, given: Inputs | None = None) -> fx.GraphModule:
    """The joint graph if `options.backward`. It holds the model's own tensors, not copies."""
    captured = capture(*load_with_inputs(subject, given), subject.options, is_live=subject.is_live)
    captured.module.meta["notes"] = captured.notes
    return captured.module


def load_with_inputs(subject: Subject, given: Inputs | None) -> tuple[Loaded, Inputs]:
    loaded, recognised = load_or_recognise(subject)
    if recognised:
        loaded = replace(loaded, notes=(*recognised.notes, *loaded.notes))
    if problem := misfit(loaded):
        raise InspectError(problem)
    return loaded, resolve_inputs(loaded, subject.options, given)


def capture(loaded: Loaded, inputs: Inputs, options: Options, *, is_live: bool = False) -> Captured:
    private.load_compiler()
    # Under autograd even without backward, so that the graph can be differentiated.
    tracked = replace(options, backward=True)
    if any(is_lazy(tensor) for _, _, tensor in Tree(loaded.module).tensors()):
        # The graph holds these weights, so they stay. The caller's seed decides them, not ours.
        seed = int(torch.randint(1 << 31, (), device="cpu")) if is_live else options.seed
        with Step(loaded, replace(tracked, seed=seed)) as step:
            step.forward(inputs)
    with Step(loaded, tracked) as step:
        signature = signature_of(step.tree.modules[0], options.method)
        prepared = _prepared_apart(step, inputs)
        recording = Tape(step, prepared, backward=options.backward)
        step.put_back_buffers()
        assembly = Assembly(recording, step.tree, signature.name_all(prepared))
        notes = tuple(remarks(step, recording, assembly))
    trace = step.trace(inputs)
    assert trace.run is not None
    return Captured(
        module=assembly.module,
        arguments=tuple(signature.name_all(inputs).values()),
        cotangents=assembly.cotangents,
        run=trace.run,
        notes=(*trace.notes, *notes),
    )


def _prepared_apart(step: Step, inputs: Inputs) -> Inputs:
    """One tensor given as both `input_ids` and `labels` must still be two inputs of the graph."""

    def prepared(value: Any) -> Any:
        return step.prepare(replace(inputs, args=(value,), kwargs={})).args[0]

    kwargs = {name: prepared(value) for name, value in inputs.kwargs.items()}
    return replace(inputs, args=tuple(map(prepared, inputs.args)), kwargs=kwargs)
