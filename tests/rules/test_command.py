"""`lint` and `rule`: selection, suppression, exit codes, and what is said of unchecked rules."""

from pathlib import Path

import pytest
import torch

from modinspect.rules import RULES
from modinspect.rules.manual import manual

FAULTS = "sample_models.faults"
UNUSED, CLEAN = f"{FAULTS}.gradients:ForgottenLayer", f"{FAULTS}.gradients:TwoLayers"
WARNED = f"{FAULTS}.registration:PlainTensor"
ROOT = Path(__file__).parents[2]


def rules(found):
    return [rule for rule, _, _ in found]


def test_fail_on_sets_the_exit_code(lint, project):
    assert (lint(CLEAN)[0], lint(WARNED)[0], lint(UNUSED)[0]) == (0, 0, 1)
    assert lint(WARNED, "--fail-on", "Warning")[0] == 1
    project('fail-on = "warning"')
    assert (lint(WARNED)[0], lint(WARNED, "--fail-on", "error")[0]) == (1, 0)


def test_select_and_ignore_take_lists_and_beat_the_config(lint, project):
    assert lint(UNUSED, "--ignore", "module-cycle, unused_parameter")[1] == []
    assert lint(UNUSED, "--select", "module-cycle", "--select", "batch-mixing")[1] == []
    project('ignore = ["unused-parameter"]')
    assert lint(UNUSED)[1] == []
    assert rules(lint(UNUSED, "--select", "unused-parameter")[1]) == ["unused-parameter"]


@pytest.mark.parametrize(
    "command", [("lint", CLEAN, "--select"), ("lint", CLEAN, "--ignore"), ("rule",)]
)
def test_an_unknown_rule_suggests_the_nearest(cli, command):
    result = cli(*command, "unused-parameters")
    assert result.code == 2 and "Did you mean unused-parameter?" in result.err


def test_an_unknown_rule_in_the_config_names_the_file(cli, project):
    project('ignore = ["batch-mixin"]')
    result = cli("lint", CLEAN)
    assert result.code == 2 and "pyproject.toml: ignore: there is no rule" in result.err


@pytest.mark.parametrize(
    "arguments",
    [
        ("batch-mixing", "--fake"),
        ("unused-parameter", "--static"),
        ("over-budget",),
        ("baseline-drift",),
    ],
)
def test_a_selected_rule_that_cannot_run_is_a_failure(lint, arguments):
    code, _, model = lint(CLEAN, "--select", *arguments)
    assert code == 2 and [each["rule"] for each in model["skipped"]] == [arguments[0]]


def test_a_model_that_fails_to_run_keeps_the_findings_that_need_no_run(lint):
    code, found, model = lint(f"{FAULTS}.registration:LayersInAList", "--input", "2x5")
    assert (code, rules(found)) == (2, ["unregistered-module"])
    assert "cannot be multiplied" in model["error"]
    assert "unused-parameter" in [each["rule"] for each in model["skipped"]]


def test_one_bad_target_does_not_hide_the_others(cli, project):
    Path("bad.pt").write_bytes(b"not a model")
    result = cli("lint", "bad.pt", UNUSED, "--format", "json")
    bad, good = result.json["models"]
    assert result.code == 2 and bad["error"] and good["findings"]


def test_static_runs_no_code_and_imports_no_torch(process, tmp_path):
    (tmp_path / "net.py").write_text("open('ran', 'w')")
    (tmp_path / "pyproject.toml").write_text(
        '[tool.modinspect]\nmodels = ["net.py:Net", '
        '{ target = "w.pt", model = "net.py:Net", import = "net.py" }]'
    )
    torch.save({"weight": torch.tensor([float("nan")])}, tmp_path / "w.pt")
    result = process(
        "lint", "--static", "--format", "json", cwd=tmp_path, python=["-X", "importtime"]
    )
    code, weights = result.json["models"]
    assert result.code == 1 and len(code["skipped"]) == len(RULES) and weights["findings"]
    assert not (tmp_path / "ran").exists()
    assert "| torch" not in " ".join(result.err.split()).replace("| torch_", "")


@pytest.mark.parametrize("glob", ["b", "b.*", "*"])
def test_ignore_names_excuses_a_finding(lint, project, glob):
    project(f'ignore-names = {{ unused-parameter = "{glob}" }}')
    assert lint(UNUSED)[:2] == (0, [])


def test_a_suppression_leaves_other_names_and_is_reported_when_stale(lint, project):
    project('ignore-names = { unused-parameter = ["b.bias", "gone.*"] }')
    stale = ("stale-suppression", "warning", ["gone.*"])
    assert lint(UNUSED)[1] == [("unused-parameter", "error", ["b.weight"]), stale]
    assert lint(UNUSED, "--static")[1] == lint(UNUSED, "--ignore", "unused-parameter")[1] == []


def test_a_suppression_for_another_configured_model_is_not_stale(cli, lint, project):
    project(f'models = ["{UNUSED}", "{CLEAN}"]\nignore-names = {{ unused-parameter = "b" }}')
    assert cli("lint", "--fail-on", "note").code == 0
    assert lint(CLEAN)[1] == []


def test_brackets_in_a_name_can_be_excused_as_they_are_printed(lint, project):
    project('ignore-names = { unregistered-module = ["layers[0]"] }')
    assert lint(f"{FAULTS}.registration:LayersInAList")[1][0][2] == ["layers[1]"]


@pytest.mark.parametrize(
    ("target", "defines"),
    [
        ("gradients:DeadInEveryBlock", "self.b = "),
        ("gradients:UnderNoGrad", "self.a = "),
        ("registration:PlainTableInAChild", "self.table = "),
    ],
)
def test_a_finding_points_at_the_line_that_defines_the_layer(lint, target, defines):
    (finding,) = lint(f"{FAULTS}.{target}")[2]["findings"]
    assert Path(finding["file"]).stem == target.partition(":")[0]
    assert defines in Path(finding["file"]).read_text().splitlines()[finding["line"] - 1]


def test_a_cut_tie_is_not_also_drift(cli, lint):
    cli("snapshot", f"{FAULTS}.ties:Tied", "-o", "base.json")
    assert lint(f"{FAULTS}.ties:Tied", "--baseline", "base.json", "--seed", "5")[:2] == (0, [])
    assert rules(lint(f"{FAULTS}.ties:Untied", "--baseline", "base.json")[1]) == ["broken-tie"]
    found = lint(f"{FAULTS}.ties:Untied", "--baseline", "base.json", "--ignore", "broken-tie")[1]
    assert rules(found) == ["baseline-drift"]


def test_the_same_run_gives_the_same_bytes(cli):
    arguments = "lint", f"{FAULTS}.gradients:Experts", "--format", "json"
    assert cli(*arguments).out == cli(*arguments).out


def test_rule_lists_and_explains(cli):
    assert [line.split()[0] for line in cli("rule").out.splitlines()] == list(RULES)
    assert "use_reentrant=False" in cli("rule", "gradient-accumulated-twice").out


def test_the_manual_is_current():
    written = (ROOT / "docs/rules.md").read_text(encoding="utf-8")
    assert written == manual(), "run: python -m modinspect.rules.manual"
