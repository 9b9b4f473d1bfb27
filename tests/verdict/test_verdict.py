"""Exit 0 only if every target was read, and all that was asked for by name was checked."""

from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import modinspect

NET = """
from torch import nn
class Net(nn.Module):
    def __init__(self, width=4, dead=False):
        super().__init__()
        self.fc = nn.Linear(4, width)
        self.spare = nn.Linear(1, 1) if dead else None
    def forward(self, x):
        return self.fc(x)
"""
# What each target can tell, worked out by hand: whether it opens, has values, and can run.
TARGETS = {
    "weights.pt": (True, True, False),
    "script.pt": (True, True, True),
    "net.py:Net": (True, False, True),
    "missing.pt": (False, False, False),
    "cut.pt": (False, False, False),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(NET)
    torch.save(torch.nn.Linear(4, 4).state_dict(), "weights.pt")
    torch.jit.save(torch.jit.script(torch.nn.Linear(4, 4)), "script.pt")
    Path("cut.pt").write_bytes(Path("weights.pt").read_bytes()[:200])


def configure(text):
    Path("pyproject.toml").write_text(f"[tool.modinspect]\n{text}")


def can_check(rule, target, static):
    _, is_file, runs = TARGETS[target]
    return {
        "unused-parameter": runs and not static,
        "non-finite-weight": is_file or not static,
        "over-budget": False,  # no budget is set
    }[rule]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    targets=st.lists(
        st.sampled_from([*TARGETS, *list(TARGETS)[:3]]), min_size=1, max_size=2, unique=True
    ),
    rules=st.sets(st.sampled_from(["unused-parameter", "non-finite-weight", "over-budget"])),
    in_config=st.booleans(),
    static=st.booleans(),
    strict=st.booleans(),
)
def test_the_exit_code_follows_what_could_be_checked(
    cli, targets, rules, in_config, static, strict
):
    configure(f"select = {sorted(rules) if in_config else []}")
    options = ["--static"] * static + ["--strict"] * strict
    options += [] if in_config else [f"--select={rule}" for rule in rules]
    result = cli("lint", *targets, *options, "--format=json")

    ran = {(r, t): can_check(r, t, static) for r in rules or ["unused-parameter"] for t in targets}
    passes = all(TARGETS[target][0] for target in targets)
    if rules and not in_config:
        passes &= all(ran.values())
    elif rules:
        read = [target for target in targets if TARGETS[target][1] or not static]
        passes &= all(any(ran[rule, target] for rule in rules) for target in read)
        passes &= static or all(any(ran[rule, target] for target in targets) for rule in rules)
    if strict:
        passes &= all(done for (rule, _), done in ran.items() if rule != "over-budget")
        passes &= not (static and "net.py:Net" in targets)
    assert result.code == (0 if passes else 2)
    assert [model["target"] for model in result.json["models"]] == targets
    assert any(model["error"] for model in result.json["models"]) != passes


def test_strict_can_be_set_in_the_config_and_in_python(cli):
    configure("strict = true")
    assert (cli("lint", "weights.pt").code, cli("lint", "net.py:Net").code) == (2, 0)
    modinspect.assert_clean("weights.pt", strict=False)
    with pytest.raises(AssertionError, match=r"unused-parameter.* cannot run"):
        modinspect.assert_clean("weights.pt")


def test_a_baseline_that_is_typed_is_checked_whatever_is_selected(cli):
    assert cli("snapshot", "net.py:Net", "-o", "base.json").code == 0
    wider = "lint", "net.py:Net", "--init=width=5", "--baseline=base.json"
    assert cli(*wider, "--select=non-finite-weight").code == 1
    assert cli(*wider, "--static").code == 2


@pytest.mark.parametrize(
    "table",
    ["tool.ModInspect", "tool.mod-inspect", "tool.mod_inspect", "Tool.modinspect", "modinspect"],
)
def test_a_misspelt_table_is_an_error(cli, table):
    Path("pyproject.toml").write_text(f"[{table}]\nmax-params = 1")
    result = cli("lint", "weights.pt")
    assert result.code == 2 and f"not [{table}]" in result.err


@pytest.mark.parametrize("named", [["weights.pt"], []])
def test_a_models_table_holds_when_a_glob_matches_it_too(cli, named):
    configure('models = ["w*.pt", { target = "weights.pt", max-params = 1 }]')
    result = cli("lint", *named, "--format=json")
    assert [finding["rule"] for finding in result.model["findings"]] == ["over-budget"]


def test_each_table_of_a_named_factory_is_checked(cli):
    configure(
        'models = [{target = "net.py:Net", init = "width=2"},'
        '{target = "net.py:Net", init = "dead=true"}]'
    )
    assert cli("lint", "net.py:Net").code == 1
    assert cli("lint", "net.py:Net", "--init=dead=false").code == 0


def test_a_flag_typed_with_its_default_value_beats_the_table(cli):
    configure('models = [{ target = "net.py:Net", backward = false, seed = 3, input = "2x4" }]')
    assert not cli("trace", "--format=json").model["run"]["backward"]
    assert cli("trace", "--backward", "--format=json").model["run"]["backward"]
    same = "--stats", "--format=json", "--seed=0", "--backward"
    assert cli("trace", *same).out == cli("trace", "net.py:Net", "--input=2x4", *same).out


@pytest.mark.parametrize("configured", [False, True])
def test_a_pattern_may_start_with_a_folder_that_looks_like_one(cli, configured):
    for folder in ("run[1]", "run1"):
        Path(folder).mkdir()
        torch.save({"w": torch.ones(2)}, f"{folder}/a.pt")
    configure('models = ["run[1]/*.pt"]')
    result = cli("lint", *([] if configured else ["run[1]/*.pt"]), "--format=json")
    assert result.model["target"] == "run[1]/a.pt"
