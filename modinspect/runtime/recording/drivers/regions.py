"""`torch.export` moves each `no_grad` or `autocast` block into a graph of its own.

A call may begin outside such a block and end inside it, so the blocks are put back in line.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import fx

from modinspect.names import join

_CONTEXTS: dict[str, Callable[..., Any]] = {
    "wrap_with_set_grad_enabled": torch.set_grad_enabled,
    "wrap_with_autocast": torch.autocast,
}


def enter_region(name: str, *settings: Any) -> Any:
    context = _CONTEXTS[name](*settings)
    context.__enter__()
    return context


def leave_region(context: Any) -> None:
    context.__exit__(None, None, None)


def in_line(module: fx.GraphModule) -> fx.Graph:
    """The module's graph, with each block between a node that enters it and one that leaves."""
    if not any(map(_region, module.graph.nodes)):
        return module.graph
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {}

    def copied(value: Any) -> Any:
        return fx.map_arg(value, copies.__getitem__)

    def add(node: fx.Node, path: str) -> None:
        if name := _region(node):
            at = next(i for i, arg in enumerate(node.args) if isinstance(arg, fx.Node))
            inside = join(path, str(cast(fx.Node, node.args[at]).target))
            body: fx.Graph = cast(fx.GraphModule, module.get_submodule(inside)).graph
            operands = copied(node.args[at + 1 :])
            copies.update(zip(body.find_nodes(op="placeholder"), operands, strict=True))
            context = graph.call_function(enter_region, (name, *node.args[:at]))
            for inner in body.nodes:
                if inner.op not in ("placeholder", "output"):
                    add(inner, inside)
            graph.call_function(leave_region, (context,))
            copies[node] = copied(body.output_node().args[0])
        elif node.target is operator.getitem and _region(node.args[0]):
            copies[node] = copied(node.args[0])[node.args[1]]
        else:
            # Named after its block, so that it takes the name of no later node.
            name = f"{path}_{node.name}" if path else node.name
            target = join(path, str(node.target)) if node.op == "get_attr" else node.target
            copies[node] = graph.create_node(
                node.op, target, copied(node.args), copied(node.kwargs), name
            )
            copies[node].meta = node.meta

    for node in module.graph.nodes:
        add(node, "")
    return graph


def _region(node: Any) -> str | None:
    name = getattr(getattr(node, "target", None), "__name__", None)
    return name if name in _CONTEXTS else None
