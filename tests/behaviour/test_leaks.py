import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modinspect
from tests.operators.models import Apply

IDS = torch.randint(1, 20, (2, 9), generator=torch.Generator().manual_seed(0))
LOWER = torch.ones(9, 9).tril().bool()


def attention(mask):
    return Apply(lambda h: F.scaled_dot_product_attention(h, h, h, attn_mask=mask))


class Decoder(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.embed, self.sound = nn.Embedding(20, 4), attention(LOWER)
        self.mixer, self.head = mixer, nn.Linear(4, 20)

    def forward(self, ids):
        return self.head(self.mixer(self.sound(self.embed(ids))))


class NextToken(Decoder):
    def forward(self, ids):
        logits = super().forward(ids)
        return {"loss": F.cross_entropy(logits[:, :-1].mT, ids[:, 1:]), "logits": logits}


class GivenTargets(Decoder):
    def forward(self, ids, goal):
        return F.cross_entropy(super().forward(ids).flatten(0, 1), goal.flatten())


class Convolving(nn.Conv1d):
    def __init__(self, left):
        super().__init__(4, 4, 3)
        self.left = left

    def forward(self, h):
        return super().forward(F.pad(h.mT, (self.left, 2 - self.left))).mT


class OneExpertWithCapacity(nn.Linear):
    def forward(self, h):
        scores = super().forward(h)
        chosen = scores.topk(4, dim=1).indices
        return h + h * scores * torch.zeros_like(scores).scatter(1, chosen, 1.0)


@pytest.mark.parametrize(
    "mixer",
    [
        attention(None),
        attention(torch.ones(9, 9).tril(1).bool()),
        Convolving(left=1),
        Apply(lambda h: h - h.mean(1, keepdim=True)),
    ],
    ids=["no mask", "off by one", "centred", "mean"],
)
def test_the_first_call_that_sees_the_future(finding, findings, mixer):
    assert finding("future-leak", "warning", Decoder(mixer), IDS, causal=True).subjects == (
        "mixer",
    )
    assert findings(Decoder(mixer), IDS) == []  # it may be an encoder


@pytest.mark.parametrize(
    "mixer",
    [attention(LOWER), attention(LOWER | (torch.arange(9) < 4)), Convolving(left=2)],
    ids=["causal", "prefix", "convolution"],
)
def test_a_sound_decoder(findings, mixer):
    assert findings(NextToken(mixer), IDS, causal=True) == []


def test_shifted_labels_say_that_a_model_is_causal(finding, findings):
    finding("future-leak", "warning", NextToken(attention(None)), IDS)
    model = GivenTargets(attention(None))
    finding("future-leak", "warning", model, IDS, IDS.roll(-1, 1))
    assert findings(model, IDS, IDS) == []  # as a masked language model has them


@pytest.mark.parametrize("both_ways", [False, True])
def test_positions_on_the_first_axis(both_ways):
    model = nn.Sequential(nn.Embedding(20, 4), nn.GRU(4, 4, bidirectional=both_ways))
    report = modinspect.lint(model, IDS.T, causal=True, select="future-leak")
    assert [found.subjects for found in report.findings] == [("1",)] * both_ways


@pytest.mark.parametrize("left", [2, 1])
def test_positions_on_the_last_axis(findings, left):
    model = nn.Sequential(nn.ConstantPad1d((left, 2 - left), 0), nn.Conv1d(4, 4, 3))
    assert len(findings(model, torch.randn(2, 4, 9), causal=True)) == (left == 1)


def test_routing_with_a_capacity_is_a_note(finding):
    finding("future-leak", "note", NextToken(OneExpertWithCapacity(4, 1)), IDS)


def test_a_librarys_class_says_that_it_is_causal(finding):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=20))
    model.transformer.ln_f = nn.Sequential(model.transformer.ln_f, attention(None))
    assert finding("future-leak", "warning", model, IDS).subjects == ("transformer.ln_f.1",)


@pytest.mark.parametrize(("x", "fake"), [(IDS, True), (IDS[:, :1], False)])
def test_causal_fails_where_it_cannot_be_checked(x, fake):
    model = nn.Embedding(20, 4)
    assert modinspect.lint(model, x, fake=fake).error is None
    assert "future-leak" in modinspect.lint(model, x, fake=fake, causal=True).error


