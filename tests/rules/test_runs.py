"""How lint runs a model: modes, guesses, batch axes, and leaving the model as it was."""

import pytest
import torch
from torch import nn

import modinspect
from sample_models.faults import gradients, outputs, registration


def found(model, *args, **options):
    report = modinspect.lint(model, args, **options)
    assert report.error is None
    return [(finding.rule, finding.severity, finding.subjects) for finding in report.findings]


def skipped(report):
    return {each.rule: each.reason for each in report.skipped}


def test_a_guess_is_weaker_evidence():
    assert found(outputs.log_of_negative()) == [("non-finite-output", "note", ("middle",))]
    unused = ("unused-parameter", "note", ("b.weight", "b.bias"))
    assert found(gradients.OptionalCondition()) == [unused]
    assert found(gradients.OptionalCondition(), torch.ones(2, 4), torch.ones(2, 4)) == []


def test_gradient_rules_run_in_train_mode_whatever_the_model_is_in():
    assert found(gradients.TrainingHead().eval(), torch.randn(2, 4)) == []


def test_a_batch_of_one_keeps_batch_norm_in_eval_and_says_so():
    report = modinspect.lint(outputs.batch_norm(), torch.randn(1, 4))
    assert report.error is None and not report.findings
    assert any("BatchNorm was kept in eval" in note for note in report.notes)
    assert list(skipped(report)) == ["batch-mixing"]


class NeedsTargets(gradients.TwoLayers):
    def forward(self, x, targets=None):
        if self.training and targets is None:
            raise ValueError("training needs targets")
        return super().forward(x)


def test_missing_targets_are_guessed_or_excused_by_mode_eval():
    x = torch.randn(2, 4)
    assert "training needs targets" in modinspect.lint(NeedsTargets(), x).error
    report = modinspect.lint(NeedsTargets(), x, mode="eval")
    assert report.error is None
    assert "training needs targets" in skipped(report)["unused-parameter"]
    guessed = modinspect.lint(NeedsTargets())
    assert guessed.error is None and not guessed.skipped


@pytest.mark.parametrize("shape", [(2, 5, 4), (4, 4, 4)])
def test_batch_first_data_in_a_sequence_first_encoder(shape):
    x = torch.randn(shape)
    assert found(outputs.Encoder(), x) == [("batch-mixing", "warning", ("layer.self_attn",))]
    assert found(outputs.Encoder(batch_first=True), x) == []


@pytest.mark.parametrize("shape", [(2, 5, 4), (6, 3, 4)])
def test_pooling_over_the_second_axis_shows_which_is_the_batch(shape):
    x = torch.randn(shape)
    assert found(outputs.PooledLstm(), x) == [("batch-mixing", "warning", ("lstm",))]
    assert found(outputs.PooledLstm(batch_first=True), x) == []


def test_mixing_in_a_second_input():
    inputs = torch.randn(2, 4), torch.randn(2, 5, 4)
    assert found(outputs.TwoTowers(), *inputs) == [
        ("batch-mixing", "warning", ("layer.self_attn",))
    ]
    assert found(outputs.TwoTowers(batch_first=True), *inputs) == []


def test_sequence_first_data_in_a_sequence_first_encoder_is_fine():
    assert found(outputs.Encoder(), torch.randn(5, 2, 4)) == []
    assert found(outputs.Encoder(), torch.randn(5, 1, 4)) == []


def test_guessed_token_ids_may_be_either_way_round():
    model = nn.Sequential(nn.Embedding(9, 4), outputs.Encoder())
    assert [level for _, level, _ in found(model)] == ["note"]
    assert [level for _, level, _ in found(model, torch.zeros(2, 5).long())] == ["warning"]


class GraphLayer(registration.OneLayer):
    def forward(self, nodes, adjacency):
        return adjacency @ self.a(nodes)


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (nn.LSTM(4, 4), [(5, 4)]),
        (nn.Conv2d(3, 3, 1), [(3, 8, 8)]),
        (GraphLayer(), [(5, 4), (5, 5)]),
    ],
)
def test_a_first_axis_that_is_no_batch_is_not_checked(model, shapes):
    report = modinspect.lint(model, tuple(map(torch.randn, shapes)))
    assert not report.findings and list(skipped(report)) == ["batch-mixing"]


def test_an_exported_graph_does_not_say_its_mode():
    x = torch.randn(2, 4)
    training = modinspect.lint(torch.export.export(outputs.dropout_layers(), (x,)))
    assert "saved in train mode" in skipped(training)["random-in-eval"]
    alone = torch.export.export(outputs.functional_dropout().eval(), (x,))
    assert found(alone) == [("random-in-eval", "note", ("middle",))]
    beside = outputs.Between(nn.Sequential(nn.Dropout(), outputs.AlwaysDrops())).eval()
    assert found(torch.export.export(beside, (x,))) == [
        ("random-in-eval", "warning", ("middle.1",))
    ]


def test_lint_leaves_the_model_and_the_random_state_as_they_were():
    model, x = outputs.Between(nn.Sequential(nn.BatchNorm1d(4), nn.Softmax(0))), torch.randn(3, 4)
    model.a.eval()
    model.b.bias.grad = gradient = torch.ones(4)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    seed, given = torch.get_rng_state(), x.clone()
    assert len(found(model, x)) == 1
    torch.testing.assert_close(model.state_dict(), state)
    assert (model.training, model.a.training) == (True, False)
    assert model.b.bias.grad is gradient and model.a.weight.grad is None
    assert torch.equal(seed, torch.get_rng_state()) and torch.equal(x, given)
