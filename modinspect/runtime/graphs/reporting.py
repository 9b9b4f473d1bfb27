"""From a target to the report of `graph`."""

import re

from msgspec.structs import asdict, replace
from torch import fx

from modinspect.gc_control import collector_paused
from modinspect.report.graph import Node
from modinspect.report.graph_report import GraphModel
from modinspect.runtime.graphs.capture import capture, load_with_inputs
from modinspect.runtime.graphs.outputs import RESULTS
from modinspect.runtime.graphs.passes import apply_pass, load_pass
from modinspect.runtime.graphs.source import source_of
from modinspect.runtime.graphs.tags import fqn_of
from modinspect.runtime.model.nested import named_tensors, value_of
from modinspect.settings.targets import Code
from modinspect.subject import Subject
from modinspect.tensors.summary import summarize

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@collector_paused()
def graph_report(subject: Subject, code: Code | None, *, source: bool) -> GraphModel:
    """`code` names a pass. The nodes are then those that it left."""
    transform = load_pass(code) if code else None
    loaded, inputs = load_with_inputs(subject, None)
    captured = capture(loaded, inputs, subject.options)
    report = GraphModel(**asdict(summarize(subject.name, loaded.inventory())))
    module = captured.module
    if transform is not None:
        module, edits, check = apply_pass(transform, captured, subject.options)
        report = replace(report, edits=tuple(edits), check=check)
    return replace(
        report,
        nodes=tuple(map(_record, module.graph.nodes)),
        edits=report.edits or (),
        code=source_of(module) if source else None,
        notes=tuple(dict.fromkeys((*report.notes, *captured.notes))),
        run=captured.run,
    )


def _record(node: fx.Node) -> Node:
    captured = tuple(value_of(tensor) for _, tensor in named_tensors(node.meta.get("val")))
    keywords = (f"{name}={value!r}" for name, value in node.kwargs.items())
    return Node(
        name=node.name,
        op=node.op,
        target=_target_name(node.target),
        fqn=fqn_of(node),
        phase=node.meta.get("phase"),
        arguments=_ADDRESS.sub("", ", ".join([*map(repr, node.args), *keywords])),
        inputs=tuple(source.name for source in node.all_input_nodes),
        outputs=() if node.op == "output" else node.meta.get(RESULTS, captured),
    )


def _target_name(target: object) -> str:
    """Never with an address, as the text of a Python function has."""
    if isinstance(target, str) or hasattr(target, "namespace"):
        return str(target)
    return str(getattr(target, "__name__", type(target).__name__))
