import pytest
import torch

import modinspect
from sample_models.cpp_frontend import Parent, extension, net

UNIQUE = 20 + 20 + 8  # two linear layers and a norm


def test_hierarchy_tables_and_ties():
    report = modinspect.params(net())
    assert [(module.fqn, module.type) for module in report.modules] == [
        ("", "Net"),
        ("last", "Linear"),
        ("block", "Block"),
        ("block.fc", "Linear"),
        ("block.norm", "BatchNorm1d"),
    ]
    assert (report.totals.named, report.totals.unique) == (UNIQUE + 16, UNIQUE)
    assert [(g.names, g.relation) for g in report.shared] == [(("tied", "last.weight"), "object")]


@pytest.mark.parametrize(("build", "prefix"), [(net, ""), (Parent, "inner.")])
def test_unique_state_dict(build, prefix):
    names = modinspect.unique_state_dict(build())
    assert f"{prefix}tied" in names and f"{prefix}block.norm.running_mean" in names
    assert f"{prefix}last.weight" not in names


def test_a_change_on_the_cpp_side_shows():
    model = net()
    assert modinspect.params(model).totals.unique == UNIQUE
    model.grow("extra")
    assert modinspect.params(model).totals.unique == UNIQUE + 3


@pytest.mark.parametrize("build", [net, Parent])
def test_dtype_and_shared_memory_show_with_ties_intact(build):
    model = build()
    before = modinspect.params(model)
    assert not any(row.shared_memory for row in before.tensors)
    model.double()
    model.share_memory()
    after = modinspect.params(model)
    assert {row.dtype for row in after.tensors if row.kind == "parameter"} == {"float64"}
    assert all(row.shared_memory for row in after.tensors)
    assert [group.names for group in after.shared] == [group.names for group in before.shared] != []


def test_inner_calls_are_inferred_forward_and_backward():
    report = modinspect.trace(Parent(), torch.randn(5, 3))
    inner = ["inner.block", "inner.block.fc", "inner.block.norm", "inner.last", "inner.last"]
    assert [call.fqn for call in report.calls] == ["", "first", "inner", *inner]
    assert [call.inferred for call in report.calls] == [False] * 3 + [True] * 5
    assert [call.parent for call in report.calls] == [None, 0, 0, 2, 3, 3, 2, 2]
    assert report.backward == (0, 2, 7, 6, 3, 5, 4, 1)
    assert {v.shape for call in report.calls[2:] for v in call.inputs + call.outputs} == {(5, 4)}
    assert all(row.has_grad for row in report.tensors if row.kind == "parameter")


@pytest.mark.parametrize(("build", "width"), [(net, 4), (Parent, 3)])
def test_mode_reaches_the_cpp_side_and_is_put_back(build, width):
    model, one = build(), torch.randn(1, width)
    assert modinspect.trace(model, one, mode="eval").error is None
    # BatchNorm refuses a batch of one only in train mode.
    assert "more than 1 value per channel" in modinspect.trace(model, one).error
    assert modinspect.trace(model).error is None
    assert not any(v.any() for k, v in modinspect.unique_state_dict(model).items() if "mean" in k)


def test_an_archive_from_torch_save_is_read_and_cannot_run(cli, tmp_path):
    extension().save_new(str(path := tmp_path / "net.pt"))
    assert modinspect.params(path).totals == modinspect.params(net()).totals
    result = cli("trace", path, "--all")
    assert result.code == 2 and "has no methods" in result.err and "block.fc.weight" in result.out
