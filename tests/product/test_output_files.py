"""What `-o` may replace, and what it leaves behind."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from modinspect.render import RENDERERS


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(torch.nn.Linear(2, 2).state_dict(), "model.pt")


@pytest.mark.parametrize("command", [["params"], ["lint", "--static"], ["snapshot"]])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("best.ckpt", None),
        ("epoch_3", None),
        ("net.py", "import torch"),
        ("train", "#!/bin/sh"),
        ("pyproject.toml", "[project]"),
        ("hparams.yaml", "lr: 1"),
        ("params.json", '{"dim": 4096}'),
        ("README.md", "# Ours"),
        ("notes.md", "# Ideas\n\n1 error in 1 model."),
        ("notes", "It said:\n```\nNo findings in 1 model.\n```"),
        ("todo.txt", "Fix the error in 2 models."),
        ("losses.csv", "step,loss\n1,2.3"),
        ("labels.json", '["cat", "dog"]'),
        ("profile.json", '{"schemaVersion": 1, "traceEvents": []}'),
        ("results.json", '{"schema": 2, "accuracy": 0.9}'),
        ("index.html", "<!doctype html><title>Home</title>"),
    ],
)
def test_a_model_a_config_or_source_is_never_replaced(cli, command, name, text):
    before = text.encode() if text else Path("model.pt").read_bytes()
    Path(name).write_bytes(before)
    result = cli(*command, "model.pt", "-o", name)
    assert result.code == 2 and "would overwrite" in result.err
    assert Path(name).read_bytes() == before


def test_only_a_snapshot_replaces_a_snapshot(cli):
    assert [cli("snapshot", "model.pt", "-o", "base.json").code for _ in "12"] == [0, 0]
    assert "is a snapshot" in cli("params", "model.pt", "-o", "base.json").err


@pytest.mark.parametrize(
    ("command", "name", "start"),
    [
        ("params", "out.JSON", '{\n  "schema"'),
        ("params", "out.html", "<!"),
        ("params", "out.csv", "target,"),
        ("params", "out.txt", "model.pt"),
        ("lint", "out.sarif.json", '{\n  "$schema"'),
        ("lint", "out.xml", "<?xml"),
    ],
)
def test_the_ending_picks_the_format_and_the_mode_is_kept(cli, monkeypatch, command, name, start):
    monkeypatch.setenv("HOME", os.getcwd())
    assert cli(command, "model.pt", f"--output=~/{name}").code == 0
    os.chmod(name, 0o660)
    assert cli(command, "model.pt", "-o", name).code == 0
    assert Path(name).read_text().startswith(start) and os.stat(name).st_mode & 0o777 == 0o660


@pytest.mark.parametrize(
    "command",
    ["trace", "params", "lint", "graph", "diff model.pt", "diff --outputs --as float64"],
)
def test_a_report_in_any_format_is_replaced(cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "30")
    torch.save(torch.nn.Sequential(torch.nn.Linear(2, 2)), "net.pt")
    for format in RENDERERS[command.split()[0]]:
        written = cli(*command.split(), "net.pt", "--format", format, "-o", "out")
        assert written.code < 2, written.err
        assert cli("rule", "-o", "out").code == 0


def test_an_ending_that_cannot_be_followed(cli):
    assert "no junit format" in cli("params", "model.pt", "-o", "out.xml").err
    assert cli("params", "model.pt", "-o", "out.xml", "--format", "json").err == ""
    assert json.loads(Path("out.xml").read_text())["models"]


def test_our_own_source_is_replaced(cli, samples):
    assert [cli("graph", samples / "model.pt", "-o", "graph.py").code for _ in "12"] == [0, 0]


def test_convert_replaces_only_by_force(cli):
    save_file({"w": torch.ones(1)}, "mlx.safetensors", {"format": "mlx"})
    Path("out.safetensors").touch(0o600)
    arguments = "convert", "mlx.safetensors", "-o", "out.safetensors"
    assert "--force" in cli(*arguments).err and not os.path.getsize("out.safetensors")
    assert cli(*arguments, "--force").code == 0
    assert os.stat("out.safetensors").st_mode & 0o777 == 0o600
    assert safe_open("out.safetensors", "pt").metadata() == {"format": "mlx"}


INTERRUPTED = """
import os, sys
from pathlib import Path
from modinspect.jobs.writing import draft_for, whole_file
if sys.argv[2] == "named":
    vars(os).pop("O_TMPFILE", None)
with draft_for(Path("model.pt")) as draft, whole_file(Path("model.pt"), draft) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), int(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("number", "draft"),
    [(signal.SIGTERM, "named"), (signal.SIGUSR1, "named")]
    + [(signal.SIGKILL, "unnamed")] * (sys.platform == "linux"),
)
def test_no_partial_file_outlives_a_signal(number, draft):
    before = Path("model.pt").read_bytes()
    assert subprocess.call([sys.executable, "-c", INTERRUPTED, str(int(number)), draft]) == -number
    assert os.listdir() == ["model.pt"] and Path("model.pt").read_bytes() == before
