"""`trace` on real ranks, against the unsharded model, sums on paper and the plan."""

import json

import pytest

import modinspect
from sample_models.tiny_lm import TinyLM

LIKE_TINY_LM = ["ddp", "fsdp", "tensor_parallel", "from_meta", "grouped", "tied_parallel"]
SOUND = [
    *LIKE_TINY_LM,
    *("uneven", "cast", "mixed_precision", "dtensor_output", "recomputed", "wrapped_layers"),
    *("ddp_with_buffers", "fsdp_after_bad_guesses", "own_batch", "ddp_dead_layer"),
]
RAISING = ["raises_in_forward", "exits", "raises_in_backward", "raises_while_built"]
OTHERS = ["raises_on_rank_0", "fsdp_wrong_input", "left_on_meta", "starts_twice", "relay"]
DIVERGING = ["deadlock", "lopsided", "lopsided_ddp", "gated_ddp"]

# TinyLM in float32: a block, the rest, and the activations of the guessed 2x16 tokens.
BLOCK = 4 * (2 * 8 + (8 * 16 + 16) + (16 * 8 + 8))
REST = 4 * (50 * 8 + (8 * 8 + 8))
WHOLE = 3 * BLOCK + REST
ACTIVATIONS = 4 * 2 * 16 * 8


@pytest.fixture(scope="module")
def job(torchrun):
    # The faulty ones go first: the job has to outlive them.
    return torchrun("trace", [*DIVERGING, *RAISING, *OTHERS, *SOUND], "--cost")


@pytest.fixture(scope="module")
def alone():
    return json.loads(modinspect.trace(TinyLM()).to_json())["models"][0]


def collectives(model):
    return [
        (call["fqn"], each["phase"], each["name"], each["bytes"])
        for call in model["calls"]
        for each in call.get("collectives", ())
    ]


def placements(model):
    return {tensor["name"]: tensor["placement"] for tensor in model["tensors"]}


@pytest.mark.parametrize("name", LIKE_TINY_LM)
def test_trees_and_counts_are_those_of_the_unsharded_model(job, alone, name):
    def tree(model):
        return [(call["fqn"], call["type"], call["parent"]) for call in model["calls"]]

    def tensors(model):
        return [{k: v for k, v in row.items() if k != "placement"} for row in model["tensors"]]

    model = job.models[name]
    assert model["error"] is None
    assert tree(model) == tree(alone)
    assert tensors(model) == tensors(alone)
    for key in ("backward", "totals", "shared", "uncalled", "findings"):
        assert model[key] == alone[key]
    assert model["totals"]["unique"] == sum(p.numel() for p in TinyLM().parameters())


