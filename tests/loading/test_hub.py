import json
import sys

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import modinspect
from modinspect.runtime.loading import load
from modinspect.subject import Subject

BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
SEQ2SEQ = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
SMALL = {
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "GPT2ForSequenceClassification": {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "T5ForConditionalGeneration": {"d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1},
    "BertForMaskedLM": BERT,
    "BertForMultipleChoice": BERT,
    "BartForSequenceClassification": SEQ2SEQ,
    "WhisperForConditionalGeneration": SEQ2SEQ | {"max_source_positions": 20},
    "Wav2Vec2ForCTC": BERT | {"conv_dim": (8,) * 7},
    "ViTForImageClassification": BERT | {"image_size": 48},
    "CLIPModel": {"text_config": BERT, "vision_config": BERT | {"image_size": 64}},
}


def small(name):
    cls = getattr(hf, name)
    return cls(cls.config_class(**SMALL[name]))


@pytest.mark.parametrize("name", SMALL)
def test_a_folder_traces_with_no_inputs(name, tmp_path):
    model = small(name)
    model.save_pretrained(tmp_path)
    report = modinspect.trace(tmp_path)
    assert (report.error, report.calls[0].type) == (None, name)
    assert report.backward and report.totals.unique == model.num_parameters()


@pytest.mark.parametrize(
    "name", ["GPT2LMHeadModel", "T5ForConditionalGeneration", "BertForMaskedLM"]
)
def test_fake_gives_the_real_trace_from_a_config_alone(name, tmp_path):
    small(name).save_pretrained(tmp_path)
    real = modinspect.trace(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    fake = modinspect.trace(tmp_path, fake=True)
    assert (fake.calls, fake.backward) == (real.calls, real.backward)
    assert (fake.totals, fake.shared, fake.tensors) == (real.totals, real.shared, real.tensors)


def test_a_weights_file_beside_a_config_needs_no_model(tmp_path):
    model = small("GPT2LMHeadModel")
    model.save_pretrained(tmp_path)
    torch.save({"state_dict": model.state_dict()}, tmp_path / "step-100.pt")
    for name in ("model.safetensors", "step-100.pt"):
        report = modinspect.trace(tmp_path / name)
        assert report.backward and report.totals.unique == model.num_parameters()


def test_a_config_that_does_not_fit_its_weights(tmp_path):
    small("GPT2LMHeadModel").save_pretrained(tmp_path)
    assert "transformer.h.1." in modinspect.trace(tmp_path, init={"n_layer": 2}).error


@pytest.mark.parametrize(
    "asks",
    [
        {"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}},
        {"attn_implementation": "someone/kernel"},
    ],
)
def test_remote_code_needs_trust(asks, tmp_path):
    small("GPT2LMHeadModel").save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | asks))
    (tmp_path / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Own(transformers.GPT2Model): pass"
    )
    with pytest.raises(modinspect.InspectError, match="--trust"):
        modinspect.trace(tmp_path)
    assert not (tmp_path / "ran").exists()
    if "auto_map" in asks:
        assert modinspect.trace(tmp_path, trust=True).calls[0].type == "Own"


def test_an_absent_library_is_named(tmp_path, monkeypatch):
    small("GPT2LMHeadModel").save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(modinspect.InspectError, match=r"pip install transformers"):
        modinspect.trace(tmp_path)


@pytest.mark.parametrize("fake", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_peft_shows_what_is_trainable(fake, tmp_path):
    small("GPT2LMHeadModel").save_pretrained(tmp_path / "base")
    base = hf.AutoModelForCausalLM.from_pretrained(str(tmp_path / "base"))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path / "adapter")
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    for target in (model, tmp_path / "adapter"):
        report = modinspect.trace(target, fake=fake)
        assert [row.name for row in report.tensors if row.trainable] == trainable
        assert [row.name for row in report.tensors if row.has_grad] == trainable
        assert f"{model.get_nb_trainable_parameters()[0]}  of those" in str(report)


def test_mixtral_without_weights(tmp_path):
    hf.MixtralConfig(architectures=["MixtralForCausalLM"], num_hidden_layers=2).save_pretrained(
        tmp_path
    )
    report = modinspect.trace(tmp_path, fake=True)
    layer = 8 * 3 * 4096 * 14336 + 8 * 4096 + 2 * 4096 * (4096 + 1024) + 2 * 4096
    assert (report.error, report.totals.unique) == (None, 2 * layer + 2 * 32000 * 4096 + 4096)
    assert all(row.has_grad for row in report.tensors if row.kind == "parameter")


def test_llama_7b_without_weights(cli, tmp_path):
    hf.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    model = cli("trace", tmp_path, "--fake", "--format", "json").model
    assert (model["error"], model["totals"]["unique"]) == (None, 6_738_415_616)
    assert len(model["backward"]) > 32 * 10


@pytest.mark.parametrize("name", ["LlavaForConditionalGeneration", "Idefics3Model"])
def test_text_alone_where_an_image_needs_more_than_a_guess(name, tmp_path):
    towers = {"text_config": BERT, "vision_config": BERT | {"image_size": 32, "patch_size": 16}}
    getattr(hf, name).config_class(architectures=[name], **towers).save_pretrained(tmp_path)
    report = modinspect.trace(tmp_path, fake=True)
    assert (report.error, report.run.guess) == (None, "--input 2x16:int64")
    assert report.backward and any("vision" in fqn for fqn in report.uncalled)


def test_a_misspelt_setting_is_an_error(tmp_path):
    small("CLIPModel").save_pretrained(tmp_path)
    for name in ("projection_dims", "text_config.hidden_sizes"):
        with pytest.raises(modinspect.InspectError, match="Did you mean"):
            modinspect.trace(tmp_path, init={name: 48})
    report = modinspect.trace(tmp_path, init={"text_config.num_hidden_layers": 2}, fake=True)
    assert "text_model.encoder.layers.1" in [call.fqn for call in report.calls]


@pytest.mark.parametrize("name", ["ViTForImageClassification", "BertForMaskedLM"])
def test_saved_names_load_into_a_class_and_into_a_config(name, tmp_path):
    model = small(name)
    model.save_pretrained(tmp_path / "folder")
    weights = (tmp_path / "folder" / "model.safetensors").rename(tmp_path / "w.safetensors")
    for named, init in ((f"transformers:{name}", SMALL[name]), (str(tmp_path / "folder"), {})):
        loaded = load(Subject(weights, {"model": named, "init": init, "seed": 5}))
        torch.testing.assert_close(loaded.module.state_dict(), model.state_dict())


def adapter(folder, task, cls, **settings):
    small("GPT2LMHeadModel").save_pretrained(folder / "base")
    base = cls.from_pretrained(str(folder / "base"), **settings)
    config = peft.LoraConfig(r=2, task_type=task, init_lora_weights=False, fan_in_fan_out=True)
    model = peft.get_peft_model(base, config)
    model.save_pretrained(folder / "adapter")
    return model.eval()


def test_an_adapter_keeps_the_head_of_its_task(tmp_path):
    model = adapter(tmp_path, "SEQ_CLS", hf.AutoModelForSequenceClassification, num_labels=5)
    loaded, ids = load(Subject(tmp_path / "adapter")), torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(loaded.module(ids).logits, model(ids).logits)
    report = modinspect.trace(tmp_path / "adapter")
    assert (report.error, report.calls[0].outputs[0].shape[-1]) == (None, 5)
    assert report.adapter == modinspect.params(tmp_path / "adapter").adapter
    assert "rank" in modinspect.trace(tmp_path / "adapter", fake=True).adapter


def test_an_adapter_whose_keys_fit_nothing(tmp_path):
    adapter(tmp_path, "CAUSAL_LM", hf.AutoModelForCausalLM)
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({f"base_model.model.{k}": v.clone() for k, v in load_file(file).items()}, file)
    assert "lora_A" in modinspect.trace(tmp_path / "adapter").error


def test_checkpointing_recomputes_the_layers(tmp_path):
    small("GPT2LMHeadModel").save_pretrained(tmp_path)
    report = modinspect.trace(tmp_path, checkpointing=True)
    assert any(call.recompute for call in report.calls)
    with pytest.raises(modinspect.InspectError, match="never changes a live model"):
        modinspect.trace(small("GPT2LMHeadModel"), checkpointing=True)


def test_a_config_alone_keeps_full_precision_buffers_and_says_that_it_is_not_quantized(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = hf.LlamaConfig(num_hidden_layers=1, dtype="bfloat16", **sizes)
    config.architectures, config.quantization_config = (
        ["LlamaForCausalLM"],
        {"quant_method": "gptq"},
    )
    config.save_pretrained(tmp_path)
    report = modinspect.params(tmp_path, fake=True)
    dtypes = {tensor.name: tensor.dtype for tensor in report.tensors}
    assert (dtypes["lm_head.weight"], dtypes["model.rotary_emb.inv_freq"]) == (
        "bfloat16",
        "float32",
    )
    assert any("unquantized" in note for note in report.notes)


def test_a_diffusers_folder_traces_with_no_inputs(tmp_path):
    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D"],
    }
    sizes = {"block_out_channels": [8], "norm_num_groups": 4, "cross_attention_dim": 6}
    model = pytest.importorskip("diffusers").UNet2DConditionModel(8, **blocks, **sizes)
    model.save_pretrained(tmp_path)
    report = modinspect.trace(tmp_path)
    assert (report.error, report.totals.unique) == (None, model.num_parameters())
    assert "encoder_hidden_states=2x16x6" in report.run.guess and report.backward
