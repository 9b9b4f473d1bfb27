"""Where a captured graph is not simply the model."""

from collections.abc import Iterator

import torch
from torch import fx, nn

from modinspect.runtime.graphs.assembly import Assembly
from modinspect.runtime.graphs.recording import Recording
from modinspect.runtime.step import Step
from modinspect.runtime.tree import Tree, join
from modinspect.wording import some

_LIFTED = {
    "_param_constant": "Parameters that no module registers",
    "_tensor_constant": "Tensors that are no parameters, buffers or inputs",
}


def remarks(step: Step, recording: Recording, assembly: Assembly) -> Iterator[str]:
    attributes = assembly.attributes
    places = _places(step.tree) if attributes.lifted else {}
    holders = assembly.module.graph.find_nodes(op="get_attr")
    readers = {node.target: f"read in {node.meta['fqn'] or step.label(None)}" for node in holders}
    for stem, what in _LIFTED.items():
        lifted = [
            f"{target} ({places.get(id(value)) or readers[target]})"
            for target, value in attributes.lifted.items()
            if target.startswith(stem) and target in readers
        ]
        if lifted:
            yield f"{what} were lifted into the graph: {some(lifted, 12)}."
    if attributes.renamed:
        renamed = [f"{name} as {target}" for name, target in attributes.renamed.items()]
        yield f"A GraphModule cannot take every name. It holds {some(renamed)}."

    def calls_of(nodes: list[fx.Node]) -> str:
        claims = (recording.origins[node].claim for node in nodes)
        return some(list(dict.fromkeys(step.label(claim and claim.frame) for claim in claims)))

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


def _places(tree: Tree) -> dict[int, str]:
    """Where modules hold unregistered tensors, by id()."""
    places = {}
    for module in reversed(tree.modules):
        for name, value in vars(module).items() if isinstance(module, nn.Module) else ():
            path = join(tree.fqn(module), name)
            if isinstance(value, list | tuple):
                places |= {id(inner): f"{path}[{index}]" for index, inner in enumerate(value)}
            places[id(value)] = path
    return places
