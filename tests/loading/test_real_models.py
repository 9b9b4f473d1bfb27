import pytest
import torch

import modinspect
from tests.downloads import file_from_wheel
from tests.tracing.oracle import Oracle

pytestmark = pytest.mark.download


def test_silero_vad_shows_only_the_branch_that_ran(cli):
    path = file_from_wheel("silero-vad==6.2.0", "silero_vad/data/silero_vad.jit")
    result = cli("trace", path, "--input", "1x512", "--value", "sr=16000", "--format", "json")
    assert (result.code, result.model["totals"]["unique"]) == (0, 462_594)
    branches = {call["fqn"].split(".")[0] for call in result.model["calls"]}
    assert branches == {"", "_model"}
    assert "_model_8k" in result.model["uncalled"] and result.model["backward"]


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_distilgpt2_through_a_function(mode):
    from sample_models.pretrained import distilgpt2

    report = modinspect.trace("sample_models.pretrained:distilgpt2", mode=mode)
    assert report.totals.unique == 81_912_576
    assert [group.names for group in report.shared] == [
        ("transformer.wte.weight", "lm_head.weight")
    ]
    model, inputs = distilgpt2()
    oracle = Oracle(model.train(mode == "train")).run(**inputs)
    assert [(call.fqn, call.parent) for call in report.calls] == oracle.calls
    assert list(report.backward) == oracle.backward()


def test_distilgpt2_from_the_hub_says_what_it_does_not_use():
    report = modinspect.params("hf:distilbert/distilgpt2", load=True)
    assert report.totals.unique == 81_912_576
    assert report.unused == tuple(f"transformer.h.{n}.attn.bias" for n in range(6))


@pytest.mark.vision
def test_timm_resnet18_from_the_hub():
    pytest.importorskip("timm")
    report = modinspect.trace("hf:timm/resnet18.a1_in1k")
    assert (report.error, report.totals.unique) == (None, 11_689_512)
    assert report.calls[0].inputs[0].shape == (2, 3, 224, 224)


@pytest.mark.vision
@pytest.mark.parametrize("name", ["resnet18", "vit_tiny_patch16_224", "efficientnet_b0"])
def test_pickled_timm_models_need_no_trust(name, tmp_path):
    torch.save(pytest.importorskip("timm").create_model(name), tmp_path / "m.pt")
    assert modinspect.trace(tmp_path / "m.pt").backward


@pytest.mark.vision
@pytest.mark.parametrize("name", ["mobilenet_v3_small", "fasterrcnn_mobilenet_v3_large_320_fpn"])
def test_torchvision_scripted_and_pickled_equal_eager(name, tmp_path):
    models = pytest.importorskip("torchvision").models
    model = models.get_model(name, **{"weights_backbone": None} if "rcnn" in name else {}).eval()
    torch.save(model, tmp_path / "whole.pt")
    torch.jit.script(model).save(tmp_path / "scripted.pt")
    eager = modinspect.trace(model)
    for file in tmp_path.iterdir():
        report = modinspect.trace(file)
        assert [call.fqn for call in report.calls] == [call.fqn for call in eager.calls]
        assert report.backward == eager.backward != ()
