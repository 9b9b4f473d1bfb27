"""`lint` on real ranks."""

import pytest

CLEAN = [
    *("ddp", "fsdp", "tensor_parallel", "uneven", "mixed_precision", "grouped", "tied_parallel"),
    *("dtensor_output", "two_dimensions", "recomputed", "wrapped_layers", "ddp_with_buffers"),
    *("fsdp_after_bad_guesses", "own_batch", "relay", "ddp_told_of_layer_drop"),
]
# target -> rule, a subject, and how the message begins
FAULTY = {
    "ddp_dead_layer": ("unused-parameter", "spare.weight", "Nothing"),
    "fsdp_dead_layer": ("unused-parameter", "spare.weight", "Nothing"),
    "ddp_checkpointed_twice": ("gradient-accumulated-twice", "shared.weight", ""),
    "fsdp_nan_weight": ("non-finite-weight", "weight", ""),
    "nan_on_one": ("non-finite-output", "1", "On rank 1: "),
    "mixes_on_one": ("batch-mixing", "1", "On rank 1: "),
}
# target -> subjects, a part of the message, and whether the ranks had to stop
DIVERGING = {
    "deadlock": ({"extra", "last"}, "rank 1 calls Lopsided.extra", True),
    "lopsided": ({"extra", "last"}, "after Lopsided.first: rank 1 calls Lopsided.extra", False),
    "lopsided_ddp": ({"extra", "last"}, "rank 1 calls Lopsided.extra", False),
    "gated_ddp": ({"gain"}, "rank 0 trains gain, but rank 1 does not", False),
    "gated_fsdp": ({"gain"}, "rank 0 trains gain, but rank 1 does not", True),
    "frozen_on_one": ({"1.bias"}, "frozen on rank 1", True),
    "wider_on_one": ({"1.weight"}, "4×4 float32 on rank 0, but 6×4 float32 on rank 1", True),
    "lone_collective": (
        {"1", "2"},
        "rank 0 starts an all-reduce of 12 bytes in Sequential.1",
        True,
    ),
    "unequal_sizes": ({"1"}, "rank 1 starts an all-reduce of 4,004 bytes", True),
}


@pytest.fixture(scope="module")
def job(torchrun):
    return torchrun("lint", [*DIVERGING, "raises_in_forward", *FAULTY, *CLEAN])


@pytest.mark.parametrize("name", CLEAN)
def test_sound_models_are_clean(job, name):
    model = job.models[name]
    assert (model["error"], model["findings"]) == (None, [])
    assert {skipped["rule"] for skipped in model["skipped"]} <= {"batch-mixing"}


@pytest.mark.parametrize("name", FAULTY)
def test_other_rules_see_through_the_sharding(job, name):
    rule, subject, start = FAULTY[name]
    assert job.models[name]["error"] is None
    (finding,) = job.models[name]["findings"]
    assert finding["rule"] == rule
    assert subject in finding["subjects"]
    assert finding["message"].startswith(start)


@pytest.mark.parametrize("name", DIVERGING)
def test_the_first_difference_is_named(job, name):
    subjects, words, stopped = DIVERGING[name]
    model = job.models[name]
    assert model["error"] is None
    (finding,) = model["findings"]
    assert (finding["rule"], finding["severity"]) == ("rank-divergence", "error")
    assert set(finding["subjects"]) == subjects
    assert words in finding["message"]
    assert ("unused-parameter" in {skipped["rule"] for skipped in model["skipped"]}) == stopped


def test_a_rank_that_raises_is_an_error(job):
    model = job.models["raises_in_forward"]
    assert model["error"].startswith("On rank 1: Sequential.1 failed: ValueError")
    assert model["findings"] == []


def test_a_plan_can_be_linted_but_has_no_ranks_to_compare(cli, target):
    options = "--fake", "--world-size", 8, "--format", "json"
    model = cli("lint", target("fsdp_dead_layer"), *options).model
    assert [finding["rule"] for finding in model["findings"]] == ["unused-parameter"]
    refused = cli("lint", target("deadlock"), "--select", "rank-divergence", *options)
    assert refused.code == 2
    assert "torchrun" in refused.err
