"""Programs that reach outside the process are named, however their source spells the call."""

import os
import zipfile

import pytest
import torch
from torch import nn

from modinspect import formats
from tests.files.test_bad_input import zipped


class Saves(nn.Module):
    def forward(self, x):
        torch.save(x, "written.pt")
        return x


class Reads(nn.Module):
    def forward(self, x):
        return x + torch.from_file("secret", size=2)


class SaysSave(nn.Module):
    """As YOLO does, it keeps a list called `save`."""

    def __init__(self):
        super().__init__()
        self.save, self.layers = [1], nn.Sequential(nn.Linear(2, 2))

    def forward(self, x, mode: str = "save"):
        return self.layers(x) * len(self.save) if mode == "save" else x


def rewritten(path, suffix, old, new):
    with zipfile.ZipFile(path) as archive:
        records = [(name, archive.read(name)) for name in archive.namelist()]
    assert any(old in data for name, data in records if name.endswith(suffix))
    path.write_bytes(
        zipped([(n, d.replace(old, new) if n.endswith(suffix) else d) for n, d in records])
    )


@pytest.mark.parametrize(
    "call",
    [
        'torch.save(x, "written.pt")',
        'ops.aten.save(x, "written.pt")',
        't = ops.aten\n    t.save(x, "written.pt")',
        '(torch . # a comment\n save(x, "written.pt"))',
        'f = torch.save\n    f(x, "written.pt")',
        'getattr(torch, "sa" "ve")(x, "written.pt")',
        'getattr(torch, "\\163ave")(x, "written.pt")',
    ],
)
def test_a_save_that_torch_would_run_is_named(cli, tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    torch.jit.script(Saves()).save(path := tmp_path / "model.pt")
    rewritten(path, ".py", b'torch.save(x, "written.pt")', call.encode())
    for options in (["--static"], []):
        result = cli("lint", path, *options, "--format", "json")
        assert result.code == 1
        assert [(f["rule"], f["subjects"]) for f in result.model["findings"]] == [
            ("unsafe-pickle", ["aten::save"])
        ]
    assert not os.path.exists("written.pt")
    torch.jit.load(path)(torch.ones(2))
    assert os.path.exists("written.pt")


def test_a_member_or_a_string_called_save_is_no_operator(tmp_path):
    torch.jit.script(SaysSave()).save(tmp_path / "model.pt")
    assert formats.read_inventory(tmp_path / "model.pt").outside_operators == ()


def test_a_scripted_read_of_a_file(tmp_path):
    torch.jit.script(Reads()).save(tmp_path / "model.pt")
    assert formats.read_inventory(tmp_path / "model.pt").outside_operators == ("aten::from_file",)


@pytest.mark.parametrize(
    ("node", "named"),
    [
        (b'"target": "torch.ops.aten.relu.default"', ()),
        (b'"target": "torch.ops.aten.from_file.default"', ("aten::from_file",)),
        (b'"t\\u0061rget": "torch.ops.aten.s\\u0061ve.default"', ("aten::save",)),
        (b'"target": "torch.os.system"', ("torch.os.system",)),
        (b'"expr_str": "__import__(\'os\')"', ("__import__",)),
    ],
)
def test_an_exported_graph(tmp_path, node, named):
    path = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(2),)), path)
    rewritten(path, "model.json", b'"target": "torch.ops.aten.relu.default"', node)
    assert formats.read_inventory(path).outside_operators == named
