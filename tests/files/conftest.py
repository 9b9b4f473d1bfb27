import pytest
import torch


@pytest.fixture
def budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda n: (tmp_path / "pyproject.toml").write_text(
        f"[tool.modinspect]\nmax-params = {n}"
    )


@pytest.fixture
def save(tmp_path):
    def write(value, name="model.pt", *, legacy=False, protocol=2):
        path = tmp_path / name
        torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
        return path

    return write
