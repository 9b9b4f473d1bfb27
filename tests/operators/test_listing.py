import pytest
import torch
from torch import nn

import modinspect
from tests.operators.models import Apply, Checkpointed, Tied, by_name


def names(call, phase):
    return [op.name.removeprefix("aten.") for op in call.ops if op.phase == phase]


@pytest.mark.parametrize("kind", ["eager", "scripted", "exported", "fake"])
def test_operators_with_their_shapes_and_parameters(kind):
    model, ids = Tied(), torch.tensor([1, 2])
    model = torch.jit.script(model) if kind == "scripted" else model
    model = torch.export.export(model, (ids,)) if kind == "exported" else model
    root, emb, body, _, head = modinspect.trace(model, ids, ops=True, fake=kind == "fake").calls
    assert names(emb, "forward") == ["embedding"]
    assert names(emb, "backward") == ["embedding_dense_backward", "add"]  # the head's gradient
    assert names(body, "forward") == ["t", "addmm"]
    addmm = body.ops[1]
    assert (addmm.inputs, addmm.outputs) == (((4,), (2, 4), (4, 4)), ((2, 4),))
    assert addmm.parameters == ("body.bias", "body.weight")
    assert {name for op in head.ops for name in op.parameters} == {"emb.weight"}
    assert [(op.name, op.before) for op in root.ops] == [
        ("aten.mul", 3),
        ("aten.relu", 4),
        ("aten.threshold_backward", 3),
        ("aten.mul", 2),
    ]


def test_watching_does_not_change_which_kernels_run():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.SiLU())
    calls = by_name(modinspect.trace(model, torch.randn(2, 4), ops=True))
    assert "native_batch_norm" in names(calls["0"], "forward")
    assert names(calls["1"], "backward") == ["silu_backward"]


def test_slices_of_one_buffer_are_told_apart():
    model, flat = Apply(lambda x, a, b: x * b, (4,), (4,)), torch.randn(8)
    model.weights[0].data, model.weights[1].data = flat[:4], flat[4:]
    (call,) = modinspect.trace(model, torch.ones(4), ops=True, backward=False).calls
    assert [op.parameters for op in call.ops] == [("weights.1",)]


def test_a_lazy_layers_parameters_are_named():
    calls = by_name(modinspect.trace(nn.Sequential(nn.LazyLinear(2)), torch.ones(1, 3), ops=True))
    assert ("0.bias", "0.weight") in [op.parameters for op in calls["0"].ops]


def test_a_recomputed_call_shows_its_own_forward():
    report = modinspect.trace(Checkpointed(True), torch.randn(2, 4), ops=True)
    first, again = (call for call in report.calls if call.fqn == "first")
    assert names(again, "forward") == names(first, "forward") == ["t", "mm"]
    assert (names(first, "backward").count("mm"), names(again, "backward").count("mm")) == (0, 2)


def test_a_failed_trace_keeps_the_operators_so_far():
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(4, 2))
    report = modinspect.trace(model, torch.ones(1, 4), ops=True)
    assert report.error
    assert [names(call, "forward") for call in report.calls] == [[], ["t", "addmm"], ["t"]]


def test_a_plain_trace_has_no_dispatch_mode():
    modes = []
    model = Apply(lambda x: modes.append(torch._C._len_torch_dispatch_stack()))
    assert modinspect.trace(model, torch.ones(1)).calls[0].ops is None
    modinspect.trace(model, torch.ones(1), time=True)
    assert set(modes) == {0}
