"""Inspecting a live model leaves nothing changed, and nothing alive."""

import gc
import random
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed.optim import _apply_optimizer_in_backward

import modinspect
from modinspect.errors import OwnFault
from modinspect.runtime.loading import load
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.recording.operators import OperatorWatch
from modinspect.runtime.step import Step, conditions
from modinspect.subject import Subject


def tracked(model, x):
    with modinspect.ModuleTracker() as tracker:
        model(x).sum().backward()
    return tracker


def watched(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with modinspect.watch(steps=1) as seen:
        model(x).square().sum().backward()
        optimizer.step()
    return seen.report


PUBLIC = {
    "trace": modinspect.trace,
    "trace with all": lambda m, x: modinspect.trace(m, x, ops=True, cost=True, stats=True),
    "trace fake": lambda m, x: modinspect.trace(m, x, fake=True),
    "trace guessed": lambda m, x: modinspect.trace(m),
    "lint": modinspect.lint,
    "assert_clean": modinspect.assert_clean,
    "watch": watched,
    "params": lambda m, x: modinspect.params(m, stats=True),
    "graph": lambda m, x: len(modinspect.graph(m, x, backward=True).graph.nodes),
    "unique_state_dict": lambda m, x: list(modinspect.unique_state_dict(m)),
    "ModuleTracker": tracked,
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_function_frees_the_model_and_all_that_it_made(name):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    x, seen = torch.randn(3, 4), []
    model[0].register_forward_hook(lambda _, args, out: seen.extend(map(weakref.ref, (*args, out))))
    seen += map(weakref.ref, (model, x, *model.parameters(), *model.buffers()))
    result = PUBLIC[name](model, x)  # noqa: F841 (the report must hold nothing either)
    del model, x
    gc.collect()
    assert [type(each()) for each in seen if each() is not None] == []


@pytest.mark.parametrize(
    "make", [np.random.default_rng, np.random.RandomState, random.Random], ids=lambda f: f.__name__
)
def test_a_models_own_generator_is_not_advanced(make):
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.generator.random()

    model = Noisy(4, 4)
    model.generator = make(1)
    modinspect.lint(model, torch.randn(2, 4))
    assert model.generator.random() == make(1).random()


def test_an_optimizer_in_backward_steps_only_for_its_user():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    _apply_optimizer_in_backward(torch.optim.Adam, model.parameters(), {"lr": 0.1})
    (optimizer,), before = model.weight._in_backward_optimizers, model.weight.detach().clone()
    assert all(row.has_grad for row in modinspect.trace(model, x).tensors)
    modinspect.assert_clean(model, x)
    assert not optimizer.state and torch.equal(model.weight, before)
    model(x).sum().backward()
    assert optimizer.state[model.weight]["step"] == 1 and model.weight.grad is None


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_tracker_leaves_a_compiled_model_in_one_piece(fullgraph):
    torch.compiler.reset()
    model, x, counter = (
        nn.Sequential(*(nn.Linear(4, 4) for _ in range(5))),
        torch.ones(4),
        CompileCounter(),
    )
    compiled = torch.compile(model, backend=counter, fullgraph=fullgraph)
    head = nn.Linear(4, 1)
    with warnings.catch_warnings(), modinspect.ModuleTracker() as tracker:
        warnings.filterwarnings("error", "^(?!.*global hooks).*compil")
        head(compiled(x)).backward()
    assert (counter.frame_count, counter.op_count) == (1, 5)
    assert [call.type for call in tracker.calls] == ["Linear"]
    assert torch.equal(compiled(x), model(x))
    assert counter.op_count == 5 * counter.frame_count


def test_the_tracker_adds_no_graph_beside_a_models_own_break():
    class Breaking(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            torch._dynamo.graph_break()
            return self[1](x)

    def graphs(block):
        torch.compiler.reset()
        counter = CompileCounter()
        model = nn.Sequential(Breaking(nn.Linear(4, 4), nn.Linear(4, 4)), nn.ReLU())
        with block:
            torch.compile(model, backend=counter)(torch.ones(4))
        return counter.frame_count, counter.op_count

    assert graphs(modinspect.ModuleTracker()) == graphs(torch.enable_grad())


class Forgiving(nn.Linear):
    def forward(self, x):
        try:
            return super().forward(x)
        except ZeroDivisionError:
            return x


@pytest.mark.parametrize("through", ["calls", "operators"])
def test_an_observers_error_is_ours_even_in_a_model_that_would_catch_it(through):
    def fail(*_):
        return 1 / 0

    subject = Subject(Forgiving(2, 2))
    with Step(load(subject), subject.options) as step:
        inputs = step.prepare(Inputs(args=(torch.ones(2),)))
        if through == "calls":
            step.recorder.listeners.append(SimpleNamespace(entered=fail, exited=fail))
        watch = OperatorWatch(step.recorder, after=[fail] if through == "operators" else [])
        with watch, pytest.raises(OwnFault, match="not at fault: ZeroDivisionError"):
            step.call(inputs)
        assert step.error is None


def test_a_layer_in_a_namespace_has_one_name_in_the_tree_and_in_the_finding():
    class Hidden(nn.Linear):
        def forward(self, x):
            return self.ns.head(super().forward(x))

    model = Hidden(2, 2)
    model.ns = SimpleNamespace(head=nn.Linear(2, 2))
    report = modinspect.lint(model, torch.ones(2, 2), select="unregistered-module")
    assert report.findings[0].subjects == (report.calls[1].fqn,) == ("ns.head",)


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Linear(3, 1)

    def forward(self, positions):
        positions.requires_grad_()
        return torch.autograd.grad(self.energy(positions).sum(), positions, create_graph=True)[0]


@pytest.mark.parametrize("inputs", [(torch.ones(2, 3),), ()], ids=["given", "guessed"])
def test_a_forward_that_takes_a_gradient_runs_without_backward(inputs):
    report = modinspect.trace(Forces(), inputs, backward=False, cost=True)
    whole = modinspect.trace(Forces(), inputs, cost=True)
    assert report.error is None and not report.run.backward
    assert report.calls[0].flops.forward == whole.calls[0].flops.forward


def test_forward_keeps_autograd_on_its_own_thread():
    model, seen = nn.Identity(), []
    model.register_forward_hook(lambda *_: seen.append(torch._C._is_multithreading_enabled()))
    modinspect.trace(model, torch.ones(1))
    assert seen == [False] and torch._C._is_multithreading_enabled()


@pytest.mark.parametrize(("training", "enabled"), [(True, True), (False, False)])
def test_cudnn_is_off_only_for_a_recurrent_layer_in_eval_mode(training, enabled):
    from modinspect.runtime.model.tree import Tree

    with conditions.differentiable_rnns(Tree(nn.GRU(2, 2).train(training)), torch.device("cuda")):
        assert torch.backends.cudnn.enabled is enabled
    assert torch.backends.cudnn.enabled


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is about a machine without CUDA")
def test_shapes_can_be_planned_for_a_gpu_that_is_not_here():
    report = modinspect.trace(nn.Linear(4, 2), torch.ones(3, 4), fake=True, device="cuda")
    assert report.run.backward and "no cuda here" in report.notes[0]


def test_a_tuple_that_has_no_length_can_be_held_and_passed():
    class Irrep(tuple):
        def __len__(self):
            raise NotImplementedError

    class Equivariant(nn.Linear):
        def forward(self, x):
            return super().forward(x), self.irrep

    model = Equivariant(2, 2)
    model.irrep = Irrep((1, -1))
    modinspect.assert_clean(model, torch.ones(2, 2))
