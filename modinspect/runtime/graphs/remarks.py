"""Where a captured graph is not simply the model."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, fx, nn

from modinspect.names import join
from modinspect.runtime.graphs.assembly import Assembly
from modinspect.runtime.graphs.taping import Tape
from modinspect.runtime.model.tree import Tree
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

    def calls_of(nodes: list[fx.Node]) -> str:
        labels = (step.label(recording.origins[node].frame) for node in nodes)
        return some(list(dict.fromkeys(labels)))

    reads = torch.Tag.data_dependent_output
    if found := [n for n in recording.origins if reads in getattr(n.target, "tags", ())]:
        yield (
            f"Python read a tensor's value in {calls_of(found)}. "
            "What it did with the value is fixed in the graph, and may not fit other inputs."
        )
    found = [node for node, origin in recording.origins.items() if origin.in_function]
    if found and not step.ran_backward:
        yield (
            f"A custom autograd Function is inlined in {calls_of(found)}. "
            "Its own backward is only in the graph of --backward."
        )


def _kind(holder: fx.Node, value: Tensor) -> str:
    if isinstance(value, nn.Parameter):
        return "Parameters that no module registers"
    if holder.users and all(user.target is _COPIES_LITERAL for user in holder.users):
        return "Tensors that forward makes from Python values"
    return "Tensors that are no parameters, buffers or inputs"


def _places(tree: Tree) -> dict[int, str]:
    """Where modules hold unregistered tensors, by id()."""
    places: dict[int, str] = {}
    for module in reversed(tree.modules):
        for name, value in vars(module).items() if isinstance(module, nn.Module) else ():
            path = join(tree.fqn(module), name)
            if isinstance(value, list | tuple):
                places |= {id(inner): f"{path}[{index}]" for index, inner in enumerate(value)}
            places[id(value)] = path
    return places
