"""`watch` and `lint(optimizer=)`, in Python."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modinspect
from modinspect.runtime import collectors
from modinspect.runtime.watching.watcher import Watcher


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
    return model, torch.optim.AdamW(model.parameters())


def train(model, optimizer, steps, *, clear=True, teacher=torch.sin):
    losses = []
    for _ in range(steps):
        x = torch.randn(4, 8)
        with torch.no_grad():
            goal = teacher(x)
        if clear:
            model.zero_grad()
        loss = F.mse_loss(model(x), goal)
        loss.backward()
        if optimizer:
            optimizer.step()
        losses.append(loss.item())
    return losses


def hooks():
    modules, optimizers = torch.nn.modules.module, torch.optim.Optimizer.step.__globals__
    return (
        len(modules._global_forward_pre_hooks) + len(modules._global_forward_hooks),
        sum(len(optimizers[f"_global_optimizer_{when}_hooks"]) for when in ("pre", "post")),
        len(torch.overrides._get_current_function_mode_stack()),
    )


def rules(report):
    return [finding.rule for model in report.models for finding in model.findings]


@pytest.mark.parametrize("stats", [False, True])
def test_the_losses_are_those_of_a_plain_run(stats):
    """The teacher takes attention's fused path, which a function mode would switch off."""

    def losses():
        model, optimizer = build()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        return train(model, optimizer, 6, teacher=lambda x: layer(x[None])[0])

    with modinspect.watch(steps=6, stats=stats) as seen:
        watched = losses()
    assert watched == losses()
    assert rules(seen.report) == []


def test_it_never_stops_the_loop_and_leaves_after_its_steps():
    model, optimizer = build()
    before = hooks()
    with modinspect.watch(steps=3) as seen:
        train(model, optimizer, 2, clear=False)
        assert hooks() != before
        train(model, optimizer, 1, clear=False)
        assert hooks() == before
        assert len(train(model, optimizer, 5)) == 5
    assert (seen.report.steps, rules(seen.report)) == (3, ["stale-gradient"])
    assert seen.report.findings[0].file.endswith("test_watch.py")


def test_without_an_optimizer_it_leaves_at_the_next_call():
    model, before = nn.Linear(8, 8), hooks()
    with modinspect.watch(steps=2) as seen:
        train(model, None, 3)
        assert hooks() == before
    assert seen.report.steps == 2


def test_it_holds_nothing_afterwards():
    model, optimizer = build()
    references = [weakref.ref(each) for each in (model, model[0].weight, optimizer)]
    with modinspect.watch() as seen:
        train(model, optimizer, 5)
        del model, optimizer
        gc.collect()
        assert [reference() for reference in references] == [None] * 3
    assert seen.report.totals.unique == 2 * 72 + 16


def test_an_error_in_the_loop_is_raised_and_reported():
    model, before = build()[0], hooks()
    with pytest.raises(RuntimeError, match="shapes"), modinspect.watch() as seen:
        model(torch.randn(4, 7))
    assert seen.report.error.startswith("Sequential.0 failed: RuntimeError")
    assert hooks() == before


def test_a_block_without_a_model_is_no_pass():
    with modinspect.watch() as seen, pytest.raises(modinspect.InspectError, match="ready after"):
        seen.report  # noqa: B018
    assert "No model was called" in seen.report.error


def test_another_mode_may_begin_inside_the_block():
    model, optimizer = build()
    before = hooks()
    with modinspect.watch(steps=2) as seen, torch.device("cpu"), modinspect.watch() as inner:
        train(model, optimizer, 5)
    assert (hooks(), seen.report.steps, inner.report.steps) == (before, 2, 4)


def test_a_function_is_wrapped_once_whoever_listens():
    def functions():
        return [torch.load, nn.Module.load_state_dict, torch.amp.GradScaler.scale]

    before, watcher = functions(), Watcher(4, lambda: None, list(collectors.OF_LOOP.values()))
    watcher.start()
    wrapped = functions()
    watcher.end()()
    assert [each.__wrapped__ for each in wrapped] == before == functions()


def test_watches_that_end_out_of_order_leave_no_wrapper():
    model, optimizer = build()
    before = torch.load, nn.Module.load_state_dict
    with modinspect.watch(steps=2), modinspect.watch():
        train(model, optimizer, 5)
    assert (torch.load, nn.Module.load_state_dict) == before


def test_what_the_loop_patches_itself_stays(monkeypatch):
    monkeypatch.setattr(torch, "load", torch.load)  # so that it is put back after the test
    model, optimizer = build()
    with modinspect.watch(steps=1):
        own = torch.load = partial(torch.load, map_location="cpu")
        train(model, optimizer, 2)
    assert torch.load is own


def test_a_compiled_model_is_compiled_again_afterwards():
    graphs = []
    model, optimizer = build()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    with modinspect.watch(steps=2) as seen:
        train(compiled, optimizer, 2)
        assert graphs == []
        train(compiled, optimizer, 1)
    assert len(graphs) == 1
    assert any("uncompiled" in note for note in seen.report.notes)


def test_lint_checks_an_optimizer_without_a_loop():
    model, optimizer = build()
    x = torch.randn(4, 8)
    modinspect.assert_clean(model, x, optimizer=optimizer)
    halves = [torch.optim.SGD(part.parameters(), lr=0.1) for part in (model[:2], model[2:])]
    modinspect.assert_clean(model, x, optimizer=halves)
    (left_out,) = modinspect.lint(model, x, optimizer=halves[0]).findings
    assert (left_out.subjects, "not given" in left_out.message) == (("3.weight", "3.bias"), True)
    model[0] = nn.Linear(8, 8)
    (replaced,) = modinspect.lint(model, x, optimizer=optimizer).findings
    assert (replaced.subjects, "replaced" in replaced.message) == (("0.weight", "0.bias"), True)
    model.requires_grad_(False)
    assert "no-update" in rules(modinspect.lint(model, x, optimizer=optimizer))
    with pytest.raises(modinspect.InspectError, match="takes an optimizer"):
        modinspect.lint(model, x, optimizer="adam")


def test_a_plain_lint_does_not_list_the_rules_of_a_loop():
    assert modinspect.lint(build()[0], torch.randn(4, 8)).skipped == ()
