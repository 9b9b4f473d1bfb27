"""What is meant gets at most a note, and the real fault that looks like it is still reported."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel

import modinspect
from sample_models.faults import by_design as models
from sample_models.faults.outputs import Between

UNUSED, DETACHED = "unused-parameter", "detached-parameter"


def found(model, *args, **options):
    torch.manual_seed(0)
    report = modinspect.lint(model, args or torch.randn(5, 4), **options)
    assert report.error is None
    return [(finding.rule, finding.severity) for finding in report.findings]


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("build", "rule", "level"),
    [
        (models.BehindAnArgument, UNUSED, "note"),
        (models.AfterAnEarlyReturn, UNUSED, "note"),
        (models.SecondTower, UNUSED, "note"),
        (models.ReturnedOnRequest, DETACHED, "note"),
        (models.ReturnedByAHelper, DETACHED, "note"),
        (models.FoldedForInference, UNUSED, "note"),
        (models.UsedByTheLoss, UNUSED, "note"),
        (models.InferenceForward, DETACHED, "note"),
        (models.ReturnsADistribution, UNUSED, "note"),
        (models.Acts, DETACHED, "note"),
        (models.ReturnsASample, DETACHED, "note"),
        (models.TakesOneOutput, DETACHED, "note"),
        (models.WithACopy, UNUSED, "note"),
        (models.AfterAWarmUp, UNUSED, "note"),
        (models.SwitchedOnLater, UNUSED, "note"),
        (models.OncePerCondition, UNUSED, "note"),
        (models.Refines, UNUSED, "note"),
        (models.ChosenByName, UNUSED, "note"),
        (models.ChosenByMatch, UNUSED, "note"),
        (models.UpdatedApart, UNUSED, "note"),
        (models.Synchronised, UNUSED, "note"),
        (models.Distilled, DETACHED, "note"),
        (models.Spare, UNUSED, "error"),
        (models.SwitchedOffBesideGetattr, UNUSED, "error"),
        (models.SwitchedOffForGood, UNUSED, "error"),
        (models.OnlyLookedAfter, UNUSED, "error"),
        (models.ReturnsANormal, UNUSED, "error"),
        (models.KeepsItsTemplate, UNUSED, "error"),
        (models.ForgottenBesideAnArgument, DETACHED, "error"),
        (models.CutOnTheTrainingPath, DETACHED, "error"),
        (models.DecodesASample, DETACHED, "error"),
    ],
)
def test_a_part_with_no_gradient(build, rule, level):
    assert [each for each in found(build()) if each[0] != "random-in-eval"] == [(rule, level)]


def test_a_layer_that_no_code_mentions_is_an_error_under_a_guess_too():
    (finding,) = modinspect.lint(models.Spare()).findings
    assert (finding.severity, finding.subjects) == ("error", ("spare.weight", "spare.bias"))


def test_a_dead_layer_of_one_class_is_one_finding():
    model = nn.Sequential(models.Spare(), nn.Sequential(models.Spare()))
    (finding,) = modinspect.lint(model, torch.randn(5, 4)).findings
    assert finding.subjects[::2] == ("0.spare.weight", "1.0.spare.weight")


def test_the_note_names_the_method_that_can_be_checked():
    (finding,) = modinspect.lint(models.UsedByTheLoss(), torch.randn(5, 4)).findings
    assert "--method loss" in finding.fix
    assert found(models.UsedByTheLoss(), method="loss") == []


@pytest.mark.parametrize(
    ("name", "make", "level"),
    [
        ("slow", AveragedModel, "note"),
        ("target_net", lambda _: nn.Linear(4, 4), "note"),
        ("target_head", lambda _: nn.Linear(4, 2), "error"),
        ("netD", lambda _: nn.Linear(4, 1), "note"),
        ("D_image", lambda _: nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1)), "note"),
        ("second", lambda _: nn.Linear(4, 4), "error"),
    ],
)
def test_what_counts_as_a_copy(name, make, level):
    assert found(models.WithACopy(name, make)) == [(UNUSED, level)]


def test_a_network_with_an_optimizer_of_its_own():
    model = models.WithACopy("value", lambda _: nn.Linear(4, 1))
    model.optimizer = torch.optim.SGD(model.parameters())
    assert found(model) == [(UNUSED, "error")]
    model.optimizer = torch.optim.SGD(model.value.parameters())
    assert found(model) == [(UNUSED, "note")]


@pytest.mark.parametrize(
    ("function", "level"),
    [
        (lambda x: F.dropout1d(x[..., None])[..., 0], "warning"),
        (lambda x: x * (torch.rand_like(x) > 0.3) / 0.7, "warning"),
        (lambda x: x.div(0.5) * (0.5 + torch.rand(len(x), 1)).floor(), "warning"),
        (lambda x: F.rrelu(x, training=True), "warning"),
        (lambda x: x + torch.randn_like(x) / 2, "note"),
        (lambda x: x * (torch.rand_like(x) > 0.3), "note"),
        (lambda x: x + x.sigmoid().bernoulli(), "note"),
    ],
)
def test_dropout_is_a_warning_and_sampling_a_note(function, level):
    assert found(Between(Applies(function)), select="random-in-eval") == [("random-in-eval", level)]


def test_mixup_is_only_noted():
    mixup = Between(Applies(lambda x: x + x[torch.randperm(len(x))]))
    assert found(mixup) == [("random-in-eval", "note"), ("batch-mixing", "note")]


def test_a_model_that_sets_itself_up_from_its_first_batch():
    model = models.CentresOnItsFirstBatch()
    assert found(model) == []
    assert not model.ready and not model.centre.any()
    assert found(models.CentresOnItsFirstBatch(once=False)) == [("batch-mixing", "warning")]


def test_a_tensor_that_an_override_of_apply_moves():
    assert models.MovesItsOwnTable().double().table.dtype == torch.float64
    assert found(models.MovesItsOwnTable()) == []


def test_lightnings_copy_of_its_arguments():
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.net = net

        def forward(self, x):
            return self.net(x)

    assert found(Task(nn.Linear(4, 2))) == []


def test_an_output_that_depends_on_its_place_in_the_batch():
    table = torch.randn(16, 1, 4).tolist()
    model = Between(Applies(lambda x: x + torch.tensor(table)[: len(x)]))
    (finding,) = modinspect.lint(model, torch.randn(3, 6, 4)).findings
    assert (finding.rule, finding.severity) == ("batch-mixing", "warning")
    assert finding.subjects == ("middle",) and "its place in the batch" in finding.message
    assert found(model, torch.randn(12, 2, 4)) == []  # the first axis is the sequence


def test_state_that_is_kept_for_each_place_is_no_fault():
    model = models.KeepsItsState()
    assert found(model) == []
    model(torch.randn(5, 4))
    model.state = model.state.detach()
    assert found(model) == []


def test_a_later_sample_that_reaches_only_earlier_ones():
    backwards = Between(Applies(lambda x: x.flip(0).cumsum(0).flip(0)))
    (finding,) = modinspect.lint(backwards, torch.randn(3, 4)).findings
    assert "Samples first mix in Between.middle" in finding.message


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_layer_of_width_zero_that_runs():
    assert found(models.WithNoNumericColumns()) == []


DELIBERATE = """
import torch
from torch import nn

