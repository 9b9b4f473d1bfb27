import copy
import io

import pytest
import torch
from torch import fx, nn

import modinspect
from tests.graphs import passes
from tests.graphs.models import tied


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(x) + x


def brief(edits):
    return [(edit.action, edit.node, edit.fqn) for edit in edits]


def hooks(gm):
    return [*gm._create_node_hooks, *gm._erase_node_hooks, *gm._replace_hooks, *gm._deepcopy_hooks]


def test_copying_a_placeholder():
    gm = fx.symbolic_trace(Twice())
    with modinspect.watch_graph(gm) as edits:
        passes.copy_placeholder(gm)
        assert brief(edits) == [("create", "x_1", ""), ("replace", "x", ""), ("erase", "x", "")]
    assert [edit.by for edit in edits] == [None, "x_1", None]


def test_watchers_and_the_users_hooks_all_fire_and_only_theirs_remain():
    gm, theirs = fx.symbolic_trace(Twice()), []
    gm._register_create_node_hook(theirs.append)
    with pytest.raises(KeyError), modinspect.watch_graph(gm) as outer:
        with modinspect.watch_graph(gm) as inner:
            passes.copy_placeholder(gm)
        passes.copy_placeholder(gm)
        raise KeyError
    assert (len(inner), len(outer), len(theirs)) == (3, 6, 2)
    assert hooks(gm) == [theirs.append]


def test_a_copy_made_meanwhile_has_none_of_our_hooks():
    gm = fx.symbolic_trace(Twice())
    with modinspect.watch_graph(gm) as edits:
        twin = copy.deepcopy(gm)
        passes.copy_placeholder(twin)
    assert (edits, hooks(twin)) == ([], [])
    torch.save(twin, io.BytesIO())


def test_new_nodes_belong_where_the_node_that_they_replace_did():
    gm = modinspect.graph(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(1, 2))
    (relu,) = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
    with modinspect.watch_graph(gm) as edits, gm.graph.inserting_before(relu):
        positive = gm.graph.call_function(torch.gt, (relu.args[0], 0))
        relu.replace_all_uses_with(gm.graph.call_function(torch.mul, (relu.args[0], positive)))
        gm.graph.eliminate_dead_code()
    assert brief(edits) == [
        ("create", "gt", "1"),
        ("create", "mul", "1"),
        ("replace", "relu", "1"),
        ("erase", "relu", "1"),
    ]


def test_changes_that_no_hook_sees_are_found_on_leaving():
    gm = modinspect.graph(*tied())
    (mul,) = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)
    with modinspect.watch_graph(gm) as edits:
        passes.relu_to_tanh(gm)
        mul.update_arg(1, 3)
    assert brief(edits) == [("replace", "mul", ""), ("replace", "relu", "")]


def test_a_graph_that_is_swapped_whole_is_compared_by_structure_not_by_name():
    def chain(*functions):
        graph = fx.Graph()
        node = graph.placeholder("x")
        for function in functions:
            node = graph.call_function(function, (node,))
        graph.output(node)
        return graph

    gm = fx.GraphModule(nn.Module(), chain(torch.relu, torch.sin, torch.relu, torch.cos))
    with modinspect.watch_graph(gm) as edits:
        gm.graph = chain(torch.sin, torch.relu, torch.cos)  # the second relu has the first's name
    assert [(e.action, e.node, e.by) for e in edits] == [
        ("replace", "relu", "x"),
        ("erase", "relu", None),
    ]


def test_only_a_graph_module_can_be_watched():
    with pytest.raises(TypeError, match="not Linear"), modinspect.watch_graph(nn.Linear(1, 1)):
        pass
