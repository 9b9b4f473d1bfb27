"""Every rank ends, in time and with the same code."""

import re


def test_findings_are_printed_once_and_every_rank_exits_1(by_hand, target):
    first, second = by_hand("lint", target("deadlock"))
    assert (first.code, second.code) == (1, 1)
    assert first.out.count("error[rank-divergence]") == 1
    assert second.out == ""


def test_rank_0_reports_even_while_its_own_model_is_stuck(by_hand, target):
    first, second = by_hand("lint", target("sleeps"), target("ddp"), "--timeout", 8)
    assert (first.code, second.code) == (2, 2)
    assert "Gave up after 8 s" in first.err
    assert re.search(r"Stuck: rank 0, in Sequential\.1 at \S*models\.py:\d+", first.err)
    assert "Waiting: rank 1, to all-gather in Sequential.2" in first.err
    assert "Not inspected" in first.err
    assert "error" not in second.err


def test_ranks_that_all_wait_to_receive(by_hand, target):
    first, second = by_hand("trace", target("all_receive"), "--timeout", 6)
    assert (first.code, second.code) == (2, 2)
    assert "Stuck: ranks 0, 1, in Sequential.1" in first.err


def test_a_rank_that_never_starts(by_hand, target):
    (first,) = by_hand("params", target("ddp"), "--timeout", 1, ranks=[0])
    assert first.code == 2
    assert "Could not join the other ranks" in first.err
    assert "unset RANK" in first.err
