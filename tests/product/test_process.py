"""The program as a process among others: odd paths and locales, pipes, signals, shells."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

PROGRAM = Path(sysconfig.get_path("scripts")) / "modinspect"
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.mark.parametrize("env", [{}, ASCII], ids=["utf-8", "ascii"])
def test_spaces_and_accents_in_a_read_only_folder(process, samples, tmp_path, env):
    (folder := tmp_path / "mes modèles").mkdir()
    shutil.copy(samples / "model.pt", folder / "réseau 1.pt")
    folder.chmod(0o555)
    traced = process("trace", "--format", "json", cwd=folder, env=env)
    assert (traced.code, traced.model["target"]) == (0, "réseau 1.pt")
    listed = process("params", "--dedupe", cwd=folder, env=env)
    assert listed.code == 0 and "réseau 1.pt" in listed.out and "\x1b" not in listed.out
    assert os.listdir(folder) == ["réseau 1.pt"]


def test_the_same_bytes_on_every_run(process):
    arguments = "trace", "sample_models/tiny_lm.py:build", "--cost", "--format", "json"
    first, second = (process(*arguments, env={"PYTHONHASHSEED": seed}) for seed in "12")
    assert first.out == second.out and first.code == 0


def test_what_native_code_prints_goes_to_standard_error(process, tmp_path):
    source = "import os, torch\nos.write(1, b'native')\nnet = torch.nn.Linear(2, 2)"
    (tmp_path / "loud.py").write_text(source)
    result = process("trace", "loud.py:net", "--format", "json", cwd=tmp_path)
    assert result.model["error"] is None and result.err == "native"


def test_a_closed_pipe_is_quiet(samples):
    reader, writer = os.pipe()
    os.close(reader)
    command = [PROGRAM, "params", samples / "model.pt"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_ctrl_c_leaves_the_old_output_file(tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('ready', flush=True)\ntime.sleep(60)")
    (tmp_path / "report.json").write_text(old := '{"schema": 1, "models": []}')
    command = [PROGRAM, "trace", "slow.py:net", "-o", "report.json"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as running:
        assert running.stderr.readline() == "ready\n"
        running.send_signal(signal.SIGINT)
        assert "Traceback" not in running.stderr.read()
    assert running.returncode == 130
    assert sorted(os.listdir(tmp_path)) == ["report.json", "slow.py"]
    assert (tmp_path / "report.json").read_text() == old


@pytest.mark.parametrize("command", ["trace", "params", "lint", "snapshot", "graph"])
def test_output_never_overwrites_the_model(cli, samples, tmp_path, command):
    model = Path(shutil.copy(samples / "model.pt", tmp_path))
    (tmp_path / "link.json").symlink_to(model)
    for output in (model, tmp_path / "link.json"):
        result = cli(command, model, "-o", output)
        assert result.code == 2 and "would overwrite" in result.err
    assert model.read_bytes() == (samples / "model.pt").read_bytes()


def test_an_output_that_cannot_be_written(cli, samples, tmp_path):
    result = cli("params", samples / "model.pt", "-o", tmp_path / "no" / "such.txt")
    assert result.code == 2 and "Cannot write" in result.err


@pytest.mark.parametrize(("typed", "offered"), [("tr", "trace"), ("params --ded", "--dedupe")])
def test_shell_completion(typed, offered):
    env = {"_MODINSPECT_COMPLETE": "complete_bash", "COMP_WORDS": f"modinspect {typed}"}
    env["COMP_CWORD"] = str(len(typed.split()))
    assert subprocess.check_output([PROGRAM], env=os.environ | env, text=True).split() == [offered]


def test_a_torch_that_lacks_a_private_name_gets_a_plain_message(samples):
    script = (
        "import torch, modinspect.cli; del torch._C._current_autograd_node; modinspect.cli.main()"
    )
    command = [sys.executable, "-c", script, "trace", samples / "model.pt"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "has no torch._C._current_autograd_node" in done.stderr
