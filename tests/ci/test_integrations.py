"""The action, the hooks and the examples, each run or checked by its own tool."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
import torch
import yaml
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
INSTALL, LINT = ACTION["runs"]["steps"]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# A new environment borrows this one's dependencies instead of downloading torch.
BORROWING = {
    "PYTHONPATH": sysconfig.get_path("purelib"),
    "PIP_NO_DEPS": "1",
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this variable inverted
}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    torch.save({"fc.weight": torch.ones(2)}, folder / "good model.pt")
    torch.save({"fc.weight": torch.tensor([1.0, torch.nan])}, folder / "bad.pt")
    return folder


@pytest.fixture
def source(tmp_path):
    """A copy of what gets installed, since pip builds inside the folder that it is given."""
    folder, cached = tmp_path / "source", shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "modinspect", folder / "modinspect", ignore=cached)
    for name in (".pre-commit-hooks.yaml", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def run(command, folder, **env):
    env = os.environ | {"PATH": PATH} | env
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, encoding="utf-8")


def commit_all(folder):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Add"]):
        run(["git", *command], folder).check_returncode()


def run_step(step, folder, runner=(), **given):
    """One step of the action, as the runner would start it."""
    inputs = {name: input["default"] for name, input in ACTION["inputs"].items()} | given
    env = {
        name: inputs[re.fullmatch(r"\$\{\{ inputs\.(\S+) }}", value)[1]]
        for name, value in step["env"].items()
    }
    env |= dict(runner, GITHUB_STEP_SUMMARY=str(folder / "summary.md"))
    return run(["bash", "-eo", "pipefail", "-c", step["run"]], folder, **env)


def test_the_action_annotates_summarises_and_fails(project):
    done = run_step(LINT, project, static="true", **{"sarif-file": "out.sarif"})
    assert done.returncode == 1, done
    assert "\n::error file=bad.pt,title=modinspect non-finite-weight::" in done.stdout
    assert "non-finite-weight" in (project / "summary.md").read_text()
    (result,) = json.loads((project / "out.sarif").read_text())["runs"][0]["results"]
    assert result["ruleId"] == "non-finite-weight"


def test_the_action_takes_quoted_names_and_imports_nothing_from_the_checkout(project):
    (project / "typer.py").write_text("raise SystemExit(9)")
    assert run_step(LINT, project, static="true", args="'good model.pt'").returncode == 0


def test_the_actions_arguments_are_not_shell_code(project):
    done = run_step(LINT, project, args="--no-such-option $(touch made); touch made")
    assert done.returncode == 2
    assert "::error title=modinspect::" in done.stdout
    assert not (project / "made").exists()
    assert not any("${{" in step["run"] for step in ACTION["runs"]["steps"])


def test_the_static_action_asks_for_every_dependency_but_torch(project, source, tmp_path):
    venv.create(tmp_path / "runner")
    runner = BORROWING | {
        "PATH": f"{tmp_path / 'runner/bin'}{os.pathsep}{PATH}",
        "GITHUB_ACTION_PATH": str(source),
        "RUNNER_TEMP": str(tmp_path),
    }
    done = run_step(INSTALL, project, runner, static="true")
    assert done.returncode == 0, done
    assert (tmp_path / "runner/bin/modinspect").exists()
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    asked = (tmp_path / "modinspect.txt").read_text().splitlines()
    assert {Requirement(r).name for r in asked} == {Requirement(r).name for r in needed} - {"torch"}
    assert run_step(INSTALL, project, runner, static="yes").returncode == 2


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_actionlint_accepts_the_workflow_and_its_use_of_the_action(tmp_path):
    example = (ROOT / "examples/ci/github-workflow.yml").read_text()
    local = example.replace("OWNER/modinspect@main", "./")
    shutil.copy(ROOT / "action.yml", tmp_path)
    (tmp_path / ".github/workflows").mkdir(parents=True)
    commit_all(tmp_path)
    for text, code in ((example, 0), (local, 0), (local.replace("static:", "statik:"), 1)):
        (tmp_path / ".github/workflows/models.yml").write_text(text)
        done = run(["actionlint"], tmp_path)
        assert done.returncode == code, done.stdout


def test_the_gitlab_job_writes_the_report_that_it_names(project):
    job = yaml.safe_load((ROOT / "examples/ci/gitlab-ci.yml").read_text())["modinspect"]
    assert run(shlex.split(job["script"][-1]), project).returncode == 1
    assert "<failure" in (project / job["artifacts"]["reports"]["junit"]).read_text()


def test_pre_commit_hooks(project, source, tmp_path):
    (project / "pyproject.toml").write_text('[tool.modinspect]\nmodels = "good model.pt"')
    commit_all(source)
    commit_all(project)
    done = run(
        [sys.executable, "-m", "pre_commit", "try-repo", source, "--all-files", "--color=never"],
        project,
        PRE_COMMIT_HOME=str(tmp_path / "cache"),
        **BORROWING,
    )
    assert re.search(r"\(model files\)\.+Failed", done.stdout), done
    assert "error[non-finite-weight] fc.weight" in done.stdout
    assert re.search(r"\(configured models\)\.+Passed", done.stdout)
