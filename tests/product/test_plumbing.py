"""Standard output, -o and the action's arguments, as shells and other systems have them."""

import ntpath
import os
import subprocess
import sys

import pytest

from modinspect import paths
from modinspect.cli.action import split_arguments
from modinspect.cli.output import Output
from modinspect.render import Display
from tests.conftest import ROOT

PARAMS = f"{sys.executable} -m modinspect params sample_models/model.pt"


def shell(command):
    return subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "-"])
def test_standard_output_by_name_is_standard_output(tmp_path, name):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    assert shell(f"{PARAMS} -o {name} 2>> {log}").stdout == shell(PARAMS).stdout
    assert log.read_text() == "earlier\n"


def test_standard_error_by_name_adds_to_its_log(tmp_path):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    assert shell(f"{PARAMS} -o /dev/stderr 2>> {log}").returncode == 0
    assert log.read_text() == "earlier\n" + shell(PARAMS).stdout


@pytest.mark.parametrize(("redirect", "cause"), [("> /dev/full", "No space"), (">&-", "closed")])
def test_an_output_that_takes_nothing_is_a_failure(redirect, cause):
    done = shell(f"{PARAMS} {redirect}")
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_a_closed_standard_error_changes_nothing():
    assert shell(f"{PARAMS} 2>&-").stdout == shell(PARAMS).stdout


def test_the_report_never_replaces_the_baseline(cli, samples, tmp_path):
    baseline = tmp_path / "base.json"
    cli("snapshot", samples / "model.pt", "--static", "-o", baseline)
    before = baseline.read_bytes()
    result = cli("lint", samples / "model.pt", "--static", "--baseline", baseline, "-o", baseline)
    assert (result.code, baseline.read_bytes()) == (2, before)


def test_a_terminal_that_cannot_be_measured_gets_the_usual_width(tmp_path, monkeypatch, capfd):
    """Windows calls NUL a terminal, and cannot measure a duplicated descriptor."""
    import modinspect

    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setenv("NO_COLOR", "1")
    report = modinspect.params(ROOT / "sample_models/model.pt")
    with open(tmp_path / "out", "w", encoding="utf-8") as stream:
        stream.isatty = lambda: True
        Output(stdout=stream, format="text", path=None, display=Display()).show(report)
    assert (tmp_path / "out").read_text(encoding="utf-8") == f"{report}\n"


def test_a_path_on_another_drive_stays_whole(monkeypatch):
    monkeypatch.setattr(paths, "_start_folder", "C:/project")
    monkeypatch.setattr(os.path, "relpath", ntpath.relpath)
    assert paths.shown("D:/models/net.py") == "D:/models/net.py"


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (
            r"models\net.pt --baseline ci\base.json",
            [r"models\net.pt", "--baseline", r"ci\base.json"],
        ),
        (r'"my models\a#1.pt" b.pt', [r"my models\a#1.pt", "b.pt"]),
        (r"my\ model.pt", ["my model.pt"]),
    ],
)
def test_the_actions_arguments_keep_windows_paths(typed, words):
    assert split_arguments(typed) == words
