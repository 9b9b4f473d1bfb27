import argparse
import os
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.nn.utils import parametrizations, prune

import modinspect
from modinspect.runtime.loading import load
from modinspect.subject import Subject
from sample_models import save
from sample_models.tiny_lm import TinyLM

MODEL = "sample_models.tiny_lm:TinyLM"


class RunsACommand:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.system, (f"touch {self.marker}",)


def prefixed(prefix):
    return lambda model, path: torch.save(
        {prefix + k: v for k, v in model.state_dict().items()}, path
    )


def training_checkpoint(model, path):
    optimizer = torch.optim.Adam(model.parameters()).state_dict()
    extras = {"epoch": 3, "args": argparse.Namespace(lr=0.1), "optimizer": optimizer}
    torch.save({"model_state_dict": model.state_dict(), **extras}, path)


def compiled_layer(model, path):
    state = model.state_dict()
    torch.save({k.replace("layers.1.", "layers.1._orig_mod."): v for k, v in state.items()}, path)


SAVERS = {
    "state dict": prefixed(""),
    "data parallel": prefixed("module."),
    "compiled and parallel": prefixed("_orig_mod.module."),
    "inside a lightning module": prefixed("model."),
    "the second of two models": lambda model, path: torch.save(
        {"critic": nn.Linear(2, 2).state_dict(), "actor": model.state_dict()}, path
    ),
    "compiled layer": compiled_layer,
    "training checkpoint": training_checkpoint,
    "old format": lambda m, p: torch.save(m.state_dict(), p, _use_new_zipfile_serialization=False),
    "safetensors without the alias": lambda model, path: save_model(model, str(path)),
    "whole module": torch.save,
    "torchscript": lambda model, path: torch.jit.save(torch.jit.script(model), path),
}


@pytest.mark.parametrize("how", SAVERS)
def test_weights_go_into_the_model_with_ties_kept(how, tmp_path):
    model, path = TinyLM(), tmp_path / "weights"
    SAVERS[how](model, path)
    loaded = load(Subject(path, {"model": MODEL, "seed": 99}))
    torch.testing.assert_close(loaded.module.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.module.head.weight is loaded.module.embed.weight
    assert not (loaded.mismatch.missing or loaded.mismatch.unexpected or loaded.mismatch.conflicts)
    assert modinspect.trace(path, model=MODEL).backward


def test_a_mismatch_is_explained(cli, tmp_path):
    state = {
        k.replace("extras.mix", "blend"): v for k, v in TinyLM(vocabulary=60).state_dict().items()
    }
    torch.save(state, tmp_path / "w.pt")
    result = cli("trace", tmp_path / "w.pt", "--model", MODEL)
    assert result.code == 2
    assert "Missing from the file: extras.mix.weight, extras.mix.bias" in result.err
    assert "embed.weight (60x8 in the file, 50x8 in the model)" in result.err
    assert "blend.* in the file to extras.mix.* in the model" in result.err


def test_lint_reports_the_prefix_that_a_trace_looks_under(tmp_path):
    prefixed("model.")(TinyLM(), tmp_path / "w.pt")
    (finding,) = modinspect.lint(tmp_path / "w.pt", model=MODEL).findings
    assert finding.rule == "checkpoint-mismatch" and "model.*" in finding.message


def test_a_whole_ema_does_not_hide_a_damaged_model(tmp_path):
    whole = TinyLM().state_dict()
    damaged = {name: tensor for name, tensor in whole.items() if name != "extras.mix.bias"}
    torch.save({"model": damaged, "ema": whole}, tmp_path / "w.pt")
    assert "extras.mix.bias" in modinspect.trace(tmp_path / "w.pt", model=MODEL).error


def test_weights_with_no_code(cli, tmp_path):
    training_checkpoint(TinyLM(), tmp_path / "w.pt")
    result = cli("trace", tmp_path / "w.pt")
    assert result.code == 2 and "nothing ran" in result.err and "--model" in result.err
    assert "1,360" in result.out


def stock_models():
    pruned = nn.Linear(4, 4)
    prune.l1_unstructured(pruned, "weight", 0.5)
    yield nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU())
    yield nn.Transformer(8, 2, 1, 1, 8, batch_first=True)
    yield nn.TransformerEncoderLayer(8, 2, 8, activation="gelu")
    yield nn.TransformerEncoderLayer(8, 2, 8, activation=torch.tanh)
    yield nn.Sequential(pruned, nn.utils.spectral_norm(nn.Linear(4, 4)), nn.LazyLinear(2))
    yield nn.DataParallel(nn.LSTM(3, 3))


@pytest.mark.parametrize("model", [*stock_models()], ids=lambda model: type(model).__name__)
@pytest.mark.parametrize(
    "how", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}]
)
def test_pickled_stock_modules_need_no_trust(model, how, tmp_path):
    torch.save({"model": model, "epoch": 1}, tmp_path / "m.pt", **how)
    report = modinspect.trace(tmp_path / "m.pt")
    assert report.error is None and report.backward


def test_a_parametrized_module_loads_from_its_state_dict(tmp_path):
    source = "from torch import nn\nnet = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))"
    (tmp_path / "normed.py").write_text(source)
    torch.save(parametrizations.weight_norm(nn.Linear(4, 4)).state_dict(), tmp_path / "w.pt")
    assert modinspect.trace(tmp_path / "w.pt", model=f"{tmp_path}/normed.py:net").error is None


