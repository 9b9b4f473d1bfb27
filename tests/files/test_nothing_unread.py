"""lint passes only on what it has read: folders, found files, and every model of a checkpoint."""

import argparse
import json
import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

from modinspect import formats
from modinspect.errors import InspectError
from tests.files.test_bad_input import saved
from tests.files.test_pickle_globals import Calls

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
NAN = {"fc.weight": torch.tensor([float("nan")])}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lint(cli):
    """The exit code, each finding's subjects by rule, and the errors."""

    def run(*arguments):
        result = cli("lint", *arguments, "--format", "json")
        models = result.json["models"]
        found = {f["rule"]: f["subjects"] for model in models for f in model["findings"]}
        return result.code, found, result.err

    return run


def hub_folder(name="m"):
    Path(name).mkdir(parents=True, exist_ok=True)
    save_file({"fc.weight": torch.ones(2)}, f"{name}/model.safetensors")
    Path(name, "config.json").write_text('{"model_type": "bert"}')


def trained():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("config", ['{"lr": 1}', '{"model_type": "bert"}', "{"])
def test_a_folder_with_one_program_or_module_is_that_file(cli, config):
    for folder, format in (("scripted", "torchscript"), ("pickled", "torch-zip")):
        Path(folder).mkdir()
        Path(folder, "config.json").write_text(config)
        model = nn.Sequential(nn.Linear(2, 2))
        if folder == "pickled":
            torch.save(model, "pickled/net.pt")
        else:
            torch.jit.script(model).save("scripted/net.pt")
        result = cli("trace", folder, "--format", "json")
        assert (result.code, result.model["format"], len(result.model["calls"])) == (0, format, 2)
        assert cli("lint", folder).code == 0


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("pytorch_model.bin", POINTER, "LFS pointer"),
        ("best.pth.tar", saved(NAN)[:-40], "truncated"),
        ("weights", saved(NAN)[:-40], "truncated"),
        ("last.ckpt", None, "last.ckpt"),
    ],
)
def test_a_bad_file_among_those_found(lint, name, content, cause):
    torch.save({"fc.weight": torch.ones(1)}, "good.pt")
    Path("notes.bin").write_bytes(b"no model")
    assert lint("--static")[0] == 0
    Path(name).write_bytes(content) if content else os.symlink("gone", name)
    code, _, errors = lint("--static")
    assert code == 2 and cause in errors


@pytest.mark.parametrize("name", ["head.pt", "extra.bin", "pytorch_model.bin", "sub/model.pth"])
def test_weights_beside_and_below_a_folders_model_are_read(lint, name):
    hub_folder()
    (path := Path("m", name)).parent.mkdir(exist_ok=True)
    torch.save(NAN, path)
    assert lint("--static", "m")[:2] == (1, {"non-finite-weight": [f"{name}:fc.weight"]})
    torch.save(Calls(os.mkdir, "ran"), path)
    assert lint("--static", "m")[:2] == (1, {"unsafe-pickle": [f"{os.name}.mkdir"]})
    path.write_bytes(saved(NAN)[:-40])
    assert lint("--static", "m")[0] == 2


def test_an_unfetched_copy_in_another_format_is_a_skip(cli):
    hub_folder()
    Path("m/pytorch_model.bin").write_bytes(POINTER)
    result = cli("lint", "--static", "m", "--format", "json")
    assert result.code == 0
    assert any("pytorch_model.bin" in skip["reason"] for skip in result.model["skipped"])


@pytest.mark.parametrize("listing", ["model_index.json", "modules.json"])
def test_components_are_listed_and_linted_one_by_one(cli, lint, listing):
    hub_folder("p/text_encoder")
    Path("p", listing).write_text("{}")
    Path("p/tokenizer").mkdir()
    Path("p/unet").mkdir()
    save_file(NAN, "p/unet/diffusion_pytorch_model.fp16.safetensors")
    models = cli("params", "p", "--format", "json").json["models"]
    assert [(Path(m["target"]).name, m["totals"]["unique"]) for m in models] == [
        ("text_encoder", 2),
        ("unet", 1),
    ]
    assert lint("--static", "p")[:2] == (1, {"non-finite-weight": ["fc.weight"]})
    torch.save(Calls(os.mkdir, "ran"), "p/whole.ckpt")
    assert "unsafe-pickle" in lint("--static", "p")[1]
    os.remove("p/text_encoder/model.safetensors")
    Path("p/text_encoder/config.json").write_text('{"architectures": ["BertModel"]}')
    assert "text_encoder has a config.json and no weights" in lint("--static", "p")[2]