class Prenet(nn.Module):
    def __init__(self):
        super().__init__()
        self.scorer, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad():
            scores = self.scorer(x)
        return nn.functional.dropout(self.head(scores), training=True)
"""


@pytest.mark.parametrize(
    ("folder", "levels"), [("site-packages", ("note", "note")), ("own", ("error", "warning"))]
)
def test_what_a_library_spells_out_is_meant(tmp_path, monkeypatch, folder, levels):
    name = f"prenet_of_{folder[:3]}"
    (tmp_path / folder).mkdir()
    (tmp_path / folder / f"{name}.py").write_text(DELIBERATE)
    monkeypatch.syspath_prepend(tmp_path / folder)
    model = importlib.import_module(name).Prenet()
    assert found(model) == list(zip((DETACHED, "random-in-eval"), levels, strict=True))
    assert found(Between(Applies(torch.no_grad()(nn.Tanh())))) == [(DETACHED, "error")]


def test_the_call_that_mixes_large_images_is_named():
    layers = nn.Conv2d(3, 8, 1), Applies(lambda x: x - x.mean(0)), nn.Conv2d(8, 2, 1)
    (finding,) = modinspect.lint(nn.Sequential(*layers), torch.randn(2, 3, 48, 48)).findings
    assert (finding.rule, finding.subjects) == ("batch-mixing", ("1",))


@pytest.mark.parametrize("build", [models.Reorders, models.CachesItsTable])
def test_a_plain_tensor_that_works_on_any_device(build):
    assert found(build()) == [("unregistered-tensor", "note")]


@pytest.mark.parametrize(
    ("name", "width", "level"),
    [
        ("critical_head", 1, "error"),
        ("critic_head", 1, "note"),
        ("discriminator", 3, "error"),
        ("ema_head", 3, "error"),
        ("ema", 4, "note"),
        ("bold", 4, "error"),
        ("d_proj", 1, "error"),
        ("fixed_proj", 4, "error"),
        ("targetNet", 4, "note"),
    ],
)
def test_a_name_only_supports_what_the_structure_shows(name, width, level):
    assert found(models.WithACopy(name, lambda _: nn.Linear(4, width))) == [(UNUSED, level)]


@pytest.mark.parametrize(
    ("result", "level"),
    [
        (lambda m, x, taught: F.mse_loss(m.head(m.body(x)), taught), "note"),
        (lambda m, x, taught: F.mse_loss(m.body(x), m.head(taught)), "note"),
        (lambda m, x, taught: m.head(m.body(x) + taught), "error"),
        (lambda m, x, taught: m.head(m.body(x * (taught > 0))), "note"),
        (lambda m, x, taught: m.head(m.body(x.gather(1, taught.argsort(1)))), "note"),
        (lambda m, x, taught: m.head(m.body(taught)), "error"),
        (lambda m, x, taught: m.head(m.body(taught * (taught > 0))), "error"),
    ],
)
def test_a_teacher_is_known_by_what_becomes_of_its_result(result, level):
    class Net(nn.ModuleDict):
        def forward(self, x):
            return result(self, x, self.teacher(x).detach())

    teacher = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4))
    model = Net({"teacher": teacher, "body": nn.Linear(4, 4), "head": nn.Linear(4, 4)})
    assert found(model) == [(DETACHED, level)]


@pytest.mark.parametrize(
    ("result", "level"),
    [
        (lambda m, x, other: F.mse_loss(m.head(x), other), "note"),
        (lambda m, x, other: m.head(other), "error"),
    ],
)
def test_a_lone_layer_with_a_vague_name_is_a_copy_if_it_makes_the_target(result, level):
    class Net(nn.ModuleDict):
        def forward(self, x):
            return result(self, x, self.target_head(x).detach())

    model = Net({"head": nn.Linear(4, 4), "target_head": nn.Linear(4, 4)})
    assert found(model) == [(DETACHED, level)]


def test_a_warning_does_not_yield_to_a_note():
    model = nn.Sequential(nn.Linear(4, 4), Applies(lambda x: x + x.mean(0)))
    levels = dict(found(model, torch.randn(12, 5, 4), causal=True))
    assert levels == {"future-leak": "warning", "batch-mixing": "note"}


def test_mixing_is_located_after_a_call_inside_vmap():
    model = nn.Sequential(Applies(None), Applies(lambda x: x - x.mean(0)))
    model[0].layer = nn.Linear(4, 4)
    model[0].function = lambda x: torch.vmap(model[0].layer)(x)
    (finding,) = modinspect.lint(model, torch.randn(2, 4, 4)).findings
    assert (finding.rule, finding.subjects) == ("batch-mixing", ("1",))
