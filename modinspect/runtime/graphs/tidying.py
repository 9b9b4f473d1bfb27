"""What recording adds to a graph is taken out, and what it loses is put back."""

import operator
from collections.abc import Container, Mapping

import torch
from torch import Tensor, fx

from modinspect.runtime.graphs.tags import tags_of
from modinspect.runtime.graphs.taping import Origin
from modinspect.runtime.model.nested import is_inexact
from modinspect.runtime.private.operators import schema

_DETACH = torch.ops.aten.detach.default


def drop_bookkeeping(graph: fx.Graph, origins: Mapping[fx.Node, Origin]) -> None:
    """Autograd's detaching of what it saves, unread results, and our own start of backward."""
    for node in reversed(graph.nodes):
        if node.op != "call_function":
            continue
        if node.target is _DETACH and not _cuts_gradient(node, origins):
            node.replace_all_uses_with(node.all_input_nodes[0])
        ours = origins[node].attribution is None and not _writes(node)
        if not node.users and (ours or node.target in (_DETACH, operator.getitem)):
            graph.erase_node(node)


def _cuts_gradient(detach: fx.Node, origins: Mapping[fx.Node, Origin]) -> bool:
    """Whether it is the model's own: only autograd reads what autograd detached."""
    readers = (origins.get(user) for user in detach.users)
    return not origins[detach].by_autograd and not all(r and r.by_autograd for r in readers)


def detach_as_no_grad_did(module: fx.GraphModule, without_grad: Container[fx.Node | None]) -> None:
    """A graph has no grad mode, so operators that ran under `no_grad` get detached arguments."""
    graph = module.graph
    tracked: set[fx.Node] = set()
    for node in list(graph.nodes):
        sources = [source for source in node.all_input_nodes if source in tracked]
        if node.op == "get_attr":
            if getattr(operator.attrgetter(str(node.target))(module), "requires_grad", False):
                tracked.add(node)
        elif node in without_grad and node.target is not _DETACH:
            # After `weight.clamp_()`, later operators must still read the weight, not its result.
            if _writes(node) and sources and sources[0] is node.args[0]:
                node.replace_all_uses_with(sources[0])
            for source in sources:
                with graph.inserting_before(node):
                    detached = graph.call_function(_DETACH, (source,))
                detached.meta.update(tags_of(node), val=source.meta.get("val"))
                node.replace_input_with(source, detached)
        elif (sources or node.op == "placeholder") and node.target is not _DETACH:
            value = node.meta.get("val")
            if not isinstance(value, Tensor) or is_inexact(value):
                tracked.add(node)


def _writes(node: fx.Node) -> bool:
    return bool((described := schema(node.target)) and described.is_mutable)
