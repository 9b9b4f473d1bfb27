"""Comparing activities, in cases that would take many ranks to stage."""

import torch
from msgspec.structs import replace

import modinspect
from modinspect.jobs.ranks.merging import Merged, settled
from modinspect.report.findings import Finding
from modinspect.report.model import ModelReport
from modinspect.report.ranks import Activity, Issued
from modinspect.rules.model.rank_divergence import first_difference
from modinspect.rules.suppressions import Suppressions
from modinspect.runtime.ranks.job import backend_for


def ran(*calls, **more):
    return Activity(root="Net", calls=("", *calls), **{"trained": ()} | more)


def difference(*activities):
    return first_difference(dict(enumerate(activities)))


def test_the_earliest_difference_of_any_rank_wins():
    found = difference(ran("a", "b", "c"), ran("a", "b"), ran("a", "b", "c"), ran("a", "c"))
    assert found.subjects == ("b", "c")
    assert found.message.endswith("after Net.a: rank 0 calls Net.b, but rank 3 calls Net.c.")


def test_a_rank_that_ends_early_differs_and_one_that_was_cut_short_does_not():
    assert difference(ran("a"), ran("a", "b")).subjects == ("b",)
    assert difference(ran("a", trained=None, error="raised"), ran("a", "b")) is None


def test_the_order_of_parameters_matters():
    first, second = (
        Activity(parameters={"a": "4", "b": "4"}),
        Activity(parameters={"b": "4", "a": "4"}),
    )
    assert difference(first, second).subjects == ("a", "b")
    assert "absent on rank 1" in difference(first, Activity(parameters={"a": "4"})).message


def test_collectives_matter_only_in_a_deadlock():
    small, large = Issued("all-reduce", 4, "a"), Issued("all-reduce", 8, "a")
    assert difference(ran("a", collectives=(small,)), ran("a", collectives=(large,))) is None
    alone = difference(ran("a"), ran("a", collectives=(small,), blocked=True))
    assert "rank 0 starts no more collectives" in alone.message


def test_an_excused_divergence_that_stopped_the_ranks_is_not_a_pass():
    found = Finding(
        rule="rank-divergence", severity="error", subjects=("a.b",), message="m", fix=""
    )
    report = Merged(ModelReport(target="t"), found, halted=True)
    rules = ["rank-divergence", "over-budget"]
    judged = settled(report, rules, Suppressions({}))
    assert (judged.error, judged.findings) == (None, (found,))
    assert [skipped.rule for skipped in judged.skipped] == ["over-budget"]
    for excused in (
        settled(report, rules, Suppressions({"rank-divergence": ["a"]})),
        settled(report, ["over-budget"], Suppressions({})),
    ):
        assert (excused.error, excused.findings) == ("m", ())


def test_a_comment_on_its_line_silences_a_divergence(tmp_path):
    file = tmp_path / "net.py"
    file.write_text("class Net:  # modinspect: ignore[rank-divergence]\n    pass\n")
    found = Finding(rule="rank-divergence", severity="error", subjects=("a",), message="m", fix="")
    (root,) = modinspect.params(torch.nn.Identity()).models[0].modules
    for line, left in [(1, 0), (2, 1)]:
        report = ModelReport(target="t", modules=(replace(root, file=str(file), line=line),))
        assert len(settled(Merged(report, found), [found.rule], Suppressions({})).findings) == left


def test_nccl_is_used_only_where_it_exists_and_each_rank_has_a_gpu():
    assert "nccl" in backend_for(2, 2, has_nccl=True)
    assert backend_for(1, 2, has_nccl=True) == backend_for(2, 2, has_nccl=False) == "gloo"
    assert backend_for(0, 1, has_nccl=True) == "gloo"
