import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty current folder, and a function that gives it a config."""
    monkeypatch.chdir(tmp_path)
    return lambda table: (tmp_path / "pyproject.toml").write_text(f"[tool.modinspect]\n{table}")


@pytest.fixture
def lint(cli, project):
    """The exit code, each finding's rule, level and subjects, and the model's whole report."""

    def run(*arguments):
        result = cli("lint", *arguments, "--format", "json")
        found = [(f["rule"], f["severity"], f["subjects"]) for f in result.model["findings"]]
        return result.code, found, result.model

    return run
