import itertools

import pytest
import torch
from torch import nn

import modinspect
from tests.operators.models import Apply, Checkpointed, EndsInLayer, Residual, Tied


class Clock:
    """It stands still unless a model moves it."""

    now = 0

    def spend(self, seconds):
        self.now += round(seconds * 1e9)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("modinspect.runtime.cost.timing.perf_counter_ns", lambda: clock.now)
    return clock


def ends(span):
    return round(span.start * 1e9), round((span.start + span.duration) * 1e9)


def within(inner, spans):
    start, end = ends(inner)
    return any(first <= start and end <= last for first, last in map(ends, spans))


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (Residual(), torch.randn(2, 3, 5, 5)),
        (torch.jit.script(Residual()), torch.randn(2, 3, 5, 5)),
        (Tied(), torch.tensor([1, 2])),
        (Checkpointed(True), torch.randn(2, 4)),
        (EndsInLayer(False), torch.randn(2, 4)),
    ],
    ids=["eager", "scripted", "tied", "reentrant", "checkpoint"],
)
def test_spans_nest(model, x):
    report = modinspect.trace(model, x, time=True)
    assert {call.id for call in report.calls if call.time.backward} == set(report.backward)
    for call in report.calls[1:]:
        parent = report.calls[call.parent].time
        assert within(call.time.forward, parent.backward if call.recompute else [parent.forward])
        assert all(within(span, parent.backward) for span in call.time.backward)
    children = [call.time for call in report.calls if call.parent == 0]
    spans = sorted(ends(span) for each in children for span in (each.forward, *each.backward))
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))


def test_time_goes_to_the_call_and_phase_that_took_it(clock):
    def slow_backward(x):
        result = x * 2
        result.grad_fn.register_hook(lambda *_: clock.spend(0.03))
        return result

    slow_forward = Apply(lambda x: clock.spend(0.02) or x * 2)
    model = nn.Sequential(nn.Linear(2, 2), slow_forward, Apply(slow_backward))
    calls = modinspect.trace(model, torch.ones(1, 2), time=True).calls
    assert [call.time.forward.duration for call in calls] == [0.02, 0, 0.02, 0]
    assert [sum(s.duration for s in call.time.backward) for call in calls] == [0.03, 0, 0, 0.03]


def test_a_pause_in_one_run_is_no_hot_spot(clock):
    runs = itertools.count()
    model = Apply(lambda x: clock.spend(0.3 if next(runs) == 2 else 0.01) or x)
    assert modinspect.trace(model, torch.ones(1), time=True).calls[0].time.forward.duration == 0.01


def test_fake_tensors_are_not_timed():
    report = modinspect.trace(nn.Linear(2, 2), torch.ones(1, 2), time=True, fake=True)
    assert report.calls[0].time is None
    assert "No time was measured: fake tensors compute nothing." in report.notes


def test_a_model_that_runs_differently_each_time_is_not_timed():
    layer, runs = nn.Linear(2, 2), itertools.count()
    report = modinspect.trace(
        Apply(lambda x: layer(x) if next(runs) else x), torch.ones(2), time=True
    )
    assert report.calls[0].time is None
    assert any("other calls" in note for note in report.notes)
