import shlex
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import modinspect


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resnet18(classes=1000, channels=3):
    """Its state dict, from the paper's table. One element stands for each tensor."""
    shapes = {"fc.weight": (classes, 512), "fc.bias": (classes,)} if classes else {}

    def add(conv, norm, outputs, inputs, kernel):
        shapes[f"{conv}.weight"] = (outputs, inputs, kernel, kernel)
        for name in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{norm}.{name}"] = (outputs,)
        shapes[f"{norm}.num_batches_tracked"] = ()

    add("conv1", "bn1", 64, channels, 7)
    for stage, width in enumerate((64, 128, 256, 512), start=1):
        for block in (0, 1):
            at, inputs = f"layer{stage}.{block}", width // 2 if stage > 1 and not block else width
            add(f"{at}.conv1", f"{at}.bn1", width, inputs, 3)
            add(f"{at}.conv2", f"{at}.bn2", width, width, 3)
            if inputs != width:
                add(f"{at}.downsample.0", f"{at}.downsample.1", width, inputs, 1)
    return {key: torch.zeros(()).expand(shape) for key, shape in shapes.items()}


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def named(saved):
    torch.save(saved, "model.pt")
    found = modinspect.params("model.pt").recognised
    return found and (found.library, found.name, found.init)


def test_params_names_it_without_torch(process, tmp_path):
    torch.save(resnet18(10), "model.pt")
    result = process("params", tmp_path / "model.pt", python=("-X", "importtime"))
    assert "Recognised torchvision resnet18(num_classes=10): all 122 tensors fit." in result.out
    assert "timm:resnet18" in result.out
    assert "torch" not in [line.rpartition("|")[2].strip() for line in result.err.splitlines()]


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "model.backbone.", "net.module."])
def test_through_prefixes_and_training_checkpoints(prefix):
    state = prefixed(prefix, resnet18(7, 1))
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters()).state_dict()
    expected = ("torchvision", "resnet18", {"num_classes": 7, "in_chans": 1})
    assert named(state) == expected
    assert named({"epoch": 3, "state_dict": state, "optimizer": optimizer}) == expected


def test_with_no_head_or_no_counters():
    assert named(resnet18(0)) == ("torchvision", "resnet18", {"num_classes": 0})
    old = {key: tensor for key, tensor in resnet18().items() if "num_batches" not in key}
    assert named(old) == ("torchvision", "resnet18", {})


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"conv1.weight": torch.zeros(64, 3, 3, 3)}, "conv1.weight (64x3x3x3 in the file, 64x3x7"),
        ({"fc.bias": torch.zeros(9)}, "fc.bias (9 in the file"),
        ({"temperature": torch.zeros(1)}, "not in the model: temperature"),
        ({"layer3.1.bn2.bias": None}, "Missing from the file: layer3.1.bn2.bias"),
    ],
)
def test_a_near_miss_is_named_with_its_differences_and_not_run(cli, changes, difference):
    assert named({k: v for k, v in (resnet18() | changes).items() if v is not None}) is None
    result = cli("trace", "model.pt")
    said = result.out + result.err
    assert result.code == 2
    assert "close to torchvision resnet18" in said and difference in said
    assert len(said.splitlines()) < 15


def test_under_a_new_head_the_rest_can_be_run(cli):
    assert named(resnet18(0) | {"fc.1.weight": torch.zeros(4, 512)}) is None
    error = cli("trace", "model.pt", "--format", "json").model["error"]
    assert error.endswith("--model torchvision:resnet18 --init num_classes=0")


def test_a_library_that_is_not_installed_is_named(cli, monkeypatch):
    for library in ("torchvision", "timm"):
        monkeypatch.setitem(sys.modules, library, None)
    torch.save(resnet18(10), "model.pt")
    result = cli("trace", "model.pt", "--format", "json")
    assert result.code == 2
    assert "resnet18(num_classes=10)" in result.model["error"]
    assert "pip install torchvision" in result.model["error"]


def test_lint_runs_nothing_and_says_which_model_would_check_more(cli):
    torch.save(resnet18(10), "model.pt")
    model = cli("lint", "model.pt", "--ignore", "empty-weight", "--format", "json").model
    assert (model["error"], model["calls"]) == (None, [])
    reasons = {skipped["reason"] for skipped in model["skipped"]}
    assert any("--model torchvision:resnet18 --init num_classes=10" in each for each in reasons)


def stock(spec, **init):
    timm, torchvision = map(pytest.importorskip, ("timm", "torchvision"))
    library, name = spec.split(":")
    return (timm.create_model if library == "timm" else torchvision.models.get_model)(name, **init)


@pytest.mark.vision
@pytest.mark.parametrize(
    ("spec", "init"),
    [
        ("torchvision:resnet18", {"num_classes": 10}),
        ("timm:resnet18", {"in_chans": 1}),
        ("timm:resnetblur18", {"num_classes": 0}),
        ("timm:vit_tiny_patch16_224", {"img_size": 64, "num_classes": 4}),
    ],
)
def test_trace_runs_it_and_its_command_repeats_it(cli, spec, init):
    model = stock(spec, **init)
    torch.save(model.state_dict(), "my model.pt")
    result = cli("trace", "my model.pt", "--format", "json")
    found = result.model["recognised"]
    assert (result.code, f"{found['library']}:{found['name']}", found["init"]) == (0, spec, init)
    assert result.model["totals"]["unique"] == sum(p.numel() for p in model.parameters())
    command = shlex.split(found["notes"][-1].partition(": modinspect ")[2])
    repeated = cli(*command, "--format", "json").model
    assert (repeated["calls"], repeated["recognised"]) == (result.model["calls"], None)


@pytest.mark.vision
def test_a_torchvision_model_that_was_edited_by_hand():
    model = stock("torchvision:mobilenet_v3_small")
    model.features[0][0], model.classifier = nn.Conv2d(1, 16, 3, 2, 1, bias=False), nn.Identity()
    save_file(model.state_dict(), "model.safetensors")
    report = modinspect.trace("model.safetensors")
    assert (report.error, report.recognised.init) == (None, {"num_classes": None, "in_chans": 1})


@pytest.mark.vision
def test_a_match_is_not_believed_if_the_built_model_does_not_take_it(cli):
    torch.save(stock("torchvision:squeezenet1_1").state_dict(), "model.pt")
    result = cli("trace", "model.pt", "--init", "num_classes=3", "--format", "json")
    assert (result.code, result.model["recognised"]) == (2, None)
    assert "classifier.1.weight" in result.model["error"]


@pytest.mark.vision
def test_no_name_of_an_architecture_is_taken_for_code():
    pytest.importorskip("timm")
    from modinspect.settings.targets import Stock, parse_target
    from tools import architectures

    assert {type(parse_target(":".join(name))) for name in architectures.names()} == {Stock}
