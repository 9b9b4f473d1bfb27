import pytest
import torch

from modinspect.formats import elements
from modinspect.report.inventory import CHUNK_ELEMENTS
from modinspect.tensors import values
from tests.files.oracle import assert_same, entries_of

NAN, INF = float("nan"), float("inf")


def stats_of(save, tensor):
    return values.stats(entries_of(save(tensor))["tensor"])


def test_stats_across_chunks_equal_torchs(save):
    tensor = torch.arange(2.5 * CHUNK_ELEMENTS, dtype=torch.float64).sqrt() + 1e9
    stats = stats_of(save, tensor)
    assert (stats.min, stats.max) == (tensor.min(), tensor.max())
    assert stats.mean == pytest.approx(tensor.mean().item(), rel=1e-12)
    assert stats.std == pytest.approx(tensor.std().item(), rel=1e-9)


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (torch.tensor([0, 2, 4, NAN, INF, -INF]).bfloat16(), (0, 4, 2, 2, 1, 1, 2)),
        (torch.tensor([NAN]), (None, None, None, None, 0, 1, 0)),
        (torch.ones(0), (None, None, None, None, 0, 0, 0)),
        (torch.tensor(True), (1, 1, 1, 0, 0, 0, 0)),
        (torch.tensor([3 + 4j, complex(NAN, INF)]), (5, 5, 5, 0, 0, 1, 0)),
        (torch.tensor([0, 0, 0, 8.0]).to_sparse(), (0, 8, 2, 4, 3, 0, 0)),
    ],
)
def test_stats_worked_out_on_paper(save, tensor, expected):
    s = stats_of(save, tensor)
    assert (s.min, s.max, s.mean, s.std, s.zeros, s.nan, s.inf) == expected


def test_the_zeros_of_a_huge_sparse_tensor_are_not_read(save):
    sparse = torch.sparse_coo_tensor([[0], [0]], [5.0], (10**6, 10**6), check_invariants=True)
    stats = stats_of(save, sparse)
    assert (stats.zeros, stats.max, stats.mean) == (10**12 - 1, 5, pytest.approx(5e-12))


def test_a_meta_tensor_has_no_stats(save):
    assert stats_of(save, torch.ones(2, device="meta")) is None


@pytest.mark.parametrize("block", [8, 100, 700])
def test_views_larger_than_a_block_keep_their_order(save, monkeypatch, block):
    monkeypatch.setattr(elements, "_BLOCK_BYTES", block)
    cube = torch.arange(210.0).view(5, 6, 7)
    views = {
        "whole": cube,
        "turned": cube.permute(2, 0, 1),
        "cut": cube[1:, ::2, 3:],
        "wide": cube[0, 0].expand(9, 7),
    }
    assert_same(entries_of(save(views)), views)
