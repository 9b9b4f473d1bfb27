import sys

import pytest

NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width, act="relu", bias=True):
        super().__init__()
        self.fc = nn.Linear(3, width, bias=bias)
        self.act = {"relu": nn.ReLU, "tanh": nn.Tanh}[act]()

    def forward(self, x):
        print("chatter")
        return self.act(self.fc(x))

instance = Net(2)
def with_tensor(): return Net(2), torch.ones(7, 3)
def with_tuple(): return Net(2), (torch.ones(7, 3),)
def with_dict(): return Net(2), {"x": torch.ones(7, 3)}
def nothing(): pass
def broken(): return 1 / 0
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(NET)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize("spec", ["net.py:Net", "net:Net", "./net.py::Net", "net.py:Net()"])
def test_a_class_with_arguments(cli, spec):
    init = "--init", "width=5", "--init", "act=tanh", "--init", "bias=false"
    result = cli("trace", spec, *init, "--format", "json")
    assert [call["type"] for call in result.model["calls"]] == ["Net", "Linear", "Tanh"]
    assert (result.code, result.model["totals"]["unique"]) == (0, 15)
    assert "chatter" in result.err


@pytest.mark.parametrize("name", ["with_tensor", "with_tuple", "with_dict"])
def test_a_function_brings_its_inputs(cli, name):
    (value,) = cli("trace", f"net.py:{name}", "--format", "json").model["calls"][0]["inputs"]
    assert value["shape"] == [7, 3]
    given = cli("trace", f"net.py:{name}", "--input", "1x3", "--format", "json")
    assert given.model["calls"][0]["inputs"][0]["shape"] == [1, 3]


def test_a_file_in_a_package_with_relative_imports(cli, project):
    (package := project / "src" / "pkg").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "parts.py").write_text(NET)
    (package / "model.py").write_text("from .parts import instance")
    assert cli("trace", "src/pkg/model.py:instance").code == 0


def test_namesakes_in_two_folders_stay_apart(cli, project):
    for folder, width in (("a", 1), ("b", 2)):
        (project / folder).mkdir()
        (project / folder / "sizes.py").write_text(f"WIDTH = {width}")
        source = "import sizes, torch\nnet = torch.nn.Linear(sizes.WIDTH, 1, bias=False)"
        (project / folder / "model.py").write_text(source)
    models = cli("params", "a/model.py:net", "b/model.py:net", "--format", "json").json["models"]
    assert [model["totals"]["unique"] for model in models] == [1, 2]


def test_two_checkouts_of_one_package_stay_apart(cli, project):
    for checkout, width in (("old", 1), ("new", 2)):
        (package := project / checkout / "nets").mkdir(parents=True)
        (package / "__init__.py").write_text(f"WIDTH = {width}")
        source = "import torch\nfrom . import WIDTH\nnet = torch.nn.Linear(WIDTH, 1)"
        (package / "model.py").write_text(source)
    result = cli("diff", "old/nets/model.py:net", "new/nets/model.py:net", "--format", "json")
    assert [change["kind"] for change in result.json["changes"]] == ["shape"]


def test_a_script_that_parses_arguments_does_not_see_ours(cli, project, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["modinspect", "trace", "train.py:instance"])
    (project / "train.py").write_text(
        NET + "import argparse; argparse.ArgumentParser().parse_args()"
    )
    assert cli("trace", "train.py:instance").code == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.pt"], "missing.pt: no such file"),
        (["missing.py:Net"], "missing.py: no such file"),
        (["net.py"], "net.py:NAME"),
        (["net.py:Nett"], "Did you mean Net?"),
        (["net.py:Net"], "missing a required argument: 'width'"),
        (["net.py:nothing"], "gave NoneType"),
        (["net.py:broken"], "net.py:20: ZeroDivisionError"),
        (["no_such_package.models:Net"], "No module named 'no_such_package'"),
        (["net.py:instance", "--init", "width"], "NAME=VALUE"),
        (["net.py:instance", "--mode", "test"], "train, eval"),
        (["net.py:instance", "--method", "encode"], "has no method encode"),
        (["net.py:instance", "--device", "banana"], "is no device"),
        (["net.py:instance", "--device", "cuda:99"], "not available"),
        (["net.py:instance", "--input-file", "none.pt"], "no such file"),
        (["net.py:instance", "-o", "net.py"], "would overwrite"),
    ],
)
def test_a_mistake_gets_a_short_message(cli, arguments, cause):
    result = cli("trace", *arguments)
    assert (result.code, result.out) == (2, "")
    assert cause in result.err and result.err.count("\n") <= 3 and "Traceback" not in result.err


def test_verbose_adds_the_traceback(cli):
    assert "Traceback" in cli("trace", "net.py:broken", "--verbose").err


def test_a_failing_forward_prints_the_tree_so_far(cli):
    result = cli("trace", "net.py:instance", "--input", "2x9")
    assert result.code == 2 and "Net.fc" in result.out and "2×9" in result.out
    assert "Net.fc failed: RuntimeError: " in result.err and "mat1 and mat2" in result.err


def test_a_model_that_calls_exit_is_a_failure_not_a_pass(cli, project):
    (project / "quits.py").write_text(NET.replace('print("chatter")', "raise SystemExit(0)"))
    assert cli("trace", "quits.py:with_tensor").code == 2


def test_weights_too_large_for_memory(cli):
    huge = "torch.nn:Linear", "--init", "in_features=2000000", "--init", "out_features=2000000"
    result = cli("trace", *huge)
    assert result.code == 2 and "--fake" in result.err
    assert (
        cli("trace", *huge, "--fake", "--format=json").model["totals"]["unique"]
        == 4_000_002_000_000
    )


def test_fake_with_a_constructor_that_reads_values_and_a_branch_on_values(cli, project):
    source = """
import torch
from torch import nn

class Gate(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x

def tied():
    rates = torch.linspace(0, 0.1, 2).tolist()
    model = nn.Sequential(nn.Embedding(9, 4), nn.Dropout(rates[1]), nn.Linear(4, 9, bias=False))
    model[2].weight = model[0].weight
    return model

def gated():
    return nn.Sequential(nn.Linear(4, 4), Gate(4, 4))
"""
    (project / "values.py").write_text(source)
    model = cli("trace", "values.py:tied", "--fake", "--format=json").model
    assert (model["totals"]["named"], model["totals"]["unique"], model["backward"][1]) == (
        72,
        36,
        3,
    )
    result = cli("trace", "values.py:gated", "--fake")
    assert result.code == 2 and "Sequential.1 failed: it depends on a tensor's values" in result.err
