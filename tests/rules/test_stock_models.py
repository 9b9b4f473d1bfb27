"""Stock models give no finding, and every rule that applies runs on them."""

import pytest
import torch
from torch import nn

import modinspect

TEXT = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
SEQUENCES = {"decoder_start_token_id": 1, "d_model": 16}
WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
TRANSFORMERS = {
    "GPT2LMHeadModel": TEXT | {"n_embd": 16, "n_layer": 2, "n_head": 2},
    "BertForMaskedLM": TEXT | LAYERS,
    "T5ForConditionalGeneration": TEXT | SEQUENCES | {"d_ff": 32, "d_kv": 4, "num_layers": 2},
    "LlamaForCausalLM": TEXT | LAYERS,
    "ViTModel": LAYERS | {"image_size": 16, "patch_size": 8},
    "WhisperForConditionalGeneration": TEXT | SEQUENCES | WHISPER | {"max_source_positions": 8},
}


def transformer(name):
    cls = getattr(pytest.importorskip("transformers"), name)
    torch.manual_seed(0)
    return cls(cls.config_class(**TRANSFORMERS[name]))


def assert_quiet(model, args=(), kwargs=None, **options):
    report = modinspect.lint(model, args, kwargs, **options)
    assert (report.error, report.findings) == (None, ())
    reasons = {each.reason for each in report.skipped}
    assert reasons == ({"--fake has no values"} if options.get("fake") else set())


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("shape", [None, (5, 2, 8), (2, 2, 8)])
@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        (lambda **how: nn.Transformer(8, 2, 1, 1, 16, **how), 2),
        (lambda **how: nn.LSTM(8, 8, 2, dropout=0.1, **how), 1),
        (lambda **how: nn.MultiheadAttention(8, 2, 0.1, **how), 3),
    ],
    ids=["Transformer", "LSTM", "MultiheadAttention"],
)
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_torchs_own_layers(build, arguments, shape, batch_first):
    args = tuple(torch.randn(shape) for _ in range(arguments)) if shape else ()
    assert_quiet(build(batch_first=batch_first), args)


@pytest.mark.parametrize("fake", [False, True])
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_with_guessed_inputs(name, fake):
    assert_quiet(transformer(name), fake=fake)


@pytest.mark.parametrize("name", list(TRANSFORMERS)[:4])
def test_transformers_with_padding_and_labels_in_bfloat16(name):
    ids, mask = torch.randint(3, 64, (2, 6)), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids}
    assert_quiet(transformer(name).bfloat16(), (), inputs)


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_model_is_not_expected_to_train():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)))
    report = modinspect.lint(model, torch.randn(2, 4))
    assert (report.error, report.findings) == (None, ())
    assert "detached-parameter" in {each.rule for each in report.skipped}


def test_a_codec_whose_loss_is_only_its_quantizers():
    transformers = pytest.importorskip("transformers")
    sizes = {"encoder_hidden_size": 4, "decoder_hidden_size": 16, "codebook_size": 8}
    model = transformers.DacModel(transformers.DacConfig(downsampling_ratios=[2, 2], **sizes))
    report = modinspect.lint(model, torch.randn(2, 1, 64))
    assert report.error is None
    assert not [finding for finding in report.findings if finding.severity != "note"]


@pytest.mark.parametrize("dora", [False, True])
def test_lora(dora):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(use_dora=dora, lora_dropout=0.1, fan_in_fan_out=True)
    assert_quiet(peft.get_peft_model(transformer("GPT2LMHeadModel"), config))


def test_a_saved_folder_is_quiet_until_its_tie_is_cut(tmp_path):
    from safetensors.torch import load_file, save_file

    transformer("GPT2LMHeadModel").save_pretrained(tmp_path)
    assert_quiet(str(tmp_path))
    weights = load_file(tmp_path / "model.safetensors") | {"lm_head.weight": torch.randn(64, 16)}
    save_file({name: t.clone() for name, t in weights.items()}, tmp_path / "model.safetensors")
    for static in (False, True):
        (finding,) = modinspect.lint(str(tmp_path), static=static).findings
        assert finding.rule == "broken-tie"


@pytest.mark.vision
def test_timms_resnet18():
    assert_quiet(pytest.importorskip("timm").create_model("resnet18"), torch.randn(2, 3, 64, 64))