@pytest.mark.parametrize("name", ["fsdp", "recomputed", "wrapped_layers"])
def test_fsdp_gathers_and_scatters_under_each_sharded_module(job, name):
    expected = [("", "forward", "all-gather", REST), ("", "backward", "reduce-scatter", REST)]
    for layer in ("layers.0", "layers.1", "layers.2"):
        expected += [
            (layer, "forward", "all-gather", BLOCK),
            (layer, "backward", "all-gather", BLOCK),
            (layer, "backward", "reduce-scatter", BLOCK),
        ]
    assert sorted(collectives(job.models[name])) == sorted(expected)
    assert job.models[name]["ranks"] == {
        "world_size": 2,
        "rank_bytes": [WHOLE // 2] * 2,
        "traffic": {"all-gather": WHOLE + 3 * BLOCK, "reduce-scatter": WHOLE},
    }


def test_ddp_reduces_every_gradient_once(job):
    assert collectives(job.models["ddp"]) == [("", "backward", "all-reduce", WHOLE)]
    assert placements(job.models["ddp"])["embed.weight"] == {
        "placements": ["Replicate"],
        "mesh": [2],
        "rank_bytes": [1600, 1600],
    }
    buffers = 4 * (4 + 4) + 8
    broadcasts = [c for c in collectives(job.models["ddp_with_buffers"]) if c[2] == "broadcast"]
    assert sum(size for *_, size in broadcasts) == buffers


def test_ddp_that_never_reduces_is_remarked_on(job):
    assert collectives(job.models["ddp_dead_layer"]) == []
    assert any("DDP did not reduce" in note for note in job.models["ddp_dead_layer"]["notes"])
    assert not any("DDP" in note for note in job.models["ddp"]["notes"])


def test_tensor_parallel_reduces_after_rows_and_before_columns(job):
    model = job.models["tensor_parallel"]
    assert collectives(model) == [
        (f"layers.{layer}.mlp.{index}", phase, "all-reduce", ACTIVATIONS)
        for layer in range(3)
        for index, phase in ((0, "backward"), (2, "forward"))
    ]
    placed = {name: each["placements"] for name, each in placements(model).items()}
    assert placed["layers.0.mlp.0.weight"] == ["Shard(0)"]
    assert placed["layers.0.mlp.2.weight"] == ["Shard(1)"]
    assert placed["layers.0.mlp.2.bias"] == placed["embed.weight"] == ["Replicate"]


def test_uneven_shards_and_mixed_precision(job):
    assert placements(job.models["uneven"])["embed.weight"]["rank_bytes"] == [26 * 28, 25 * 28]
    assert (
        sum(job.models["uneven"]["ranks"]["rank_bytes"]) == job.models["uneven"]["totals"]["bytes"]
    )
    traffic = job.models["mixed_precision"]["ranks"]["traffic"]
    assert traffic == {"all-gather": (WHOLE + 3 * BLOCK) // 2, "reduce-scatter": WHOLE}


def test_cost_is_that_of_one_rank(job):
    cost = job.models["fsdp"]["cost"]
    assert (cost["weights"], cost["gradients"], cost["adam_state"]) == (WHOLE / 2, WHOLE / 2, WHOLE)


def test_point_to_point_and_barriers(job):
    assert collectives(job.models["relay"]) == [
        ("", "forward", "send", 12),
        ("", "forward", "barrier", 0),
    ]


@pytest.mark.parametrize("name", SOUND)
def test_the_plan_equals_the_real_run(job, cli, target, name):
    real = job.models[name]
    plan = cli("trace", target(name), "--fake", "--world-size", 2, "--format", "json").model
    assert real["error"] is plan["error"] is None
    assert real["findings"] == []
    assert collectives(plan) == collectives(real)
    for key in ("ranks", "tensors", "totals", "shared", "backward"):
        assert plan[key] == real[key]


def test_the_plan_equals_four_real_ranks_on_two_axes(torchrun, cli, target):
    names = ["two_dimensions", "hybrid", "tensor_parallel_on_a_slice"]
    tables = [f"{{target = '{target(n)}', init = {{vocabulary = 51, width = 7}}}}" for n in names]
    job = torchrun("trace", tables, ranks=4)
    assert job.code == 0
    for name, real in zip(names, job.reports, strict=True):
        options = "--init", "vocabulary=51", "--init", "width=7", "--format", "json"
        plan = cli("trace", target(name), "--fake", "--world-size", 4, *options).model
        assert (plan["ranks"], plan["tensors"]) == (real["ranks"], real["tensors"])
        assert collectives(plan) == collectives(real) != []
    # 14 rows of 7: tensor parallelism leaves 7 rows, of which FSDP keeps 4 or 3.
    assert placements(job.reports[0])["layers.0.mlp.0.weight"] == {
        "placements": ["Shard(0)", "Shard(0)"],
        "mesh": [2, 2],
        "rank_bytes": [4 * 28, 4 * 28, 3 * 28, 3 * 28],
    }


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("raises_in_forward", "On rank 1: Sequential.1 failed: ValueError: a bad batch"),
        ("raises_on_rank_0", "On rank 0: Sequential.1 failed: ValueError: a bad batch"),
        ("raises_in_backward", "On rank 1: Sequential.1 failed in backward: ValueError"),
        ("exits", "On rank 1: Sequential.1 failed: SystemExit"),
        ("raises_while_built", "On rank 1: Building "),
        ("fsdp_wrong_input", "Sequential.1 failed: RuntimeError: mat1 and mat2"),
        ("left_on_meta", "FSDP cannot run this model"),
    ],
)
def test_an_error_names_its_rank_and_is_no_divergence(job, name, start):
    model = job.models[name]
    assert model["error"].startswith(start)
    assert "Deadlock" not in model["error"]
    assert model["findings"] == []
    assert job.err.count(f"{name}: {start}") + job.err.count(f"{name} failed at") == 1
    assert job.code == 1


def test_starting_the_group_again_is_explained(job):
    assert "is_initialized" in job.models["starts_twice"]["error"]


def test_a_divergence_is_an_error_only_if_the_step_cannot_end(job):
    for name in ("deadlock", "lopsided_ddp"):
        assert "rank 1 calls Lopsided.extra" in job.models[name]["error"]
        assert job.models[name]["ranks"]["traffic"] == {}
    assert "rank 0 trains gain" in job.models["gated_ddp"]["error"]
    harmless = job.models["lopsided"]
    assert harmless["error"] is None
    assert any("rank 1 calls Lopsided.extra" in note for note in harmless["notes"])
