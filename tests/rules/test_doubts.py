"""Where a fault and a sound model look alike, the finding is a note: not silence, not an alarm."""

import pytest
import torch
from torch import nn

import modinspect
from sample_models.faults.gradients import TrainingHead


def found(*arguments, **options):
    report = modinspect.lint(*arguments, **options)
    assert report.error is None
    return [(finding.rule, finding.severity) for finding in report.findings]


class SideLoss(nn.Module):
    def __init__(self, returned):
        super().__init__()
        self.main, self.side, self.returned = nn.Linear(4, 4), nn.Linear(4, 4), returned

    def forward(self, x):
        losses = {"loss": self.main(x).square().mean(), "aux_loss": self.side(x).square().mean()}
        if not self.returned:
            self.aux_loss = losses.pop("aux_loss")
        return losses


class Encodes(nn.Sequential):
    def __init__(self):
        super().__init__(nn.TransformerEncoderLayer(8, 2, 16))


class Graph(nn.Linear):
    def forward(self, x, src, dst):
        return super().forward(x).index_add(0, dst, x[src])


class Policy(nn.Linear):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1.0).log_prob(x)


@pytest.mark.parametrize("returned", [True, False])
def test_an_auxiliary_loss(returned):
    assert found(SideLoss(returned), torch.randn(4, 4)) == [("detached-parameter", "note")]


class ClampsOutliers(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.rare(x) if x.abs().max() > 1000 else self.usual(x)


class RareWords(nn.AdaptiveLogSoftmaxWithLoss):
    def forward(self, x, target):
        return super().forward(x, target)


def test_a_branch_that_guessed_values_do_not_take():
    assert found(ClampsOutliers()) == [("unused-parameter", "note")]
    assert found(ClampsOutliers(), torch.randn(4, 4)) == [("unused-parameter", "error")]
    assert found(RareWords(16, 20, [5, 10])) == [("unused-parameter", "note")]


def test_a_training_head_in_a_graph_saved_in_eval_mode():
    model, x = nn.Sequential(nn.Dropout(), TrainingHead()).eval(), torch.randn(4, 4)
    for graph in (torch.jit.trace(model, x), torch.export.export(model, (x,))):
        assert found(graph, x) == [("unused-parameter", "note")]


@pytest.mark.parametrize(
    ("shape", "expected"), [((4, 6, 8), ["warning"]), ((32, 10, 8), ["note"]), ((10, 2, 8), [])]
)
def test_which_axis_is_the_batch(shape, expected):
    assert found(Encodes(), torch.randn(shape)) == [("batch-mixing", level) for level in expected]


def test_the_nodes_of_a_graph_are_no_batch():
    edges = torch.tensor([0, 1, 2]), torch.tensor([1, 2, 0])
    assert found(Graph(4, 4), (torch.randn(3, 4), *edges)) == []


def test_a_distribution_under_fake():
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns it off
    assert found(Policy(4, 4), torch.randn(3, 4), fake=True) == []
    with pytest.raises(ValueError):
        torch.distributions.Normal(0.0, -1.0)


def test_lazy_layers_with_guessed_inputs(tmp_path):
    torch.save(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()), tmp_path / "m.pt")
    assert {level for _, level in found(tmp_path / "m.pt")} <= {"note"}


def test_a_guess_cannot_tell_which_axis_is_the_batch():
    assert found(Encodes()) == [("batch-mixing", "note")]


def test_a_nan_in_the_other_model_of_a_checkpoint(tmp_path):
    sound, diverged = nn.Linear(2, 2).state_dict(), nn.Linear(2, 2).state_dict()
    diverged["bias"][0] = torch.nan
    torch.save({"model": sound, "ema": diverged}, tmp_path / "m.pt")
    (finding,) = modinspect.lint(tmp_path / "m.pt").findings
    assert (finding.rule, finding.subjects) == ("non-finite-weight", ("ema.bias",))


def test_a_misspelled_tie_is_not_a_pass(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "m.pt")
    skipped = modinspect.lint(tmp_path / "m.pt", ties=[["weight", "hed.weight"]]).skipped
    assert any(each.rule == "broken-tie" and "hed.weight" in each.reason for each in skipped)


@pytest.mark.parametrize("name", ["0.self_attn", "Encodes.0.self_attn", "Encodes.0"])
def test_a_suppression_as_the_terminal_spells_it(name):
    assert found(Encodes(), torch.randn(4, 6, 8), ignore_names={"batch-mixing": name}) == []


def test_a_named_target_takes_the_options_of_its_table(cli, tmp_path, monkeypatch):
    table = '{ target = "torch.nn:Linear", init = { in_features = 2, out_features = 2 } }'
    (tmp_path / "pyproject.toml").write_text(f"[tool.modinspect]\nmodels = [{table}]")
    monkeypatch.chdir(tmp_path)
    assert cli("lint", "torch.nn:Linear", "--format", "json").model["totals"]["unique"] == 6


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, project=False):
        return self.heads[1 if project else 0](x) + self.heads[2](x)


def test_a_head_behind_a_switch():
    assert found(TwoHeads()) == [("unused-parameter", "note")]
    assert found(TwoHeads(), torch.randn(4, 4)) == [("unused-parameter", "note")]


def test_a_frozen_teacher_kept_in_a_list():
    model = nn.Linear(4, 4)
    model.teacher = [nn.Linear(4, 4).requires_grad_(False)]
    assert found(model, torch.randn(4, 4)) == [("unregistered-module", "note")]


def test_a_dead_adapter_is_named_and_not_its_frozen_backbone():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4).requires_grad_(False)))
    model[1][0].adapter = nn.Linear(4, 4)
    (finding,) = modinspect.lint(model, torch.randn(4, 4)).findings
    assert "reads 1.0.adapter," in finding.message


def test_fake_says_that_it_did_not_compare_the_stored_weights(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2)).save_pretrained(tmp_path)
    skipped = {each.rule for each in modinspect.lint(tmp_path, fake=True).skipped}
    assert {"broken-tie", "checkpoint-mismatch"} < skipped
