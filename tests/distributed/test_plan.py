"""`--world-size`, and sharded models that a Python caller passes in."""

import os

import pytest
import torch
import torch.distributed as dist

import modinspect
from modinspect.runtime.private import distributed as private
from sample_models import distributed


def test_70b_over_512_ranks(cli, samples):
    pytest.importorskip("transformers")
    target = f"{samples / 'distributed.py'}:llama_70b"
    options = "--fake", "--world-size", 512, "--input", "input_ids=1x128:int64"
    model = cli("trace", target, *options, "--format", "json").model

    width, rows = 8192, 128256
    layer = 2 * width * (width + 1024) + 3 * width * 28672 + 2 * width
    assert model["totals"]["unique"] == 80 * layer + 2 * rows * width + width == 70_553_706_496
    # 128,256 rows make 510 parts of 251, one of 246, and none for the last rank.
    ranks, buffers = model["ranks"], 4 * model["totals"]["buffers"]
    even = 2 * (80 * layer + width) // 512 + buffers
    assert ranks["rank_bytes"] == [even + 4 * n * width for n in [251] * 510 + [246, 0]]
    padded = 2 * (2 * 251 * 512 * width + width)
    assert ranks["traffic"] == {
        "all-gather": 2 * (2 * 80 * layer) + padded,
        "reduce-scatter": 2 * 80 * layer + padded,
    }


def test_a_model_left_on_meta_is_planned_and_nothing_stays_behind(target):
    variables = dict(os.environ)
    report = modinspect.trace(target("left_on_meta"), fake=True, world_size=2)
    assert report.ranks.rank_bytes == (2720, 2720)
    assert not dist.is_initialized()
    assert os.environ == variables
    assert modinspect.trace(torch.nn.Linear(2, 2)).ranks is None


def test_without_backward_the_root_is_still_shown_sharded(cli, target):
    options = "--fake", "--world-size", 2, "--no-backward", "--format", "json"
    model = cli("trace", target("fsdp"), *options).model
    assert {tuple(row["placement"]["placements"]) for row in model["tensors"]} == {("Shard(0)",)}
    assert model["ranks"]["traffic"] == {"all-gather": model["totals"]["bytes"]}


def test_params_plans_too_and_says_when_nothing_is_sharded(cli, target):
    options = "--fake", "--world-size", 4
    assert "Shard(0)" in cli("params", target("fsdp"), *options).out
    assert "Nothing is sharded" in cli("params", target("plain_for_checkpoint"), *options).out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--world-size", 2], "needs --fake"),
        (["--timeout", 0], "--timeout takes seconds"),
        (["--timeout", "nan"], "--timeout takes seconds"),
    ],
)
def test_bad_options(cli, target, options, words):
    result = cli("trace", target("fsdp"), *options)
    assert result.code == 2
    assert words in result.err


def test_a_model_that_is_built_on_import_cannot_be_planned(cli, tmp_path):
    source = "from sample_models.distributed import fsdp\nmodel = fsdp()\n"
    (tmp_path / "built.py").write_text(source)
    result = cli("trace", f"{tmp_path / 'built.py'}:model", "--fake", "--world-size", 2)
    assert result.code == 2
    assert "Name the function that builds it" in result.err


def test_a_plain_run_imports_none_of_this(process, samples):
    imported = process("trace", samples / "model.pt", python=["-X", "importtime"]).err
    assert "modinspect.runtime.step" in imported
    for module in ("distributed.job", "distributed.collectives", "torch.distributed.fsdp"):
        assert module not in imported


@pytest.fixture
def group():
    dist.init_process_group("fake", store=private.fake_store(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()
    private.forget_sharding_plans()


@pytest.mark.parametrize("tokens", [torch.tensor([[1, 2]]), torch.tensor([[99]])], ids=str)
@pytest.mark.parametrize("backward", [True, False])
def test_a_live_sharded_model_trains_on_as_if_never_inspected(group, tokens, backward):
    def trained(inspect):
        torch.manual_seed(0)
        model = distributed.fsdp()
        before = list(map(id, model.parameters()))
        if inspect:
            report = modinspect.trace(model, tokens, backward=backward)
            assert (report.error is None) == (tokens.max() < 50)
            assert report.calls[0].collectives[0].name == "all-gather"
        assert list(map(id, model.parameters())) == before
        assert all(parameter.grad is None for parameter in model.parameters())
        loss = model(torch.tensor([[3, 4]])).sum()
        loss.backward()
        gradients = [parameter.grad.shape for parameter in model.parameters()]
        model(torch.tensor([[5]]))
        return gradients, all(map(private.is_dtensor, model.state_dict().values()))

    assert trained(inspect=True) == trained(inspect=False)
