"""What several models have in common is said once."""

import json
import os
from pathlib import Path

import pytest
import torch

from modinspect.render import Display, render
from modinspect.render.ci.line_hash import line_hashes
from modinspect.report.findings import Finding
from modinspect.report.model import LintReport, ModelReport

NET = """\
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.aux = nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(x)
"""
CONFIG = '[tool.modinspect]\nmodels = ["net.py:Net", { target = "w.pt", model = "net.py:Net" }]'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(NET)


def results(*findings):
    report = LintReport(models=(ModelReport(target="net.py:Net", findings=findings),))
    return json.loads(render(report, "sarif", Display()))["runs"][0]["results"]


def fingerprints(*findings):
    return [each["partialFingerprints"]["primaryLocationLineHash"] for each in results(*findings)]


def finding(subject, **place):
    return Finding(rule="x", severity="error", subjects=(subject,), message="m", fix="", **place)


def test_clean_files_take_two_lines(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    files = [f"{i}.pt" for i in range(11)]
    for file in files:
        torch.save({"weight": torch.randn(2, 2)}, file)
    skipped, verdict = cli("lint", "--static", *files).out.splitlines()
    assert "--static runs nothing" in skipped
    assert verdict.startswith("No findings in 11 models.")
    assert cli("lint", "--static", "--all", *files).out.count("unused-parameter") == 11
    assert cli("lint", "--static", "--format", "github", *files).out.count("::notice") == 1


def test_a_fault_of_code_that_is_checked_with_its_weights_too_is_given_once(cli):
    exec(NET, space := {})
    torch.save(space["Net"]().state_dict(), "w.pt")
    Path("pyproject.toml").write_text(CONFIG)
    (annotation,) = (x for x in cli("lint", "--format", "github").out.split("\n") if "::error" in x)
    assert "::net.py:Net, w.pt: aux" in annotation
    assert len(cli("lint", "--format", "sarif").json["runs"][0]["results"]) == 1
    text = cli("lint").out
    assert text.count("error[unused-parameter]") == 1
    assert "  at net.py:7\n  7 │ self.aux = nn.Linear(4, 2)\n" in text
    assert "also in: w.pt" in text
    assert "1 error in 2 models." in text


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_line_hash_is_a_polynomial_in_what_follows(newline):
    Path("f").write_bytes(f" a{newline}\tb".encode())
    a, line_feed, b, end = 97 * 37**99, 10 * 37**98, 98 * 37**97, 65535 * 37**96
    assert line_hashes(Path("f")) == [
        f"{(a + line_feed + b + end) % 2**64:x}:1",
        f"{(b + end) * 37**2 % 2**64:x}:1",
    ]


def test_github_follows_an_alert_whose_line_moves():
    (before,) = fingerprints(finding("aux", file="net.py", line=7))
    assert before == line_hashes(Path("net.py"))[6]
    Path("net.py").write_text("import os\n\n" + NET)
    assert fingerprints(finding("aux", file="net.py", line=9)) == [before]


def test_alerts_at_one_place_are_told_apart():
    on_a_line = [finding(name, file="net.py", line=7) for name in "ab"]
    assert len(set(fingerprints(*on_a_line, finding("c"), finding("d")))) == 4


def test_a_file_on_another_drive_is_not_the_repositorys(tmp_path, monkeypatch):
    relpath = os.path.relpath

    def as_on_windows(path, start):
        if Path(path).name == "library.py":
            raise ValueError("path is on mount 'D:', start on mount 'C:'")
        return relpath(path, start)

    monkeypatch.setattr(os.path, "relpath", as_on_windows)
    Path("library.py").touch()
    (result,) = results(finding("aux", file="library.py", line=1))
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "net.py"
