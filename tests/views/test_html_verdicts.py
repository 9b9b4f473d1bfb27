"""The page of a lint, a run or a diff never looks better than what was found."""

import pytest
import torch
from msgspec.structs import replace

import modinspect
from modinspect.report.changes import Change, DiffReport, Outputs, Pair
from modinspect.report.findings import Finding
from modinspect.report.loop import OptimizerInfo, ParameterGroup, RunReport
from modinspect.report.model import LintReport, ModelReport
from modinspect.report.tensors import ModuleInfo
from tests.baselines.shipping import Skip
from tests.views.reports import call, entry, traced
from tests.views.test_run_text import ADAM, run_of

pytestmark = pytest.mark.browser

FAULT = Finding(
    rule="unused-parameter",
    severity="error",
    subjects=("fc.weight",),
    message="why",
    fix="how",
    file="net.py",
    line=7,
)
CLEAN = traced(
    call("fc"),
    entries=[entry("fc.weight")],
    modules=(ModuleInfo(fqn="fc", type="Linear", file="torch/linear.py", line=50),),
)
FAULTY = replace(CLEAN, target="faulty.pt", findings=(FAULT,))


@pytest.fixture
def diff(cli, visit, tmp_path):
    def show(before, after, *options):
        torch.save(before, a := tmp_path / "a.pt")
        torch.save(after, b := tmp_path / "b.pt")
        return visit(cli("diff", a, b, *options, "--format", "html").out)

    return show


def column(page, table, number=1):
    return page.get_by_label(table).locator(f"td:nth-child({number})").all_inner_texts()


def test_a_diff_says_that_values_were_not_compared(diff):
    page = diff({"w": torch.zeros(2)}, {"w": torch.ones(2)})
    assert "Values were not compared." in page.inner_text(".verdict")
    assert page.locator(".clean").count() == 0


def test_the_worst_values_come_first_and_the_counts_agree(diff):
    def weights(slight, broken, far):
        tied = torch.full((2,), far)
        moved = {"slight": torch.full((2,), slight), "broken": torch.tensor([1.0, broken])}
        return moved | {"far": tied, "far_too": tied, "still": torch.ones(3)}

    page = diff(weights(1.0, 2.0, 3.0), weights(1.1, float("nan"), 30.0), "--values")
    assert column(page, "Values that moved") == ["broken", "far", "far_too", "slight"]
    assert "4 tensors moved, and 1 did not." in page.inner_text(".verdict")
    assert page.locator(".figures .value").all_inner_texts()[:2] == ["0", "4"]
    page.keyboard.press("/")
    page.keyboard.type("FAR")
    assert column(page, "Values that moved") == ["far", "far_too"]
    assert "2 of 4 match" in page.get_by_label("Values that moved").inner_text()


def test_renames_are_paired(diff):
    tensors = {"weight": torch.ones(2, 3), "bias": torch.ones(2)}
    page = diff(
        *({f"{owner}.{name}": t for name, t in tensors.items()} for owner in ("old", "new"))
    )
    (names,) = column(page, "Changes", 2)
    assert set(names.split("\n")) == {"old.weight → new.weight", "old.bias → new.bias"}


def test_outputs_that_differ_show_where_and_why(visit):
    pairs = (
        Pair(before="a", after="x", verdict="agrees", max_abs=0, relative=0),
        Pair(before="b", after="y", verdict="differs", max_abs=1, relative=0.1, cause="Its eps."),
        Pair(before="", after="", verdict="inherits", max_abs=2, relative=0.2),
    )
    settings = {"mode": "eval", "guess": None, "precision": "float32", "rtol": 1e-4}
    # JSON has no infinity, so the script must not be given this one.
    outputs = Outputs(agree=False, returned=pairs[2:], calls=pairs, atol=float("inf"), **settings)
    change = Change(kind="outputs", names=("b", "y"), message="differs")
    page = visit(DiffReport(before="a", after="b", changes=(change,), outputs=outputs))
    assert page.locator(".verdict.error").count() == 1
    assert page.get_by_label("Where they part").locator("td").all_inner_texts() == [
        *("differs", "b", "y", "1", "0.1", "Its eps.")
    ]
    assert page.get_attribute(".plot .alarming", "d").count("M") == 1


