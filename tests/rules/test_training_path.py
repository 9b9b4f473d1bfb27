"""A model that cannot train does not pass, unless lint could not give it what training needs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modinspect
from sample_models.faults.by_design import Classifier

X, TARGETS = torch.linspace(-1, 1, 20).view(5, 4), torch.tensor([0, 1, 2, 0, 1])


def skipped(report):
    return {each.rule: each.reason for each in report.skipped}


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)


class WrongShapeInTraining(Layer):
    def forward(self, x, targets=None):
        return super().forward(x[:, :3] if self.training else x)


class ChecksAShapeInTraining(Layer):
    def forward(self, x, targets=None):
        if self.training:
            assert x.shape[1] == 5, "training takes five features"
        return super().forward(x)


class NoneForALayer(Layer):
    head = None

    def forward(self, x, targets=None):
        return self.head(x) if self.training else super().forward(x)


class ChangesWhatBackwardNeeds(Layer):
    def forward(self, x):
        return super().forward(x).sigmoid().add_(1)


class FailsOnSomeSeeds(Layer):
    def forward(self, x):
        return super().forward(x[:, :3] if self.training and torch.rand(()) > 0.9 else x)


class Refuses(Layer):
    def forward(self, x):
        if self.training:
            raise ValueError("this matcher only predicts")
        return super().forward(x)


class NeedsOddTargets(Layer):
    def forward(self, x, targets=None):
        return super().forward(x) * (targets.weights_by_name("a") if self.training else 1)


@pytest.mark.parametrize(
    "build",
    [
        WrongShapeInTraining,
        ChecksAShapeInTraining,
        NoneForALayer,
        ChangesWhatBackwardNeeds,
        FailsOnSomeSeeds,
    ],
)
def test_a_crash_in_training_is_never_excused(build):
    assert "failed" in modinspect.lint(build().eval(), X).error
    assert "failed" in modinspect.lint(build(), X, mode="eval").error
    if build is not ChecksAShapeInTraining:
        assert "failed" in modinspect.lint(build()).error


def test_a_refusal_is_excused_only_for_a_model_in_eval_mode():
    report = modinspect.lint(Refuses().eval(), X)
    assert report.error is None and "only predicts" in skipped(report)["unused-parameter"]
    assert "only predicts" in modinspect.lint(Refuses(), X).error
    assert "only predicts" in modinspect.lint(Refuses()).error
    assert "only predicts" in modinspect.lint(Refuses().eval(), X, mode="train").error


class LockedInEval(Layer):
    def train(self, mode=True):
        if mode:
            raise RuntimeError("this model is frozen")
        return super().train(mode)


def test_a_refusal_in_train_itself():
    report = modinspect.lint(LockedInEval().eval(), X)
    assert report.error is None and "is frozen" in skipped(report)["unused-parameter"]


def test_a_lightning_module_with_no_forward_is_checked_by_its_training_step():
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.used, self.spare = Layer(), Layer()

        def training_step(self, batch, batch_idx):
            return self.used(batch).square().mean()

    (finding,) = modinspect.lint(Task(), (X, 0)).findings
    assert (finding.severity, finding.subjects) == ("error", ("spare.weight", "spare.bias"))

    class Predicts(Task):
        def forward(self, x):
            return self.used(x)

    assert modinspect.lint(Predicts(), (X, 0)).findings[0].subjects == finding.subjects


class LogOfLogits(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids).log()


def test_guessed_token_ids_are_no_excuse_for_a_nan():
    (finding,) = modinspect.lint(LogOfLogits(9, 4)).findings
    assert (finding.rule, finding.severity) == ("non-finite-output", "error")


class OnlyTrains(Layer):
    def forward(self, x):
        assert self.training, "there is no loss outside training"
        return super().forward(x).square().mean()


def test_inputs_that_are_only_for_training():
    report = modinspect.lint(OnlyTrains(), X)
    assert report.error is None and "in eval mode" in skipped(report)["random-in-eval"]
    assert "no loss" in modinspect.lint(OnlyTrains().eval(), X).error


def test_targets_that_no_guess_can_give():
    report = modinspect.lint(NeedsOddTargets())
    assert report.error is None and "in train mode" in skipped(report)["unused-parameter"]


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        (F.cross_entropy, []),
        (lambda logits, y: F.cross_entropy(logits.detach(), y).requires_grad_(), ["error"]),
        (lambda logits, y: F.cross_entropy(logits, y).detach(), ["error"]),
        (torch.no_grad()(F.cross_entropy), ["error"]),
        (lambda logits, y: torch.tensor(F.cross_entropy(logits, y).item()), ["error"]),
        (lambda logits, y: (logits.detach()[:, 0] - y).square().mean(), ["warning"]),
        (lambda logits, y: F.nll_loss(logits.log(), y) + (-logits.abs()).log().mean(), ["error"]),
        (lambda logits, y: (logits.argmax(1) == y).float().mean(), []),
        (lambda logits, y: logits.detach().std(), []),
        (lambda logits, y: (loss := F.cross_entropy(logits, y), loss.detach()), []),
        (
            lambda logits, y: (
                each := F.cross_entropy(logits, y, reduction="none"),
                each.detach().mean(),
            ),
            [],
        ),
    ],
)
def test_a_loss_beside_the_logits(score, expected):
    report = modinspect.lint(
        Classifier(score), (X, TARGETS), select="detached-parameter,non-finite-output"
    )
    assert (report.error, [finding.severity for finding in report.findings]) == (None, expected)


class LanguageModel(nn.Embedding):
    def __init__(self, score):
        super().__init__(9, 9)
        self.score = score

    def forward(self, ids, targets=None):
        logits = super().forward(ids)
        return logits, None if targets is None else self.score(logits.mT, targets)


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        (F.cross_entropy, []),
        (lambda logits, y: F.cross_entropy(logits.detach(), y), ["detached-parameter"]),
        (lambda logits, y: F.cross_entropy(logits.log(), y), ["non-finite-output"]),
    ],
)
def test_a_guess_gives_targets_so_that_the_loss_runs(score, expected):
    report = modinspect.lint(LanguageModel(score))
    errors = [finding.rule for finding in report.findings if finding.severity == "error"]
    assert (report.error, errors) == (None, expected)


def test_a_loss_that_never_ran_is_listed():
    report = modinspect.lint(LanguageModel(lambda logits, targets: targets.score_of(logits)))
    assert report.error is None and "the loss never ran" in skipped(report)["detached-parameter"]


class AssertsThroughTorch(Layer):
    def forward(self, x, targets=None):
        torch._assert(not self.training, "this layer only predicts")
        return super().forward(x)


def test_a_refusal_through_torchs_assert():
    assert modinspect.lint(AssertsThroughTorch().eval(), X).error is None


def test_a_detached_loss_in_a_dict():
    model = Classifier(lambda logits, y: F.cross_entropy(logits, y).detach())
    model.register_forward_hook(lambda _, args, out: {"logits": out[0], "loss": out[1]})
    (finding,) = modinspect.lint(model, (X, TARGETS)).findings
    assert (finding.rule, finding.subjects) == ("detached-parameter", ("weight", "bias"))


def test_a_model_with_nothing_trainable_has_not_passed_the_gradient_rules():
    report = modinspect.lint(Layer().requires_grad_(False), X)
    assert skipped(report)["detached-parameter"] == "the model has no trainable parameter"


class LosesItsParameterOnTheWay(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(4, 4)).to("meta")

    def forward(self, x):
        return x @ self.w


def test_inputs_on_the_meta_device():
    report = modinspect.lint(LosesItsParameterOnTheWay(), X.to("meta"))
    assert report.error is None
    assert [finding.rule for finding in report.findings] == ["unregistered-parameter"]
    for model in nn.ReLU(), Layer(), Layer().to("meta"):
        report = modinspect.lint(model, X.to("meta"))
        assert (report.error, report.findings) == (None, ())


def test_a_lightning_step_that_optimizes_by_hand_moves_no_weight():
    lightning = pytest.importorskip("lightning")

    class Manual(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.first, self.second, self.spare = (nn.Linear(4, 4) for _ in range(3))

        def training_step(self, batch):
            for layer, optimizer in zip((self.first, self.second), self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(layer(batch).square().mean())
                optimizer.step()
            self.lr_schedulers().step()

        def configure_optimizers(self):
            both = [torch.optim.SGD(m.parameters(), 0.1) for m in (self.first, self.second)]
            return both, [torch.optim.lr_scheduler.StepLR(both[0], 1)]

    model = Manual()
    before = [tensor.clone() for tensor in model.parameters()]
    report = modinspect.lint(model, torch.randn(3, 4), method="training_step")
    assert report.error is None
    assert [finding.subjects for finding in report.findings] == [("spare.weight", "spare.bias")]
    assert all(map(torch.equal, before, model.parameters()))
