"""A model that changes its own weights, or steps an optimizer, is left as it was at any size."""

import copy
import io
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import modinspect
from modinspect.runtime.model import copies

ENTRIES = {
    "trace": modinspect.trace,
    "cost": lambda model, x: modinspect.trace(model, x, cost=True, time=True, stats=True),
    "fake": lambda model, x: modinspect.trace(model, x, fake=True),
    "lint": modinspect.lint,
    "graph": lambda model, x: modinspect.graph(model, x, backward=True),
}
each_entry = pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)


@pytest.fixture
def large(monkeypatch):
    """Every tensor is too large to be copied at the start, and is kept in several chunks."""
    monkeypatch.setattr(copies, "COPIED_AT_START_BYTES", 0)
    monkeypatch.setattr(copies, "_CHUNK_BYTES", 24)


@pytest.fixture(params=["small", "large"])
def any_size(request):
    if request.param == "large":
        request.getfixturevalue("large")


class Writing(nn.Linear):
    def __init__(self, write):
        super().__init__(4, 4)
        self.write = write
        self.bank = nn.Parameter(torch.randn(6, 4).T, requires_grad=False)

    def forward(self, x):
        self.write(self.bank)
        return super().forward(x) @ self.bank


WRITES = {
    "data": lambda w: w.data[2:3].fill_(7),
    "assigned": lambda w: setattr(w, "data", w.data.mul_(2) + 1),
    "out": lambda w: torch.add(w, 1, out=w),
    "foreach": lambda w: torch._foreach_lerp_([w], [torch.ones_like(w)], 0.5),
    "numpy": lambda w: w.detach().numpy().__setitem__((1, 1), 7),
    "asarray": lambda w: np.asarray(w).__setitem__((1, 1), 7),
    "max_norm": lambda w: nn.functional.embedding(torch.tensor([1]), w, max_norm=0.01),
    "statistics": lambda w: torch.batch_norm(
        torch.randn(3, 4), None, None, w[:, 0], w[:, 1], True, 0.5, 1e-5, False
    ),
    "script": torch.jit.CompilationUnit("def f(w):\n    return w.add_(1)\n").f,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("name", ["trace", "cost", "graph"])
def test_each_way_of_writing(large, name, write):
    model = Writing(write)
    before, address = model.bank.clone(), model.bank.data_ptr()
    ENTRIES[name](model, torch.ones(2, 4))
    assert torch.equal(model.bank, before) and model.bank.data_ptr() == address
    model(torch.ones(2, 4))
    assert not torch.equal(model.bank, before)


class Averaged(nn.Module):
    class Weight(nn.Parameter):
        pass

    def __init__(self):
        super().__init__()
        self.student, self.teacher, self.hidden = (
            nn.Linear(4, 4),
            nn.Linear(4, 4),
            [nn.Linear(4, 4)],
        )
        self.teacher.weight = self.Weight(torch.randn(4, 4))
        self.shadows = [torch.zeros(1) for _ in range(1001)]
        self.register_buffer("links", torch.eye(4).to_sparse())

    def forward(self, x):
        with torch.no_grad():
            for teacher in (self.teacher, *self.hidden):
                teacher.weight.lerp_(self.student.weight, 0.5)
            self.shadows[-1] += 1
            self.links += torch.ones(4, 4).to_sparse()
        return self.student(x) - self.teacher(x).detach()

    def values(self):
        held = self.teacher.weight, self.hidden[0].weight, self.shadows[-1], self.links.to_dense()
        return [tensor.tolist() for tensor in held]


@each_entry
def test_averages_wherever_they_are_held(any_size, entry):
    model = Averaged()
    before = model.values()
    entry(model, torch.randn(3, 4))
    assert model.values() == before


def test_old_values_wait_on_disk_and_not_in_memory():
    model = Writing(lambda bank: bank.mul_(0.5))
    model.bank.data = torch.ones(4, 4_000_000)
    tracemalloc.start()
    modinspect.trace(model, torch.ones(1, 4), no_backward=True)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert most < model.bank.nbytes / 3 and bool(model.bank.eq(1).all())


def test_a_write_does_not_happen_on_a_full_disk(large, monkeypatch):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(copies.tempfile, "TemporaryFile", lambda **_: Full())
    model = Writing(lambda bank: bank.zero_())
    with pytest.raises(modinspect.InspectError, match="No space left on device"):
        modinspect.trace(model, torch.ones(2, 4))
    assert model.bank.all()


def test_a_write_that_cannot_be_seen_is_a_warning(large):
    def on_another_thread(bank):
        worker = threading.Thread(target=bank.data.zero_)
        worker.start()
        worker.join()

    with pytest.warns(RuntimeWarning, match="wrote to bank, which stays changed"):
        modinspect.assert_clean(Writing(on_another_thread), torch.ones(2, 4))


def test_torchscripts_error_keeps_its_message(large):
    report = modinspect.trace(torch.jit.script(nn.Linear(5, 1)), torch.ones(2, 4))
    assert "(2x4 and 5x1)" in report.error


def test_a_pending_backward_outlives_a_write(any_size):
    model, x = Writing(lambda bank: bank.mul_(2)), torch.ones(2, 4)
    loss = model(x).sum()
    modinspect.trace(model, x)
    loss.backward()
    assert torch.allclose(model.bias.grad, 2 * model.bank.sum(1))


def adapting(where):
    """A model, and all that its training changes."""
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def update(*_):
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    def adapt(module, args):
        with torch.enable_grad():
            module.forward(*args).square().mean().backward()
        update()

    if where == "backward":
        model.node = torch.autograd.graph.get_gradient_edge(model.bias).node
        model.node.register_hook(update)
    else:
        model.register_forward_pre_hook(adapt)
    if where == "held":
        model.optimizer, model.schedule = optimizer, schedule

    def state():
        moments = optimizer.state_dict()["state"].values()
        tensors = [*model.parameters(), *(t for each in moments for t in each.values())]
        rates = [group["lr"] for group in optimizer.param_groups]
        return [t.tolist() for t in tensors], rates, copy.deepcopy(schedule.state_dict())

    return model, state


@each_entry
@pytest.mark.parametrize("where", ["held", "closure", "backward"])
def test_an_optimizer_and_its_schedule(any_size, entry, where):
    (model, state), x = adapting(where), torch.randn(3, 4)
    for _ in range(2):  # with no state yet, and with some
        before = state()
        entry(model, x)
        assert state() == before
        model(x).sum().backward()
        assert state() != before


def test_a_step_in_backward_hides_no_gradient():
    model, _ = adapting("backward")
    assert all(row.has_grad for row in modinspect.trace(model, torch.ones(2, 4)).tensors)


def test_a_large_array():
    bank = np.zeros((2100, 1000), order="F")
    model = Writing(lambda _: bank[7].fill(1))
    model.queue = bank
    modinspect.trace(model, torch.ones(2, 4))
    assert not bank.any()


def test_an_object_with_slots():
    class Count:
        __slots__ = ("runs",)

    count = Count()
    count.runs = 0
    model = Writing(lambda _: setattr(count, "runs", 1))
    model.count = count
    modinspect.trace(model, torch.ones(2, 4))
    assert count.runs == 0


def lazy():
    return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())


