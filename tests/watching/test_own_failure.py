"""The driver of a watch raises in the midst of a run."""

from itertools import count

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modinspect
from modinspect.runtime.watching.backward import Pass
from modinspect.runtime.watching.loop import Loop
from modinspect.runtime.watching.optimizers import Tracked
from modinspect.runtime.watching.parameters import Ledger
from modinspect.runtime.watching.steps import Steps
from modinspect.runtime.watching.uses import Uses

# Each is called in every step: in forward, around backward, or around the update.
PARTS = [
    (Uses, "begin"),
    (Uses, "end"),
    (Pass, "__init__"),
    (Ledger, "after"),
    (Uses, "keep_traces"),
    (Tracked, "take_gradients"),
    (Loop, "stepped"),
]


@pytest.fixture
def breaking(monkeypatch):
    def after(calls, owner, name):
        original, number = getattr(owner, name), count()

        def failing(*args, **kwargs):
            return original(*args, **kwargs) if next(number) < calls else 1 / 0

        monkeypatch.setattr(owner, name, failing)

    return after


def train(*, clear):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for x in torch.randn(6, 4, 8):
        if clear:
            optimizer.zero_grad()
        loss = F.mse_loss(model(x), x.sin())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("owner", "name"), [*PARTS, (Steps, "are_enough")])
def test_the_findings_so_far_are_kept(breaking, owner, name):
    breaking(3, owner, name)
    with modinspect.watch(steps=100) as seen:
        losses = train(clear=False)
        assert not torch.overrides._get_current_function_mode_stack()
    assert losses == train(clear=False)
    assert [finding.rule for finding in seen.report.findings] == ["stale-gradient"]
    assert seen.report.error.startswith("modinspect failed")


@pytest.mark.parametrize("calls", [0, 1])
@pytest.mark.parametrize(("owner", "name"), PARTS)
def test_a_sound_loop_is_not_blamed(breaking, owner, name, calls):
    breaking(calls, owner, name)
    with modinspect.watch() as seen:
        train(clear=True)
    assert seen.report.findings == ()
    assert not any("The script" in note for note in seen.report.notes)
    assert seen.report.error.startswith("modinspect failed")


def test_run_stops_the_script_and_still_makes_its_experiments(breaking, run):
    breaking(2, Loop, "stepped")
    result = run(
        """
        class Mixing(Net):
            def forward(self, x):
                return super().forward(x - x.mean(0))

        model = Mixing()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        try:
            for step, (x, y) in enumerate(batches()):
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
        finally:
            print("cleaned up in step", step)
        """
    )
    assert result.code == 2
    assert {f["rule"] for f in result.model["findings"]} == {"stale-gradient", "batch-mixing"}
    assert result.model["error"].startswith("modinspect failed")
    assert "ZeroDivisionError" in result.err and "cleaned up in step 3" in result.err
