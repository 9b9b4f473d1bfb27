"""Where a captured graph is not simply the model."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, fx, nn

from modinspect.names import join
from modinspect.runtime.graphs.assembly import Assembly
from modinspect.runtime.graphs.taping import Tape
from modinspect.runtime.model.attributes import held_by
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.recording.recorder import Frame
from modinspect.runtime.step import Step
from modinspect.text import some

_COPIES_LITERAL = torch.ops.aten.lift_fresh_copy.default


def remarks(step: Step, recording: Tape, assembly: Assembly) -> Iterator[str]:
    attributes = assembly.attributes
    places = _places(step.tree) if attributes.lifted else {}
    lifted = defaultdict(list)
    for node in assembly.module.graph.find_nodes(op="get_attr"):
        if isinstance(value := attributes.lifted.get(node.target), Tensor):
            place = places.get(id(value)) or f"read in {node.meta['fqn'] or step.label(None)}"
            lifted[_kind(node, value)].append(f"{node.target} ({place})")
    for kind, names in sorted(lifted.items()):
        yield f"{kind} were lifted into the graph: {some(names, 8)}."
    if attributes.renamed:
        renamed = [f"{name} as {target}" for name, target in attributes.renamed.items()]
        yield f"A GraphModule cannot take every name. It holds {some(renamed)}."

    yield from _fixed(step, recording)


def _fixed(step: Step, recording: Tape) -> Iterator[str]:
    """What Python decided in this one run."""

    def calls_of(frames: list[Frame | None]) -> str:
        return some(list(dict.fromkeys(map(step.label, frames))))

    origins, reads = recording.origins.items(), torch.Tag.data_dependent_output
    found = [origin.frame for node, origin in origins if reads in getattr(node.target, "tags", ())]
    if found := found + recording.value_readers:
        yield (
            f"Python read a tensor's value in {calls_of(found)}. "
            "What it did with the value is fixed in the graph, and may not fit other inputs."
        )
    if found := [origin.frame for node, origin in origins if _is_sized_by_values(node)]:
        yield (
            f"A tensor's size depends on values in {calls_of(found)}. "
            "Where later code used that size, it is fixed in the graph."
        )
    if recording.python_drew:
        yield "The model drew random numbers from Python or numpy. They are fixed in the graph."
    if recording.reassigned:
        yield f"The model assigns new tensors to {some(recording.reassigned)}. The graph does not."
    found = [origin.frame for _, origin in origins if origin.in_function]
    if found and not step.ran_backward:
        yield (
            f"A custom autograd Function is inlined in {calls_of(found)}. "
            "Its own backward is only in the graph of --backward."
        )


def _is_sized_by_values(node: fx.Node) -> bool:
    if node.target is torch.ops.aten.index.Tensor:  # only by a mask
        indices = (each.meta.get("val") for each in node.all_input_nodes[1:])
        return any(getattr(index, "dtype", None) == torch.bool for index in indices)
    is_loss = "ctc_loss" in node.name  # the size is that of a table of its own
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()) and not is_loss


def _kind(holder: fx.Node, value: Tensor) -> str:
    if isinstance(value, nn.Parameter):
        return "Parameters that no module registers"
    if holder.users and all(user.target is _COPIES_LITERAL for user in holder.users):
        return "Tensors that forward makes from Python values"
    return "Tensors that are no parameters, buffers or inputs"


def _places(tree: Tree) -> dict[int, str]:
    """Where modules hold unregistered tensors, by id()."""
    held = ((tree.fqn(module), *each) for module in tree.modules[::-1] for each in held_by(module))
    return {id(value): join(fqn, path) for fqn, path, value in held}
