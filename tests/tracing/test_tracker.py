import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_modules

import modinspect
from sample_models import tracking
from sample_models.tracking import CASES, features
from tests.tracing.oracle import Oracle, tensors_in


def global_hooks():
    return len(torch_modules._global_forward_hooks), len(torch_modules._global_forward_pre_hooks)


def test_parents_in_forward_and_in_backward_on_every_run():
    seen = []

    def look(x):
        seen.append((tracker.parents, tracker.is_bw))
        x.register_hook(lambda grad: seen.append((tracker.parents, tracker.is_bw)))

    model = tracking.Mod(look)
    children = ["Mod.c.0", "Mod.a", "Mod.b.nest"]
    expected = [({"Global", "Mod", child}, False) for child in children]
    expected += [({"Global", "Mod", child}, True) for child in reversed(children)]
    with modinspect.ModuleTracker() as tracker:
        for _ in range(2):
            model({"x": features()})["x"].sum().backward()
            assert (tracker.parents, tracker.is_bw) == ({"Global"}, False)
    assert seen == expected * 2
    assert [call.fqn for call in tracker.calls] == ["", "c.0", "a", "b.nest"] * 2


@pytest.mark.parametrize("case", CASES)
def test_parents_at_every_autograd_node_equal_the_oracle(case):
    model, x = CASES[case]()
    oracle, seen, root = Oracle(model), [], type(model).__name__

    class Runs(list):
        def append(self, call):
            fqns = [oracle.calls[index][0] for index in oracle.lineage(call)]
            seen.append((tracker.parents, {"Global", *(f"{root}.{f}".rstrip(".") for f in fqns)}))

    oracle.ran = Runs()
    with modinspect.ModuleTracker() as tracker:
        oracle.run(x)
    assert seen and all(ours == theirs for ours, theirs in seen)


def test_parents_in_a_hook_on_a_parameter():
    model, seen = tracking.Mod(), []
    model.a.fc.register_hook(lambda grad: seen.append(tracker.parents))
    with modinspect.ModuleTracker() as tracker:
        model({"x": features()})["x"].sum().backward()
    assert seen == [{"Global", "Mod", "Mod.a"}]


def test_two_models_each_have_their_own_root():
    seen, model, loss = [], nn.Sequential(nn.Linear(4, 4)), nn.MSELoss()
    loss.register_forward_pre_hook(lambda *_: seen.append(tracker.parents))
    with modinspect.ModuleTracker() as tracker:
        loss(model(features()), features())
        model[0].register_forward_pre_hook(lambda *_: seen.append(tracker.parents))
        model[0](features())
    assert seen == [{"Global", "MSELoss"}, {"Global", "Sequential.0"}]


def test_modules_are_held_weakly():
    with modinspect.ModuleTracker() as tracker:
        model = tracking.Mod()
        tensors_in(model({"x": features()}))[0].sum().backward()
        references = [weakref.ref(module) for module in model.modules()]
        del model
        gc.collect()
        assert not any(reference() for reference in references)
    assert len(tracker.calls) == 4


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_hooks_are_removed_whatever_happens(error):
    def fail(*_):
        raise error

    model, before = nn.Sequential(nn.Linear(4, 4)), global_hooks()
    model[0].register_forward_hook(fail)
    with pytest.raises(error), modinspect.ModuleTracker() as tracker:
        model(features())
    assert global_hooks() == before
    assert list(model[0]._forward_hooks.values()) == [fail]
    assert tracker.parents == {"Global"}


def test_a_caught_error_leaves_no_parent_behind():
    with modinspect.ModuleTracker() as tracker:
        with pytest.raises(RuntimeError):
            nn.Sequential(nn.Linear(5, 1))(torch.ones(2, 4))
        assert tracker.parents == {"Global"}


def test_a_compiled_backward_pass_is_no_module():
    import torch._dynamo

    seen = []

    def compiler(graph):
        graph.register_forward_pre_hook(lambda *_: seen.append(tracker.parents))
        return graph

    with modinspect.ModuleTracker() as tracker, torch._dynamo.compiled_autograd._enable(compiler):
        torch.ones(2, requires_grad=True).exp().sum().backward()
    assert (seen, tracker.calls) == ([{"Global"}], ())
