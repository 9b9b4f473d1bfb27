"""A checkpoint that two real ranks wrote: read, compared, linted and loaded."""

import shutil

import pytest
import torch

from sample_models.tiny_lm import TinyLM

LOADERS = ["uneven", "parallel_for_checkpoint", "ddp_for_checkpoint"]


@pytest.fixture(scope="module")
def job(torchrun, target):
    saving = f"{{target = '{target('saves')}', init = {{folder = 'saved'}}}}"
    loading = [f"{{target = 'saved', model = '{target(name)}'}}" for name in LOADERS]
    return torchrun("params", [saving, *loading, "wider_on_one", "wider_unsharded"], "--stats")


@pytest.fixture(scope="module")
def saved(job):
    return job.folder / "saved"


@pytest.fixture(scope="module")
def original():
    with torch.random.fork_rng():
        torch.manual_seed(123)
        return TinyLM(vocabulary=51, width=7)


def assert_holds(model, weights):
    assert model["error"] is None
    assert {row["name"] for row in model["tensors"]} == weights.keys()
    for row in model["tensors"]:
        weight = weights[row["name"]].detach()
        assert row["shape"] == list(weight.shape)
        found = [row["stats"][key] for key in ("min", "max", "mean")]
        expected = [weight.min().item(), weight.max().item(), weight.mean().item()]
        assert found == pytest.approx(expected, abs=1e-6)


def test_values_of_sharded_models_are_those_of_the_whole(job, original):
    for model in job.reports[:-2]:
        assert_holds(model, dict(original.named_parameters()))
        assert model["shared"][0]["names"] == ["embed.weight", "head.weight"]


def test_params_remarks_on_ranks_that_differ(job):
    assert any("6×4 float32 on rank 1" in note for note in job.models["wider_unsharded"]["notes"])
    weight = next(t for t in job.models["wider_unsharded"]["tensors"] if t["name"] == "1.weight")
    assert weight["placement"]["rank_bytes"] == [4 * 16, 6 * 16]
    # Reading the values of such shards would be a deadlock.
    assert "1.weight is 4×4 float32 on rank 0" in job.models["wider_on_one"]["error"]


def test_it_reads_with_global_shapes(cli, saved, original):
    assert len(list(saved.glob("*.distcp"))) == 2
    assert_holds(cli("params", saved, "--stats", "--format", "json").model, original.state_dict())
    assert cli("lint", "--static", saved).code == 0


def test_it_equals_the_unsharded_file(cli, saved, original, tmp_path):
    state = {name: tensor.clone() for name, tensor in original.state_dict().items()}
    torch.save(state, tmp_path / "same.pt")
    assert cli("diff", saved, tmp_path / "same.pt", "--values").code == 0
    state["extras.mix.bias"][-1] += 1
    torch.save(state, tmp_path / "moved.pt")
    changes = cli("diff", saved, tmp_path / "moved.pt", "--values", "--format", "json").json
    assert [change["names"] for change in changes["changes"]] == [["extras.mix.bias"]]


def test_it_loads_into_one_process(cli, saved, original, target):
    options = "--model", target("plain_for_checkpoint"), "--format", "json"
    model = cli("params", saved, "--stats", *options).model
    assert_holds(model, dict(original.named_parameters()))
    assert cli("trace", saved, *options).code == 0


@pytest.mark.parametrize("command", ["params", "lint"])
def test_a_missing_shard_is_named(cli, saved, tmp_path, command):
    broken = shutil.copytree(saved, tmp_path / "broken")
    (broken / "__1_0.distcp").unlink()
    result = cli(command, broken)
    assert result.code == 2
    assert "__1_0.distcp" in result.err
