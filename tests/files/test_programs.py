"""TorchScript archives and .pt2 files."""

import zipfile

import pytest
import torch
from torch import nn

from modinspect import formats
from tests.files.models import Tied
from tests.files.oracle import assert_same, entries_of, groups_of, report_on

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.tensor([1, 2])
TIE = frozenset(["emb.weight", "head.weight"])


@pytest.mark.parametrize("compile", [torch.jit.script, lambda model: torch.jit.trace(model, IDS)])
def test_torchscript_equals_the_loaded_module(tmp_path, compile):
    path = tmp_path / "model.pt"
    compile(Tied().eval()).save(path)
    loaded, report = torch.jit.load(path), report_on(path)
    state = {name: entry for name, entry in entries_of(path).items() if entry.kind != "constant"}
    assert formats.identify(path) == "torchscript"
    assert_same(state, loaded.state_dict())
    assert (report.totals.named, report.totals.unique, report.totals.buffers) == (240, 208, 12)
    assert groups_of(report) == {(TIE, "object")}
    assert (state["emb.weight"].trainable, state["head.bias"].trainable) == (True, False)
    assert [(module.fqn, module.type) for module in report.modules] == [
        (fqn, module.original_name) for fqn, module in loaded.named_modules()
    ]
    assert not [
        name
        for name in formats.read_inventory(path).pickle_globals
        if not name.startswith(("torch.", "collections."))
    ]


def test_a_frozen_module_has_only_constants(tmp_path):
    torch.jit.freeze(torch.jit.script(nn.Linear(3, 2).eval())).save(tmp_path / "frozen.pt")
    report = report_on(tmp_path / "frozen.pt")
    assert [(row.kind, row.numel) for row in report.tensors] == [("constant", 6), ("constant", 2)]
    assert (report.totals.unique, report.totals.bytes) == (0, 32)
    assert "frozen" in report.notes[0]


def test_an_archive_without_methods_as_cpp_saves_it(tmp_path):
    holder = nn.Module()
    holder.fc = nn.Module()
    holder.fc.weight, holder.fc.count = nn.Parameter(torch.ones(2, 3)), nn.Buffer(torch.ones(4))
    torch.jit.script(holder).save(tmp_path / "net.pt")
    rows = report_on(tmp_path / "net.pt").tensors
    assert [(row.name, row.kind) for row in rows] == [
        ("fc.weight", "parameter"),
        ("fc.count", "buffer"),
    ]


def test_pt2_equals_the_loaded_program(tmp_path):
    model, path = Tied().eval(), tmp_path / "model.pt2"
    model.register_buffer("steps", torch.arange(6)[3:], persistent=False)
    torch.export.save(torch.export.export(model, (IDS,)), path)
    program, report, entries = torch.export.load(path), report_on(path), entries_of(path)
    assert formats.identify(path) == "pt2"
    assert_same(entries, program.state_dict | program.constants)
    assert (report.totals.named, report.totals.unique, report.totals.buffers) == (240, 208, 12)
    assert (TIE, "view") in groups_of(report)
    assert (entries["plain"].kind, entries["head.bias"].trainable) == ("constant", False)
    types = {module.fqn: module.type for module in report.modules}
    assert (types[""], types["blocks.0"], types["head"]) == ("Tied", "BatchNorm1d", "Linear")
    assert (
        "torch.LongStorage" in formats.read_inventory(path).pickle_globals
    )  # from its sample inputs


def test_pt2_with_a_pickled_weight(tmp_path):
    from torch.testing._internal.two_tensor import TwoTensor

    model = nn.Linear(2, 3, bias=False)
    model.weight = nn.Parameter(TwoTensor(torch.ones(3, 2), torch.ones(3, 2)))
    torch.export.save(torch.export.export(model, (torch.ones(2),)), tmp_path / "model.pt2")
    (row,) = report_on(tmp_path / "model.pt2").tensors
    assert (row.kind, row.layout, row.numel, row.bytes) == ("parameter", "TwoTensor", 6, 48)
    assert (
        f"{TwoTensor.__module__}.TwoTensor"
        in formats.read_inventory(tmp_path / "model.pt2").pickle_globals
    )


def test_pt2_with_its_weights_in_one_state_dict_as_older_torch_saved_them(tmp_path, save):
    model, path = nn.BatchNorm1d(3).eval(), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(model, (torch.ones(2, 3),)), path)
    state = dict(model.state_dict(keep_vars=True), weight=nn.Parameter(torch.arange(3.0)))
    with zipfile.ZipFile(path, "a") as archive:
        archive.write(save(state), "model/data/weights/model.pt")
    assert_same(entries_of(path), torch.export.load(path).state_dict)
    assert (report_on(path).totals.unique, report_on(path).totals.buffers) == (6, 7)
