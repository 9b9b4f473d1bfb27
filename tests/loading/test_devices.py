"""Programs as a machine with a GPU saves them: the same archives, with another device named."""

import re
import zipfile

import pytest
import torch
from torch import nn

import modinspect
from modinspect.runtime.loading import torchscript
from modinspect.subject import Subject


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x) + torch.arange(4, device=x.device))


def rewritten(source, edit):
    target = source.with_stem("gpu")
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(name, old.read(name)))
    assert b"cuda" in target.read_bytes()
    return target


def as_on_a_gpu(name, record):
    if name.endswith(".json"):
        return re.sub(rb'"type": "cpu", "index": null', b'"type": "cuda", "index": 0', record)
    if name.endswith(".py"):
        return record.replace(b'torch.device("cpu")', b'torch.device("cuda:0")')
    return record


def test_an_exported_program(tmp_path):
    torch.export.save(torch.export.export(Counts(), (torch.ones(2, 4),)), tmp_path / "cpu.pt2")
    with zipfile.ZipFile(tmp_path / "cpu.pt2") as archive:
        (name,) = [name for name in archive.namelist() if "sample_inputs" in name]
        (tmp_path / "inputs.pt").write_bytes(archive.read(name))
    inputs = rewritten(
        tmp_path / "inputs.pt", lambda _, r: r.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0")
    ).read_bytes()
    path = rewritten(tmp_path / "cpu.pt2", lambda n, r: inputs if n == name else as_on_a_gpu(n, r))
    moved, original = (modinspect.trace(each, trust=True) for each in (path, tmp_path / "cpu.pt2"))
    assert moved.error is None and len(moved.shared) == 1
    assert (moved.calls, moved.backward) == (original.calls, original.backward)


def test_a_traced_archive(tmp_path):
    torch.jit.trace(Counts(), torch.ones(2, 4)).save(tmp_path / "cpu.pt")
    path = rewritten(tmp_path / "cpu.pt", as_on_a_gpu)
    report = modinspect.trace(path)
    assert report.error is None and report.calls == modinspect.trace(tmp_path / "cpu.pt").calls


def test_a_traced_archive_moves_with_its_code(tmp_path):
    """The meta device stands for the accelerator that this machine lacks."""
    torch.jit.trace(Counts(), torch.ones(2, 4)).save(tmp_path / "cpu.pt")
    subject = Subject(tmp_path / "cpu.pt")
    loaded = torchscript.load_archive(
        subject.path, subject.stored, subject.options, torch.device("meta")
    )
    assert loaded.module(torch.ones(2, 4, device="meta")).is_meta


@pytest.mark.parametrize("command", ["trace", "lint"])
def test_a_script_that_writes_a_file_needs_trust(cli, command, tmp_path):
    class Saves(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.path = nn.Linear(2, 2), str(tmp_path / "written")

        def forward(self, x):
            torch.save(x, self.path)
            return self.fc(x)

    torch.jit.script(Saves()).save(tmp_path / "m.pt")
    result = cli(command, tmp_path / "m.pt")
    assert result.code and "aten::save" in result.out + result.err
    assert not (tmp_path / "written").exists()
    assert cli("trace", tmp_path / "m.pt", "--trust").code == 0 and (tmp_path / "written").exists()
