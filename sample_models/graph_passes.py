"""Passes for `modinspect graph --pass`."""

import torch

aten = torch.ops.aten


def gelu_to_relu(gm):
    """Changes the outputs, so the command exits with 1."""
    for node in gm.graph.find_nodes(op="call_function", target=aten.gelu.default):
        with gm.graph.inserting_after(node):
            relu = gm.graph.call_function(aten.relu.default, node.args)
        node.replace_all_uses_with(relu)
        gm.graph.erase_node(node)