def test_a_config_that_does_not_parse(lint):
    hub_folder()
    Path("m/config.json").write_text('{"model_type": "bert",}')
    for target in ("m", "m/model.safetensors"):
        code, _, errors = lint("--static", target)
        assert code == 2 and "not valid JSON" in errors


@pytest.mark.parametrize("target", ["gone.py:Net", "net.py:Nte", "gone.net:Net", "json.gone:Net"])
def test_a_missing_code_target_under_static(lint, target):
    Path("net.py").write_text("raise SystemExit\nclass Net: ...")
    torch.save({"fc.weight": torch.ones(1)}, "good.pt")
    assert lint("--static", "good.pt", "net.py:Net")[0] == 0
    assert lint("--static", "good.pt", target)[0] == 2
    assert lint("--static", "good.pt", "--model", target)[0] == 2


@pytest.mark.filterwarnings("ignore")
def test_a_compressed_piece_of_a_distributed_checkpoint(lint):
    from torch.distributed.checkpoint._extension import StreamTransformExtension

    class Unchanged(StreamTransformExtension):
        registry_name = staticmethod(lambda: "test.unchanged")
        from_descriptor = staticmethod(lambda version: Unchanged())
        get_descriptor = lambda self: "test.unchanged/1"  # noqa: E731
        transform_to = transform_from = lambda self, stream: stream

    writer = dcp.FileSystemWriter("ck", _extensions=[Unchanged()])
    dcp.save({"w": torch.ones(1), "extra": Calls(os.mkdir, "")}, storage_writer=writer)
    code, _, errors = lint("--static", "ck")
    assert code == 2 and "extra compressed" in errors


def test_every_model_of_a_checkpoint_is_linted_and_budgeted(lint, budget):
    first, second = nn.Linear(2, 2).state_dict(), nn.Linear(3, 3).state_dict()
    torch.save({"G": first, "D": second, "G_ema": nn.Linear(2, 2).state_dict()}, "gan.pt")
    budget(6 + 12)
    assert lint("gan.pt")[:2] == (0, {})
    budget(6 + 11)
    assert lint("gan.pt")[:2] == (1, {"over-budget": []})
    budget(6)
    assert lint("gan.pt", "--key", "G")[0] == 0
    budget(100)
    torch.save({"G": first, "D": {"module.fc.weight": torch.empty(0)}, "step": 1}, "gan.pt")
    names = ["D.module.fc.weight"]
    assert lint("gan.pt")[:2] == (1, {"empty-weight": names, "wrapper-prefix": names})
    big = torch.randn(10, 50_000)
    second = {"a.weight": big[0], "b.weight": big[0].clone()}
    torch.save({"G": first, "D": second, "step": 1}, "gan.pt")
    budget(1_000_000)
    assert lint("gan.pt")[1] == {
        "oversized-storage": ["D.a.weight"],
        "duplicate-weights": ["D.a.weight", "D.b.weight"],
    }
    torch.save({"G": nn.Linear(2, 2), "D": nn.Linear(3, 3)}, "gan.pt")
    budget(6 + 11)
    assert "over-budget" in lint("gan.pt")[1]


def test_nan_in_an_optimizers_state(lint):
    model, optimizer = trained()
    for broken in (False, True):
        if broken:
            optimizer.state[model.weight]["exp_avg_sq"][0, 0] = float("nan")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "both.pt")
        torch.save(optimizer.state_dict(), "alone.pt")
        for file, name in (("both.pt", "optimizer.state.0"), ("alone.pt", "state.0")):
            expected = {"non-finite-weight": [f"{name}.exp_avg_sq"]} if broken else {}
            assert lint(file)[:2] == (int(broken), expected)


