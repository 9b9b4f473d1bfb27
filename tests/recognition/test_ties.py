import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import modinspect

ENCODER = {"vocab_size": 40, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
           "num_attention_heads": 2, "pad_token_id": 0}  # fmt: skip
T5 = {"vocab_size": 40, "d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2}
BART = {"vocab_size": 40, "d_model": 8, "encoder_layers": 1, "decoder_layers": 1,
        "encoder_attention_heads": 2, "decoder_attention_heads": 2}  # fmt: skip
MODELS = {
    "RobertaForMaskedLM": ENCODER,
    "RobertaForSequenceClassification": ENCODER,
    "XLMRobertaForCausalLM": ENCODER,
    "ModernBertForMaskedLM": ENCODER,
    "DebertaV2ForMaskedLM": ENCODER,
    "ElectraForMaskedLM": ENCODER,
    "AlbertForMaskedLM": ENCODER,
    "BartForConditionalGeneration": BART,
    "T5ForConditionalGeneration": T5,
    "T5EncoderModel": T5,
}


def build(name, settings):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**settings))


def true_ties(model):
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), set()).add(name)
    return {frozenset(group) for group in names.values() if len(group) > 1}


def shown_ties(folder):
    return {frozenset(group.names) for group in modinspect.params(folder).shared}


def edit_config(folder, *dropped, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {name: value for name, value in config.items() if name not in dropped}
    (folder / "config.json").write_text(json.dumps(kept))


def give_own_head(folder, name="lm_head.weight"):
    state = load_file(folder / "model.safetensors") | {name: torch.randn(40, 8)}
    save_file(state, folder / "model.safetensors", {"format": "pt"})


def broken(target, **options):
    report = modinspect.lint(target, select=["broken-tie"], **options)
    return [set(finding.subjects) for finding in report.findings]


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_folder_shows_the_ties_of_the_live_model(tmp_path, name):
    model = build(name, MODELS[name])
    model.save_pretrained(tmp_path)
    assert shown_ties(tmp_path) == true_ties(model)
    edit_config(tmp_path, "tie_word_embeddings")  # as transformers 4 left out a default
    assert shown_ties(tmp_path) == true_ties(model)
    assert broken(tmp_path, static=True) == []


def test_a_head_that_the_file_never_had_is_not_made_up(tmp_path):
    build("RobertaModel", ENCODER).save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["RobertaForMaskedLM"])
    assert shown_ties(tmp_path) == set()


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "MT5ForConditionalGeneration"])
def test_a_t5_with_a_head_of_its_own_is_not_broken(tmp_path, name):
    old, new = tmp_path / "old", tmp_path / "new"
    build(name, T5).save_pretrained(old)
    give_own_head(old)
    edit_config(old, "scale_decoder_outputs", tie_word_embeddings=False)
    live = getattr(transformers, name).from_pretrained(old)
    live.save_pretrained(new)
    assert json.loads((new / "config.json").read_text())["tie_word_embeddings"] is True
    for folder in (old, new):
        assert shown_ties(folder) == true_ties(live)
        assert broken(folder, static=True) == broken(folder) == []
    assert broken(live) == []


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("T5ForConditionalGeneration", "lm_head.weight"),
        ("RobertaForMaskedLM", "lm_head.decoder.weight"),
    ],
)
def test_a_tied_model_saved_with_another_head_is_broken(tmp_path, name, head):
    build(name, MODELS[name]).save_pretrained(tmp_path)
    give_own_head(tmp_path, head)
    (subjects,) = broken(tmp_path, static=True)
    assert head in subjects


def cut_by_to_empty(model):
    model.to("meta").to_empty(device="cpu")


def cut_by_assigning(model):
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.load_state_dict(state, assign=True)


def cut_by_a_new_layer(model):
    model.lm_head = nn.Linear(8, 40, bias=False)


@pytest.mark.parametrize("cut", [cut_by_to_empty, cut_by_assigning, cut_by_a_new_layer])
def test_a_live_model_whose_declared_tie_was_cut(cut):
    model = build("LlamaForCausalLM", ENCODER | {"tie_word_embeddings": True})
    assert broken(model) == []
    cut(model)
    assert true_ties(model) == set()
    assert broken(model) == [{"model.embed_tokens.weight", "lm_head.weight"}]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.head = nn.Embedding(8, 4), nn.Linear(4, 8, bias=False)
        self.head.weight = self.emb.weight

    def forward(self, ids):
        return self.head(self.emb(ids))


@pytest.fixture
def lint_with_ties(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def lint(names, *arguments):
        (tmp_path / "pyproject.toml").write_text(f"[tool.modinspect]\nties = [{names}]")
        return cli("lint", *arguments, "--select", "broken-tie").code

    return lint


def test_a_misspelt_name_does_not_pass(lint_with_ties):
    torch.save(Tied().state_dict(), "model.pt")
    save_file({k: v.clone() for k, v in Tied().state_dict().items()}, "model.safetensors")
    for file in ("model.pt", "model.safetensors"):
        assert lint_with_ties(["emb.weight", "head.weight"], file) == 0
        assert lint_with_ties(["emb.weight", "haed.weight"], file) == 2
        assert lint_with_ties(["emb", "haed"], file) == 2


@pytest.mark.filterwarnings("ignore")
def test_a_tie_cut_by_quantization_does_not_pass(lint_with_ties):
    quantization = pytest.importorskip("torch.ao.quantization")
    torch.save(quantization.quantize_dynamic(Tied(), {nn.Linear}).state_dict(), "model.pt")
    assert lint_with_ties(["emb.weight", "head.weight"], "model.pt") == 1
