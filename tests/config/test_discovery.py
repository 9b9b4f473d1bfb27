from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from modinspect.errors import InspectError
from modinspect.jobs.discovery import open_subjects
from modinspect.settings.options import Options

WEIGHTS = {"weight": torch.ones(2)}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def found():
    return [subject.name for subject in open_subjects([], {})]


def test_named_targets_do_not_read_the_config():
    Path("pyproject.toml").write_text("[tool.modinspect]\nbroken")
    (subject,) = open_subjects(["a.pt"], {"seed": 1})
    assert (subject.name, subject.options) == ("a.pt", Options(seed=1))


def test_the_command_line_wins_over_a_models_table():
    Path("pyproject.toml").write_text(
        '[[tool.modinspect.models]]\ntarget = "net.py:Net"\n'
        'input = "2x4"\nseed = 3\nno-backward = true\ninit = { a = 1, b = 2 }'
    )
    (subject,) = open_subjects([], {"input": ("8x4",), "init": {"b": 5}})
    assert subject.name == "net.py:Net"
    assert subject.options == Options(input=("8x4",), seed=3, backward=False, init={"a": 1, "b": 5})


def test_model_files_are_found_by_content_and_damaged_ones_by_ending():
    torch.save(WEIGHTS, "last")
    save_file(WEIGHTS, "b.safetensors")
    Path("damaged.pt").write_text("oops")
    Path("tokens.bin").write_bytes(bytes(100))
    Path("train.py").write_text("import torch")
    assert found() == ["b.safetensors", "damaged.pt", "last"]


def test_a_hugging_face_folder_is_one_model():
    save_file(WEIGHTS, "model.safetensors")
    torch.save({"lr": 1}, "optimizer.pt")
    Path("config.json").write_text('{"model_type": "gpt2"}')
    assert found() == ["."]


def test_an_unrelated_config_json_hides_no_file():
    for name in ("a.pt", "b.pt"):
        torch.save(WEIGHTS, name)
    Path("config.json").write_text('{"lr": 0.1}')
    assert found() == ["a.pt", "b.pt"]


def test_nothing_found_is_an_error():
    with pytest.raises(InspectError, match="no model file in this folder"):
        found()
