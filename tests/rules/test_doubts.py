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
    assert found(Policy(4, 4), torch.randn(3, 4), fake=True) == []
    with pytest.raises(ValueError):
        torch.distributions.Normal(0.0, -1.0)


def test_lazy_layers_with_guessed_inputs(tmp_path):
    torch.save(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()), tmp_path / "m.pt")
    assert {level for _, level in found(tmp_path / "m.pt")} <= {"note"}