@pytest.mark.parametrize("wrap", ["bare", "module", "weights", "input"])
def test_a_pickle_that_runs_a_command_is_refused(cli, wrap, tmp_path):
    payload, model = RunsACommand(tmp_path / "ran"), nn.Linear(2, 2)
    model.note = payload
    held = {"module": model, "weights": {"model": TinyLM().state_dict(), "note": payload}}
    torch.save(held.get(wrap, payload), path := tmp_path / "m.pt")
    arguments = {"weights": [path, "--model", MODEL], "input": [MODEL, "--input-file", path]}
    result = cli("trace", *arguments.get(wrap, [path]))
    assert result.code == 2 and "system" in result.err and "--trust" in result.err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "names",
    [
        b"ctorch.nn.modules.module\ntorch\n",
        b"ctorch.nn.modules.module\nwarnings\n",
        b"ctorch.nn.functional\nimportlib\n",
        b"ctorch\nload\n",
        b"\x8c\x17torch.nn.modules.module\x8c\x1bModule.__init__.__globals__\x93",
        b"cbuiltins\ngetattr\nctorch.nn\nLinear\n\x8c\x08__init__\x86R",
    ],
)
def test_nothing_else_is_reached_through_an_allowed_package(names, tmp_path):
    torch.save({}, tmp_path / "empty.pt")
    with (
        zipfile.ZipFile(tmp_path / "empty.pt") as old,
        zipfile.ZipFile(tmp_path / "m.pt", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, b"\x80\x04" + names + b"." if "data.pkl" in name else old.read(name))
    with pytest.raises(modinspect.InspectError, match="was not loaded"):
        modinspect.trace(tmp_path / "m.pt")


def test_trust_lets_the_file_run(tmp_path):
    model = nn.Linear(2, 2)
    model.note = RunsACommand(tmp_path / "ran")
    torch.save(model, tmp_path / "m.pt")
    assert modinspect.trace(tmp_path / "m.pt", trust=True).error is None
    assert (tmp_path / "ran").exists()


def test_classes_saved_from_a_script(cli, tmp_path):
    (tmp_path / "own_blocks.py").write_text("import torch\nclass Block(torch.nn.Linear): pass")
    (tmp_path / "own_train.py").write_text("""
import torch, own_blocks
class Net(torch.nn.Sequential): pass
if __name__ == "__main__":
    torch.save(Net(own_blocks.Block(3, 2)), "m.pt")
""")
    subprocess.run([sys.executable, "own_train.py"], cwd=tmp_path, check=True)
    refused = cli("trace", tmp_path / "m.pt")
    assert refused.code == 2 and "__main__.Net" in refused.err and "--import" in refused.err
    assert "--import" in cli("trace", tmp_path / "m.pt", "--trust").err
    result = cli("trace", tmp_path / "m.pt", "--import", tmp_path / "own_train.py", "--format=json")
    assert [call["type"] for call in result.model["calls"]] == ["Net", "Block"]


@pytest.mark.parametrize("write", [torch.save, lambda m, p: torch.jit.save(torch.jit.script(m), p)])
def test_a_file_saved_on_a_gpu(write, tmp_path):
    write(nn.Linear(3, 2), tmp_path / "cpu.pt")
    with (
        zipfile.ZipFile(tmp_path / "cpu.pt") as old,
        zipfile.ZipFile(tmp_path / "gpu.pt", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:1"))
    assert b"cuda:1" in (tmp_path / "gpu.pt").read_bytes()
    assert modinspect.trace(tmp_path / "gpu.pt").backward == (0,)


def test_the_committed_sample_is_what_its_script_saves(samples, tmp_path):
    save.save(tmp_path / "model.pt")
    fresh, committed = (modinspect.trace(folder / "model.pt") for folder in (tmp_path, samples))
    assert (fresh.calls, fresh.tensors) == (committed.calls, committed.tensors)
    assert [call.fqn for call in committed.calls].count("extras.mix") == 2
    assert [group.names for group in committed.shared] == [("embed.weight", "head.weight")]


class Graph(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("adjacency", (torch.rand(3, 3) * torch.eye(3)).to_sparse())
        self.scale = torch.rand(()).item()

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, scale):
        self.scale = scale


def quantized():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)))


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "_orig_mod.model."])
@pytest.mark.parametrize("build", [Graph, quantized])
def test_sparse_and_quantized_weights_and_extra_state_load_under_a_prefix(build, prefix, tmp_path):
    torch.manual_seed(1)
    model, x = build(), torch.rand(2, 3)
    torch.save(
        {prefix + key: value for key, value in model.state_dict().items()}, tmp_path / "m.pt"
    )
    loaded = load(Subject(tmp_path / "m.pt", {"model": f"{__file__}:{build.__name__}"})).module
    assert torch.equal(loaded(x), model(x))
    if build is Graph:
        assert torch.equal(loaded.adjacency.to_dense(), model.adjacency.to_dense())
        assert loaded.scale == model.scale


def test_a_weight_that_is_stored_without_values_is_missing(cli, tmp_path):
    state = TinyLM().state_dict()
    name = next(name for name in state if name.endswith("bias"))
    torch.save(state | {name: state[name].to("meta")}, tmp_path / "m.pt")
    result = cli("trace", tmp_path / "m.pt", "--model", MODEL)
    assert result.code == 2 and f"has no values for {name}" in result.err