def test_a_trainers_checkpoint_folder(lint):
    model, optimizer = trained()
    Path("ck").mkdir()
    save_file(model.state_dict(), "ck/model.safetensors")
    torch.save(optimizer.state_dict(), "ck/optimizer.pt")
    torch.save(torch.optim.lr_scheduler.StepLR(optimizer, 1).state_dict(), "ck/scheduler.pt")
    torch.save({"cpu": torch.get_rng_state()}, "ck/rng_state.pth")
    torch.save(argparse.Namespace(lr=1), "ck/training_args.bin")
    assert lint("ck")[:2] == (0, {})
    assert lint(*sorted(Path("ck").iterdir()))[0] == 0
    optimizer.state[model.bias]["exp_avg"].fill_(float("inf"))
    torch.save(optimizer.state_dict(), "ck/optimizer.pt")
    assert lint("ck")[:2] == (1, {"non-finite-weight": ["optimizer.pt:state.1.exp_avg"]})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", range(1, 6))
def test_a_protocol_is_noted_if_torch_refuses_it(lint, protocol):
    torch.save({"fc.weight": torch.ones(1)}, "model.pt", pickle_protocol=protocol)
    try:
        torch.load("model.pt", weights_only=True)
        expected = {}
    except pickle.UnpicklingError:
        expected = {"unsafe-pickle": []}
    assert lint("model.pt")[:2] == (0, expected)


def test_a_tied_key_that_is_left_out_is_a_note(lint):
    from sample_models.faults.ties import Tied

    state = Tied().state_dict()
    del state["head.weight"]
    with pytest.raises(RuntimeError, match="Missing key"):
        Tied().load_state_dict(state)
    torch.save(state, "model.pt")
    result = lint("model.pt", "--model", "sample_models.faults.ties:Tied")
    assert result[:2] == (0, {"checkpoint-mismatch": ["head.weight"]})


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model."])
def test_a_prefix_does_not_hide_a_wrong_shape(cli, prefix):
    from sample_models.faults.gradients import TwoLayers

    state = TwoLayers().state_dict() | {"b.bias": torch.ones(5)}
    torch.save({prefix + name: tensor for name, tensor in state.items()}, "model.pt")
    result = cli("lint", "model.pt", "--model", "sample_models.faults.gradients:TwoLayers")
    assert result.code == 1
    assert "b.bias (5 in the file, 4 in the model)" in " ".join(result.out.split())


def test_a_file_that_shrinks_while_it_is_read():
    torch.save({"w": torch.ones(1000, 1000).T}, "model.pt")
    (entry,) = formats.read_inventory(Path("model.pt")).entries
    os.truncate("model.pt", 2_000_000)
    with pytest.raises(InspectError, match=r"model\.pt was truncated while it was read"):
        list(entry.read())


@pytest.mark.parametrize(("name", "size"), [("float8_e9m9fnu", 1), ("newfangled_one", 2)])
def test_a_dtype_that_is_not_known_does_not_stop_a_read(cli, name, size):
    known = {1: torch.float8_e4m3fnuz, 2: torch.uint16}[size]
    data = saved({"w": torch.zeros(3, 5, dtype=known)}, _use_new_zipfile_serialization=False)
    Path("model.pt").write_bytes(
        data.replace(f"\n{str(known)[6:]}\n".encode(), f"\n{name}\n".encode())
    )
    header = json.dumps({"w": {"dtype": name, "shape": [3, 5], "data_offsets": [0, 15 * size]}})
    Path("m.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header.encode() + bytes(15 * size)
    )
    for file in ("model.pt", "m.safetensors"):
        (row,) = cli("params", file, "--stats", "--format", "json").model["tensors"]
        assert (row["dtype"], row["numel"], row["bytes"]) == (name, 15, 15 * size)
        assert "stats" not in row
        assert cli("lint", file).code == 0


def test_an_adapter_says_what_it_is_for(cli):
    weights = {"q.lora_A.weight": torch.ones(2, 4), "model.score.weight": torch.ones(2, 4)}
    save_file(weights, "adapter_model.safetensors")
    config = {"peft_type": "LORA", "base_model_name_or_path": "org/base", "r": 2}
    config["modules_to_save"] = ["classifier", "score"]
    Path("adapter_config.json").write_text(json.dumps(config | {"target_modules": ["v", "q"]}))
    header = "LoRA adapter for org/base; rank 2; targets q, v; also trains score."
    assert cli("params", ".", "--format", "json").model["adapter"] == header
    assert header in cli("params", ".").out.splitlines()[:3]
