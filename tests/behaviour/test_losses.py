import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modinspect


class Trained(nn.Module):
    def __init__(self, outputs, loss):
        super().__init__()
        self.head, self.loss = nn.Linear(8, outputs), loss

    def forward(self, x, y):
        return {"loss": self.loss(self.head(x), y)}


X, CLASSES, VALUES = torch.randn(6, 8), torch.arange(6) % 3, torch.rand(6)
SHARES = torch.rand(6, 3).softmax(-1)


def kl(prediction, target):
    return F.kl_div(prediction, target, reduction="batchmean")


@pytest.mark.parametrize(
    ("loss", "target", "given"),
    [
        (lambda z, y: F.cross_entropy(z.softmax(-1), y), CLASSES, "softmax"),
        (
            lambda z, y: nn.CrossEntropyLoss()(z.softmax(-1)[None].double()[0], y),
            CLASSES,
            "softmax",
        ),
        (lambda z, y: -(y * z.softmax(-1).log_softmax(-1)).sum(), SHARES, "softmax"),
        (lambda z, y: F.binary_cross_entropy_with_logits(z.sigmoid(), y), SHARES, "sigmoid"),
        (lambda z, y: F.nll_loss(z, y), CLASSES, "raw scores"),
        (lambda z, y: F.nll_loss(input=z.softmax(-1), target=y), CLASSES, "softmax"),
        (kl, SHARES, "raw scores"),
        (lambda z, y: kl(z.softmax(-1), y), SHARES, "softmax"),
    ],
)
def test_a_loss_that_is_given_the_wrong_kind(finding, loss, target, given):
    found = finding("loss-input", "warning", Trained(3, loss), X, target)
    assert given in found.message
    assert found.file.endswith("test_losses.py")


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (F.cross_entropy, CLASSES),
        (lambda z, y: F.cross_entropy(z.log_softmax(-1), y), CLASSES),
        (lambda z, y: F.cross_entropy(z.softmax(-1) @ torch.ones(3, 3).tril(), y), CLASSES),
        (lambda z, y: F.nll_loss((z.softmax(-1) + 1e-8).log(), y), CLASSES),
        (lambda z, y: F.nll_loss(z - z.logsumexp(-1, keepdim=True), y), CLASSES),
        (lambda z, y: F.nll_loss((1 - z.softmax(-1)) ** 2 * z.log_softmax(-1), y), CLASSES),
        (lambda z, y: F.binary_cross_entropy(z.sigmoid(), y), SHARES),
        (lambda z, y: kl(z.log_softmax(-1), y), SHARES),
    ],
)
def test_a_loss_that_is_given_what_it_takes(findings, loss, target):
    assert findings(Trained(3, loss), X, target) == []


@pytest.mark.parametrize("kind", ["fake", "exported"])
def test_a_wrong_loss_shows_without_values_and_in_an_exported_graph(kind):
    model = Trained(3, lambda z, y: F.cross_entropy(z.softmax(-1), y))
    target = torch.export.export(model, (X, CLASSES)) if kind == "exported" else model
    report = modinspect.lint(target, (X, CLASSES), fake=kind == "fake")
    assert [found.rule for found in report.findings] == ["loss-input"]


def test_a_loss_inside_torchscript_is_a_skip_and_no_pass():
    model = torch.jit.script(Trained(3, nn.CrossEntropyLoss()))
    skipped = {each.rule for each in modinspect.lint(model, (X, CLASSES)).skipped}
    assert {"loss-input", "loss-broadcast"} <= skipped


@pytest.mark.parametrize(
    ("outputs", "loss", "target", "shapes"),
    [
        (1, nn.MSELoss(), VALUES, "6×1 against 6 to 6×6"),
        (1, lambda z, y: F.smooth_l1_loss(z[:, 0], y[:, None]), VALUES, "6 against 6×1"),
        (1, lambda z, y: (z - y).pow(2).mean().sqrt(), VALUES, "6×1 against 6"),
        (1, lambda z, y: (y - z.sigmoid()).abs().sum(), VALUES, "6 against 6×1"),
        (3, lambda z, y: (z.gather(1, CLASSES[:, None]) - y).square().mean(), VALUES, "6×1"),
        (1, lambda z, y: -(z[:, 0] * y).mean(), torch.rand(6, 1), "6 against 6×1"),
        (1, lambda z, y: (z - y).sum(), VALUES, "6×1 against 6"),
        (1, lambda z, y: F.mse_loss(z, y + z.detach()), VALUES, "6×1 against 6×6"),
        (1, lambda z, y: (z - (y + z.detach())).square().mean(), VALUES, "6×1 against 6×6"),
        (4, lambda z, y: F.l1_loss(z.view(6, 1, 2, 2), y), torch.rand(6, 2, 2), "to 6×6×2×2"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_loss_that_pairs_every_sample_with_every_other(finding, outputs, loss, target, shapes):
    assert shapes in finding("loss-broadcast", "warning", Trained(outputs, loss), X, target).message


def kernel_mean(z, y):
    norms = z.square().sum(1, keepdim=True) + z.square().sum(1)
    return (2 * z @ z.T - norms).exp().mean()


@pytest.mark.parametrize(
    ("outputs", "loss"),
    [
        (1, lambda z, y: F.mse_loss(z.squeeze(1), y)),
        (1, lambda z, y: (z[:, 0][:, None] - z[:, 0][None]).relu().mean()),
        (1, lambda z, y: (z[:, 0].unsqueeze(1) - y).relu().mean()),
        (1, lambda z, y: (y[:, None] - z[:, 0]).relu().mean()),
        (1, lambda z, y: (z - z.squeeze(1)).relu().mean()),
        (1, lambda z, y: F.cross_entropy(z * y, CLASSES)),
        (1, lambda z, y: (z * (y[:, None] > y)).mean()),
        (1, lambda z, y: -(0.2 * z - y).mean()),  # the same number with or without the pairs
        (3, kernel_mean),
        (6, lambda z, y: (z - y).square().mean()),
    ],
)
def test_pairs_that_are_meant(findings, outputs, loss):
    assert findings(Trained(outputs, loss), X, VALUES) == []
