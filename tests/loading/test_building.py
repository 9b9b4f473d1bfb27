"""Building a model as its repository does: configs, stored arguments, and the --init that fits."""

import argparse
import pickle
import shlex
import sys

import pytest
import torch
from torch import nn

import modinspect
from modinspect.runtime.loading import load
from modinspect.subject import Subject

SOURCE = """
from __future__ import annotations
import argparse
from dataclasses import dataclass, field
from torch import nn

@dataclass
class HeadConfig:
    classes: int = 3

@dataclass(frozen=True)
class NetConfig:
    depth: int = 2
    width: int = 12
    heads: int = 3
    head: HeadConfig = field(default_factory=HeadConfig)

def layers(depth, width, classes=3):
    body = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
    return body, nn.Linear(width, classes)

class Net(nn.Sequential):
    def __init__(self, config):
        assert config.width % config.heads == 0
        super().__init__(*layers(config.depth, config.width, config.head.classes))

class Annotated(Net):
    def __init__(self, shape: NetConfig | None = None):
        super().__init__(shape or NetConfig())

def with_default(config=NetConfig(width=6)): return Net(config)
def from_namespace(args: argparse.Namespace): return nn.Sequential(*layers(args.depth, args.width))
def from_dict(sizes: dict[str, int]): return nn.Sequential(*layers(**sizes))
def plain(depth=2, width=12, classes=3, device="cpu"):
    return nn.Sequential(*layers(depth, width, classes)).to(device)
"""
UNTYPED = """
from torch import nn
def net(opt): return nn.Linear(opt.model.width, opt["classes"])
"""


def size(depth, width, classes=3):
    return depth * (width + 1) * width + (width + 1) * classes


def weights(depth, width, classes=3):
    body = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
    return nn.Sequential(body, nn.Linear(width, classes)).state_dict()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "built.py").write_text(SOURCE)
    (tmp_path / "untyped.py").write_text(UNTYPED)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("target", "init", "expected"),
    [
        ("built.py:Net", [], size(2, 12)),
        ("built.py:Net", ["config.depth=1", "config.head.classes=5"], size(1, 12, 5)),
        ("built.py:Net", ["config={'depth': 1}", "config.width=9"], size(1, 9)),
        ("built.py:Annotated", ["shape.width=9"], size(2, 9)),
        ("built.py:with_default", ["config.depth=3"], size(3, 6)),
        ("built.py:from_namespace", ["args.depth=1", "args.width=4"], size(1, 4)),
        ("built.py:from_dict", ["sizes.depth=1", "sizes.width=4"], size(1, 4)),
        ("untyped.py:net", ["opt.model.width=4", "opt.classes=2"], 10),
    ],
)
def test_init_reaches_the_fields_of_an_argument(cli, target, init, expected):
    result = cli("trace", target, *(f"--init={each}" for each in init), "--format=json")
    assert (result.code, result.model["totals"]["unique"]) == (0, expected)


@pytest.mark.parametrize(
    ("target", "init", "cause"),
    [
        ("built.py:Net", "config.dept=1", "Did you mean depth?"),
        ("built.py:from_namespace", "args.depth=1", "--init args.width=VALUE"),
        ("built.py:Net", "depth=1", "--init config.NAME=VALUE"),
        ("transformers:GPT2Model", "config.n_layers=1", "Did you mean n_layer?"),
    ],
)
def test_a_wrong_field_is_named(cli, target, init, cause):
    result = cli("trace", target, "--init", init)
    assert result.code == 2 and cause in result.err


