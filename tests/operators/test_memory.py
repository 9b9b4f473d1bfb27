import gc
import weakref

import pytest
import torch
from torch import nn

import modinspect
from modinspect.report.cost import Memory
from tests.operators.models import Apply, Checkpointed, Residual, Tied, by_name


def test_each_storage_counts_once_and_parameters_not_at_all(cost):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(True), nn.Flatten(), nn.Linear(24, 2), nn.Tanh())
    report = cost(model, torch.randn(2, 3, 4))
    assert [call.self_memory for call in report.calls] == [
        Memory(output=0, saved=0),
        Memory(output=192, saved=96),  # its input
        Memory(output=0, saved=192),  # its result, which the next Linear saves too
        Memory(output=0, saved=0),
        Memory(output=16, saved=0),
        Memory(output=16, saved=16),
    ]
    assert report.cost.activations == report.calls[0].memory.saved == 304


@pytest.mark.parametrize("kind", ["eager", "fake", "scripted", "exported"])
def test_activations_are_what_autograd_saves(cost, kind):
    model, x, saved = Residual(), torch.randn(2, 3, 5, 5), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach()), print):
        model(x)
    sizes = {t.data_ptr(): t.untyped_storage().nbytes() for t in saved}
    for tensor in model.state_dict().values():
        sizes.pop(tensor.data_ptr(), None)
    model = torch.jit.script(model) if kind == "scripted" else model
    model = torch.export.export(model, (x,)) if kind == "exported" else model
    assert cost(model, x, fake=kind == "fake").cost.activations == sum(sizes.values())


def test_a_training_step_counts_a_tie_once_and_frozen_weights_only_as_weights(cost):
    model = Tied()
    model.body.requires_grad_(False)
    model.unused = nn.Linear(1, 1)
    step = cost(model, torch.tensor([1, 2])).cost
    assert step.weights == step.at_peak.parts["weights"] == 4 * (32 + 20 + 2)
    assert (step.gradients, step.adam_state, step.activations) == (128, 256, 16 + 32)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_saves_only_its_input(cost, reentrant):
    calls = by_name(cost(Checkpointed(reentrant), torch.randn(2, 4)))
    assert calls[""].self_memory.saved == calls["stem"].memory.saved == 32
    assert calls[""].memory.saved == 64


def test_a_dropped_result_holds_nothing(cost):
    def wasteful(x, weight):
        (weight * 2).exp().sigmoid()
        return x + weight

    assert cost(Apply(wasteful, (4,)), torch.randn(4)).cost.activations == 0


def test_counting_frees_the_activations(cost):
    made = []

    def noting(x, weight):
        result = (x @ weight).tanh()
        made.append(weakref.ref(result.untyped_storage()))
        return result

    cost(Apply(noting, (4, 4)), torch.randn(2, 4))
    gc.collect()
    assert made[0]() is None


def test_counting_does_not_hide_an_in_place_error():
    model, x = Apply(lambda x, weight: (x * weight).exp().add_(1), (4,)), torch.ones(4)
    report = modinspect.trace(model, x, cost=True)
    assert "modified by an inplace operation" in report.error
    assert report.cost is None


def test_a_model_that_uses_torch_func_has_flops_and_says_what_is_missing(cost):
    model = Apply(lambda x, w: torch.func.grad(lambda x: (x @ w).tanh().sum())(x), (4, 4))
    report = cost(model, torch.randn(2, 4))
    assert report.calls[0].flops.forward == 128
    assert report.cost.activations is None
    assert any("torch.func" in note for note in report.notes)


def test_a_lazy_layers_weights_are_no_activations(cost):
    report = cost(nn.Sequential(nn.LazyLinear(8)), torch.randn(2, 4, requires_grad=True))
    assert (report.cost.weights, report.cost.activations) == (160, 32)
