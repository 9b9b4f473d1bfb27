"""Each private torch name of operators and graphs, so that a new release fails here first."""

import torch
from torch import fx, nn

from modinspect.runtime.private import PLAIN_DISPATCH, graphs
from modinspect.runtime.private import operators as private

aten = torch.ops.aten


def test_operators():
    x = torch.ones(2, 2)
    assert private.schema(aten.add_.Tensor).is_mutable
    assert private.kernel(torch.ops.higher_order.cond) is torch.ops.higher_order.cond
    assert not private.is_composite(torch.ops.higher_order.cond)
    assert private.schema(torch.ops.higher_order.cond) is None
    assert private.kernel(aten.sum.default)(x) == 4
    assert private.is_composite(aten.linear.default)
    assert not any(map(private.is_composite, (aten.mm.default, aten.silu_backward.default)))
    assert private.decompose(aten.linear.default, x, x).sum() == 8
    assert private.registered_formula(aten.mm.default)(x, x, out_val=x) == 16
    assert private.registered_formula(aten.relu.default) is None


def test_tensors():
    weight = nn.Parameter(torch.ones(2, 2))
    assert private.view_base(weight.t()) is weight
    assert nn.Parameter.__torch_dispatch__ is PLAIN_DISPATCH


def test_a_custom_function_is_told_from_no_grad():
    seen = []

    class Looks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(graphs.forward_ad_enabled())
            return x

    Looks.apply(torch.ones(1))
    with torch.no_grad():
        seen.append(graphs.forward_ad_enabled())
    assert seen == [False, True]


def test_make_fx_keeps_a_detach_and_allows_reading_a_value():
    def function(x):
        assert isinstance(graphs.running_tracer().graph, fx.Graph)
        return x.detach() * x.item()

    graphs.load_compiler()
    traced = graphs.make_fx(function, [torch.ones(1, requires_grad=True)])
    assert not traced(torch.ones(1, requires_grad=True)).requires_grad


def test_node_hooks_are_live_lists():
    module, created = fx.symbolic_trace(nn.ReLU()), []
    graphs.hooks(module, "create_node").append(created.append)
    assert [module.graph.call_function(torch.ones, (1,))] == created
    assert [graphs.hooks(module, event) for event in ("erase_node", "replace", "deepcopy")] == [
        []
    ] * 3