@pytest.mark.parametrize(
    ("model", "section", "settings"),
    [
        ("Net", "model_args", {"depth": 1, "width": 6, "lr": 0.1}),
        ("plain", "hyper_parameters", {"depth": 1, "width": 6}),
        ("plain", "args", argparse.Namespace(depth=1, width=6, lr=0.1, device="cuda:7")),
        ("plain", "config", {"model": {"depth": 1, "width": 6}, "epochs": 3}),
        ("from_namespace", "args", argparse.Namespace(depth=1, width=6)),
    ],
)
def test_the_checkpoints_own_arguments_build_the_model(model, section, settings):
    torch.save({"model": weights(1, 6), section: settings}, "ck.pt")
    report = modinspect.trace("ck.pt", model=f"built.py:{model}")
    assert (report.error, report.totals.unique) == (None, size(1, 6))
    assert any(section in note and "width=6" in note for note in report.notes)


def test_init_wins_over_stored_arguments_and_a_namesake_does_no_harm():
    torch.save({"model": weights(2, 12), "args": {"width": 224}}, "namesake.pt")
    assert modinspect.trace("namesake.pt", model="built.py:plain").error is None
    torch.save({"model": weights(1, 6), "args": {"width": 6, "depth": 9}}, "ck.pt")
    assert modinspect.trace("ck.pt", model="built.py:plain", init={"depth": 1}).error is None


@pytest.mark.parametrize("model", ["plain", "Net"])
@pytest.mark.parametrize(
    ("shape", "prefix"), [((4, 6, 3), ""), ((1, 15, 3), ""), ((4, 6, 3), "_orig_mod.model.")]
)
def test_the_suggested_init_mends_the_shapes(cli, model, shape, prefix):
    torch.save({prefix + name: tensor for name, tensor in weights(*shape).items()}, "w.pt")
    command = "trace", "w.pt", "--model", f"built.py:{model}"
    failed = cli(*command)
    (line,) = [line for line in failed.err.splitlines() if "fits with" in line]
    suggested = shlex.split(line.partition("fits with")[2].removesuffix("."))
    assert (failed.code, cli(*command, *suggested).code) == (2, 0)


OPEN_CONFIG = """
from torch import nn

class NetConfig:
    def __init__(self, classes, **others):
        vars(self).update(others, classes=classes)

def net(config): return nn.Linear(config.width, config.classes)
"""
DEFAULT_CONFIG = """
from types import SimpleNamespace
from torch import nn

class Net(nn.Linear):
    @staticmethod
    def get_default_config(): return SimpleNamespace(width=None, classes=3)

    def __init__(self, config):
        assert config.width > 1
        super().__init__(config.width, config.classes)

def switched(bias=True): return nn.Linear(2, 3, bias)
"""


def test_a_config_that_keeps_any_keyword_takes_those_that_the_code_reads(project):
    (project / "kept.py").write_text(OPEN_CONFIG)
    init = {"config.classes": 3, "config.width": 5}
    assert modinspect.params("kept.py:net", init=init).totals.unique == 18
    with pytest.raises(modinspect.InspectError, match="Did you mean width"):
        modinspect.params("kept.py:net", init=init | {"config.widht": 5})


def test_fields_go_into_the_default_config_that_a_class_offers(project):
    (project / "offered.py").write_text(DEFAULT_CONFIG)
    assert modinspect.params("offered.py:Net", init={"config.width": 5}).totals.unique == 18
    with pytest.raises(modinspect.InspectError, match=r"assert config\.width > 1"):
        modinspect.params("offered.py:Net", init={"config.width": 1})
    with pytest.raises(modinspect.InspectError, match="value in its place"):
        modinspect.params("offered.py:Net", init={"config.width": "VALUE"})


def test_a_switch_is_suggested(project):
    (project / "offered.py").write_text(DEFAULT_CONFIG)
    torch.save(nn.Linear(2, 3, bias=False).state_dict(), "w.pt")
    error = modinspect.trace("w.pt", model="offered.py:switched").error
    assert "fits with --init bias=False" in error


WRAPPER = """
import lightning
from torch import nn

class Wrapper(lightning.LightningModule):
    def __init__(self, net, rate):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch["features"]), batch["label"])
        self.log("loss", loss)
        return loss
"""


