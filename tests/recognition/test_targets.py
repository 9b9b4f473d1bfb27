import pytest

from modinspect.errors import InspectError
from modinspect.settings.targets import Code, Hub, Stock, parse_target

NAMED = {
    "timm:resnet18": Stock("timm", "resnet18"),
    "timm:resnet18.a1_in1k": Stock("timm", "resnet18.a1_in1k"),
    "torchvision:resnet18": Stock("torchvision", "resnet18"),
    "timm:create_model": Code("timm", "create_model"),
    "timm:models.resnet18": Code("timm", "models.resnet18"),
    "torchvision:models.resnet18": Code("torchvision", "models.resnet18"),
    "torchvision.models:resnet18": Code("torchvision.models", "resnet18"),
    "hf:gpt2": Hub("gpt2"),
    "hf:org/name/": Hub("org/name"),
    "hf://org/name": Hub("org/name"),
    "hf:org/name@v1.0": Hub("org/name", "v1.0"),
    "hf:org/name@refs/pr/3": Hub("org/name", "refs/pr/3"),
    "hf:org/name@refs/pr/3/unet": Hub("org/name", "refs/pr/3", "unet"),
    "hf:org/name/a/b": Hub("org/name", None, "a/b"),
    "hf:org/name/unet@release/2": Hub("org/name", "release/2", "unet"),
    "hf:org/name@dev/unet": Hub("org/name", "dev", "unet"),
    "https://huggingface.co/org/name?library=transformers#usage": Hub("org/name"),
    "huggingface.co/org/name ": Hub("org/name"),
    "hf:https://hf.co/org/name/tree/main": Hub("org/name", "main"),
    "https://huggingface.co/gpt2/tree/main": Hub("gpt2", "main"),
    "https://huggingface.co/org/name/tree/refs%2Fpr%2F3/vae": Hub("org/name", "refs/pr/3", "vae"),
    "https://huggingface.co/org/name/blob/main/a%20b.pt": Hub("org/name", "main", "a b.pt"),
    "https://huggingface.co/o/n/resolve/abc/m.bin?download=true": Hub("o/n", "abc", "m.bin"),
}


@pytest.mark.parametrize("text", NAMED)
def test_what_a_target_names(text):
    parsed = parse_target(text)
    assert (type(parsed), parsed) == (type(NAMED[text]), NAMED[text])
    if isinstance(parsed, Hub):
        assert parse_target(str(parsed)) == parsed


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("hf:", "Write hf:org/name"),
        ("hf:org/name@", "Write hf:org/name"),
        ("hf:org/name/../x", "Write hf:org/name"),
        ("https://huggingface.co/datasets/org/name", "data set"),
        ("https://example.org/model.pt", "Download it"),
    ],
)
def test_what_is_no_model_on_the_hub(text, said):
    with pytest.raises(InspectError, match=said):
        parse_target(text)