KEPT = torch.arange(9) < torch.tensor([[9], [5]])


class Encoder(nn.Module):
    def __init__(self, padding_of, pool=lambda h, kept: h):
        super().__init__()
        self.padding_of, self.pool = padding_of, pool
        self.embed = nn.Embedding(20, 4)
        self.attend = nn.MultiheadAttention(4, 1, batch_first=True)

    def forward(self, input_ids, attention_mask):
        h, kept = self.embed(input_ids), attention_mask.bool()
        h = self.attend(h, h, h, key_padding_mask=self.padding_of(kept), need_weights=False)[0]
        return self.pool(h, kept)


def masked_mean(h, kept):
    return (h * kept[..., None]).sum(1) / kept.sum(1, keepdim=True)


def inverted(kept):
    return kept & (torch.arange(9) > 0)  # a row with no key at all would be NaN


@pytest.mark.parametrize("mask", [KEPT, KEPT.long(), torch.ones(2, 9)], ids=["bool", "int", "full"])
def test_padding_that_reaches_the_outputs(finding, findings, mask):
    ignoring = finding("padding-leak", "warning", Encoder(lambda kept: None), IDS, mask)
    assert ignoring.message.startswith("attention_mask changes nothing.")
    assert finding("padding-leak", "warning", Encoder(inverted), IDS, mask).subjects == ("attend",)
    finding(
        "padding-leak", "warning", Encoder(torch.logical_not, lambda h, _: h.mean(1)), IDS, mask
    )
    assert findings(Encoder(torch.logical_not), IDS, mask) == []
    assert findings(Encoder(torch.logical_not, masked_mean), IDS, mask) == []


def test_a_guessed_mask_pads_one_sample(finding, findings):
    finding("padding-leak", "warning", Encoder(lambda kept: None))
    assert findings(Encoder(torch.logical_not)) == []


def test_an_optional_mask_is_guessed_too(finding, findings):
    class Optional(Encoder):
        def forward(self, input_ids, attention_mask=None):
            everything = torch.ones_like(input_ids)
            return super().forward(
                input_ids, everything if attention_mask is None else attention_mask
            )

    finding("padding-leak", "warning", Optional(lambda kept: None))
    assert findings(Optional(torch.logical_not)) == []


def test_a_model_that_fails_on_other_ids_is_a_skip():
    class Checking(NextToken):
        def forward(self, ids):
            assert torch.equal(ids, IDS[: len(ids)])
            return super().forward(ids)

    report = modinspect.lint(Checking(nn.Identity()), IDS)
    assert report.error is None
    assert "future-leak" in [each.rule for each in report.skipped]


def test_a_decoder_that_drops_its_mask(finding):
    class Dropping(Decoder):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids)

    finding("padding-leak", "warning", Dropping(nn.Identity()), IDS, KEPT)


@pytest.mark.parametrize("mask", [~KEPT, torch.zeros(2, 9).bool(), ~KEPT[[1, 1]]])
def test_a_mask_that_marks_the_padding(findings, mask):
    layer = nn.TransformerEncoderLayer(4, 1, 8, batch_first=True)
    assert findings(layer, torch.randn(2, 9, 4), kwargs={"src_key_padding_mask": mask}) == []


def test_a_convolution_over_the_edge_is_a_note(finding):
    model = Encoder(torch.logical_not, lambda h, _: model.smooth(h))
    model.smooth = Convolving(left=1)
    assert finding("padding-leak", "note", model, IDS, KEPT).subjects == ("smooth",)


def test_a_model_that_finds_its_last_token_by_id(findings):
    ids = IDS * KEPT

    class Classifier(Encoder):
        def forward(self, input_ids, attention_mask):
            last = (input_ids != 0).sum(1) - 1
            return super().forward(input_ids, attention_mask)[torch.arange(len(last)), last]

    assert findings(Classifier(torch.logical_not), ids, KEPT) == []


def test_a_mask_that_picks_tokens_is_no_padding(findings):
    class Picking(Encoder):
        def forward(self, input_ids, mask):
            return super().forward(input_ids, torch.ones_like(mask))

    assert findings(Picking(torch.logical_not), IDS, IDS % 2 == 0) == []