def test_layers_in_lightnings_hyper_parameters_need_trust(project):
    (project / "wrapper.py").write_text(WRAPPER)
    net = nn.Linear(5, 3)
    stored = {
        "state_dict": net.state_dict(prefix="net."),
        "hyper_parameters": {"net": net, "rate": 1},
    }
    torch.save(stored, "last.ckpt")
    how = {"model": "wrapper.py:Wrapper", "method": "training_step"}
    with pytest.raises(modinspect.InspectError, match=r"(?s)needs net.*--trust"):
        modinspect.trace("last.ckpt", **how)
    report = modinspect.trace("last.ckpt", trust=True, **how)
    assert (report.error, [call.fqn for call in report.calls]) == (None, ["", "net"])
    assert "batch.features=2x5" in report.run.guess and report.backward


def test_a_module_whose_location_is_a_path(project):
    source = """
import importlib.machinery, importlib.util, pathlib, sys, torch
spec = importlib.machinery.ModuleSpec("made_by_a_finder", None, is_package=True)
spec.submodule_search_locations.append(pathlib.Path("made_by_a_finder").absolute())
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
net = torch.nn.Linear(2, 1)
"""
    (project / "finder.py").write_text(source)
    assert modinspect.params("finder.py:net").totals.unique == 3


def test_a_width_that_needs_other_heads():
    torch.save(weights(2, 8), "w.pt")
    error = modinspect.trace("w.pt", model="built.py:Net").error
    assert "--init config.width=8. Set config.heads too" in error


def test_no_init_is_suggested_for_another_architecture():
    torch.save(nn.Sequential(nn.Conv2d(3, 3, 1), nn.Linear(5, 3)).state_dict(), "w.pt")
    assert "fits with" not in modinspect.trace("w.pt", model="built.py:plain").error


LAZY = """
import argparse, pickle, sys
from torch import nn
sys.path.append("/nowhere")

class Lazy(nn.Linear):
    def __init__(self):
        argparse.ArgumentParser().parse_args()
        super().__init__(3, WIDTH)

    def forward(self, x):
        import lazy_helper
        pickle.dumps(type(self))
        return super().forward(x) * lazy_helper.SCALE
"""


def test_loading_leaves_the_importer_as_it_was(project, monkeypatch):
    (folder := project / "code").mkdir()
    (folder / "lazy_net.py").write_text(f"WIDTH = 2{LAZY}")
    (folder / "lazy_helper.py").write_text("SCALE = 2")
    monkeypatch.setattr(sys, "argv", ["tool", "--ours"])
    path = list(sys.path)
    report = modinspect.trace("code/lazy_net.py:Lazy")
    assert (report.error, report.modules[0].file) == (None, "code/lazy_net.py")
    assert modinspect.lint("code/lazy_net.py:Lazy").error is None
    assert (sys.path, sys.argv) == (path, ["tool", "--ours"])
    assert sys.modules.keys().isdisjoint(("lazy_net", "lazy_helper"))

    (folder / "lazy_net.py").write_text(f"WIDTH = 10{LAZY}")
    assert modinspect.trace("code/lazy_net.py:Lazy").totals.unique == 40


def test_the_callers_module_of_the_same_name_comes_back(project, monkeypatch):
    for folder, width in (("caller", 1), ("target", 5)):
        (project / folder).mkdir()
        (project / folder / "own_sizes.py").write_text(f"WIDTH = {width}\nclass Mark: pass")
    source = "import own_sizes, torch\ndef net(): return torch.nn.Linear(own_sizes.WIDTH, 1)"
    (project / "target" / "net.py").write_text(source)
    monkeypatch.syspath_prepend(project / "caller")
    monkeypatch.setitem(sys.modules, "own_sizes", None)
    del sys.modules["own_sizes"]
    import own_sizes

    assert load(Subject("target/net.py:net")).module.in_features == 5
    assert pickle.loads(pickle.dumps(own_sizes.Mark)) is own_sizes.Mark