@pytest.mark.parametrize("name", ["trace", "cost", "lint"])
def test_a_lazy_model_starts_as_if_it_had_never_run(name):
    inspected, untouched, x = lazy(), lazy(), torch.randn(3, 5)
    weight = inspected[0].weight
    ENTRIES[name](inspected, torch.randn(3, 2))
    for model in inspected, untouched:
        torch.manual_seed(1)
        model(x).square().sum().backward()
    torch.testing.assert_close(inspected.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    assert inspected[0].weight is weight and torch.equal(weight.grad, untouched[0].weight.grad)


def test_the_graph_of_a_lazy_model_has_weights_from_the_callers_seed():
    def weights(seed):
        torch.manual_seed(seed)
        model, x = lazy(), torch.randn(3, 2)
        torch.testing.assert_close(modinspect.graph(model, x)(x), model(x))
        return model[0].weight.tolist()

    assert weights(1) == weights(1) != weights(2)


def test_gradients_and_hooks_outlive_a_full_disk(monkeypatch):
    def full(**_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(copies.tempfile, "TemporaryFile", full)
    model, x, steps = nn.Linear(4, 4), torch.ones(2, 4), []
    model.queue = np.zeros((2100, 1000))
    model.bias.register_post_accumulate_grad_hook(steps.append)
    model(x).sum().backward()
    with pytest.raises(modinspect.InspectError, match="No space left on device"):
        modinspect.trace(model, x)
    model(x).sum().backward()
    assert model.bias.grad.tolist() == [4.0] * 4 and len(steps) == 2


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("whole", torch.zeros(8, 4))
        self.register_buffer("view", torch.zeros(32).view(8, 4))
        self.loose = torch.zeros(8, 4)

    def forward(self, x, given):
        caches = self.whole, self.view, self.loose, given.keys
        for cache in caches:
            cache[:2] += super().forward(x)
        return sum(cache.square() for cache in caches)


@pytest.mark.parametrize("entry", [modinspect.trace, modinspect.lint])
def test_a_cache_is_not_left_in_our_graph(entry):
    model, given = Caching(), SimpleNamespace(keys=torch.zeros(8, 4))
    untouched = copy.deepcopy((model, given))
    entry(model, (torch.randn(2, 4), given))
    for each, cache in (model, given), untouched:
        each(torch.ones(2, 4), cache).sum().backward()
    assert torch.equal(model.weight.grad, untouched[0].weight.grad)


def test_a_weight_keeps_its_dtype_and_its_attributes():
    def write(bank):
        bank.uses = getattr(bank, "uses", 0) + 1
        bank.data = bank.data.view(torch.int32)

    model = Writing(write)
    modinspect.trace(model, torch.ones(2, 4))
    assert model.bank.dtype == torch.float32 and not hasattr(model.bank, "uses")


@pytest.mark.parametrize("name", ["lint", "cost"])
def test_a_buffer_that_was_read_can_still_grow(name):
    model = Writing(lambda _: None)
    model.register_buffer("scale", torch.tensor([torch.inf]))
    ENTRIES[name](model, torch.ones(2, 4))
    assert model.scale.resize_(1000)[0] == torch.inf


def test_a_hook_that_forward_adds_is_gone():
    steps = []
    model = Writing(lambda _: model.bias.register_post_accumulate_grad_hook(steps.append))
    modinspect.trace(model, torch.ones(2, 4))
    steps.clear()
    model.bias.sum().backward()
    assert not steps


def test_a_parameter_among_the_inputs(any_size):
    prompt = nn.Parameter(-torch.ones(2, 4), requires_grad=False)
    modinspect.trace(nn.ReLU(inplace=True), prompt)
    assert prompt.eq(-1).all()