def test_the_page_of_real_outputs_has_the_tolerance_the_trials_and_the_gradients(visit):
    report = modinspect.diff(Skip(), Skip("cut"), outputs=True, backward=True)
    page = visit(report)
    assert page.inner_text(".verdict.error") == str(report).splitlines()[-1]
    assert "rtol 2e-05" in page.inner_text("body")
    assert "3×4" in page.get_by_label("Inputs that were tried").inner_text()
    assert "Only B runs detach" in page.get_by_label("Where the gradients part").inner_text()


def test_the_whole_verdict_is_on_top_and_each_link_is_marked(visit):
    page = visit(LintReport(models=(CLEAN, FAULTY, ModelReport(target="x", error="no such file"))))
    top = page.locator("main > :first-child")
    assert top.inner_text() == "1 error in 1 of 2 models. 1 model could not be checked."
    assert "error" in top.get_attribute("class")
    assert page.locator("nav .tag").all_inner_texts() == ["clean", "1 error", "could not finish"]


def test_slash_searches_the_model_in_view(visit):
    page = visit(LintReport(models=(CLEAN, FAULTY, CLEAN)))
    page.set_viewport_size({"width": 1000, "height": 600})
    for at, go in enumerate(
        (lambda: page.click("[data-sheet='1']"), lambda: page.evaluate("scrollTo(0, 1e6)")), start=1
    ):
        go()
        page.keyboard.press("/")
        assert page.locator("article").nth(at).locator("input:focus").count() == 1
        page.evaluate("document.activeElement.blur()")


def test_a_findings_panel_shows_the_users_line(visit):
    page = visit(LintReport(models=(FAULTY,)))
    page.click(".finding .link")
    assert page.locator(".details .source").all_inner_texts() == ["net.py:7"]


def test_a_run_shows_its_findings_its_trees_and_its_optimizers(visit):
    group = ParameterGroup(lr=3e-4, weight_decay=0.1, names=("h.0.w", "h.1.w", "out.w"))
    adam = OptimizerInfo(type="AdamW", groups=(group,), models=("faulty.pt",), steps=4)
    page = visit(RunReport(models=(FAULTY,), steps=4, optimizers=(adam,)))
    assert page.inner_text(".verdict") == "1 error in 1 model."
    assert page.locator(".row .name").all_inner_texts() == ["Mod", "fc"]
    assert page.get_by_label("Optimizers").locator("td").all_inner_texts() == [
        *("AdamW", "faulty.pt", "4", "0", "3e-4", "0.1", "3", "h.*.w ×2\nout.w\nall 3 names")
    ]
    page.get_by_text("all 3 names").click()
    assert column(page, "Optimizers", 8) == ["h.0.w\nh.1.w\nout.w"]


def test_a_finding_quotes_its_line(visit, tmp_path):
    (source := tmp_path / "net.py").write_text("\n" * 6 + "    self.fc = Linear(a < b)\n")
    page = visit(LintReport(models=(replace(CLEAN, findings=(replace(FAULT, file=str(source)),)),)))
    assert page.inner_text(".finding .code").endswith("net.py:7 self.fc = Linear(a < b)")


def test_a_run_begins_with_the_findings_of_every_model(visit):
    page = visit(run_of(models=(CLEAN, FAULTY)))
    first = page.locator("article").first
    assert (first.locator(".finding").count(), page.locator(".finding").count()) == (1, 1)
    first.get_by_text("fc.weight").click()
    assert page.locator("article").last.locator(".details h3").inner_text() == "Mod.fc"


def test_a_run_plots_its_steps_and_counts_its_optimizers_and_groups(visit):
    two = replace(ADAM, groups=ADAM.groups * 2)
    page = visit(run_of((4, 3, 1, float("nan")), optimizers=(two,)))
    assert page.locator(".plot h2").all_inner_texts() == [
        *("Loss", "Rate", "Gradient norm", "Rate forecast")
    ]
    loss = page.locator(".plot").first
    page.wait_for_selector(".plot .steps", state="attached")
    path = loss.locator(".steps").get_attribute("d")
    four, three, one = (float(point.split()[1]) for point in path[1:].split("L"))
    chance = float(loss.locator(".reference").get_attribute("y1"))
    assert (one - three, one - chance) == pytest.approx(
        (2 * (three - four), 1.3026 * (three - four)), abs=0.3
    )
    assert loss.locator(".alarming").get_attribute("d").count("M") == 1
    assert page.get_by_label("Optimizers").locator("header span").inner_text() == "1, with 2 groups"
    assert "0 to 50,256, >99% in the loss" in page.get_by_label("Training data").inner_text()
