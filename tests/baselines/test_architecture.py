"""A snapshot sees what a model computes, and nothing of the run that showed it."""

import json
from pathlib import Path

import pytest
import torch

from tests.baselines import architectures

pytestmark = pytest.mark.usefixtures("in_tmp_path")

MODELS = Path(architectures.__file__)
EDITABLE = (f"{MODELS}:Editable", "--input", "2x3x4x4")
# Every release of torch must give these bytes: modinspect snapshot architectures.py:Broad
# --input 2x3x9x9 -o schema-2.json
BROAD = MODELS.with_name("schema-2.json")


def changes(cli, *arguments):
    result = cli("diff", *arguments, "--format", "json")
    assert result.code == bool(result.json["changes"]), result.err
    return [(c["kind"], c["names"], c["message"]) for c in result.json["changes"]]


def drift(cli, *arguments):
    result = cli("lint", *arguments, "--select", "baseline-drift", "--format", "json")
    assert result.code == bool(result.model["findings"]), result.err
    return result.model


BLOCKS = ["blocks.0", "blocks.1"]


@pytest.mark.parametrize(
    ("edit", "kind", "names", "message"),
    [
        ("class", "type", ["blocks.0.act", "blocks.1.act"], "GELU → Sigmoid"),
        ("eps", "setting", ["blocks.0.norm", "blocks.1.norm"], "eps 1e-05 → 1e-06"),
        ("stride", "setting", ["conv"], "stride [1, 1] → [2, 2]"),
        ("residual", "operators", BLOCKS, "no longer add(input, mul)"),
        ("rewired", "operators", BLOCKS, "add(input, mul) → add(mul, norm)"),
        ("function", "operators", [""], "relu(conv) → silu(conv)"),
        ("axis", "operators", BLOCKS, "softmax(act; dim=-1) → softmax(act; dim=1)"),
        ("scale", "operators", BLOCKS, "mul(softmax; 0.5) → mul(softmax; 0.25)"),
        ("output", "output-shape", [""], "*×16×4 → *×64"),
    ],
)
def test_each_edit_is_a_drift(cli, edit, kind, names, message):
    assert cli("snapshot", *EDITABLE, "-o", "base.json").code == 0
    found = changes(cli, "base.json", *EDITABLE, "--init", f"edit={edit}")
    assert found[0] == (kind, names, message)
    assert [kind for kind, *_ in found[1:]] == ["output-shape"] * (edit == "stride")
    linted = drift(cli, *EDITABLE, "--init", f"edit={edit}", "--baseline", "base.json")
    assert message in linted["findings"][0]["message"]


def test_another_spelling_of_the_same_work_is_no_drift(cli):
    assert (
        cli("snapshot", *EDITABLE).out == cli("snapshot", *EDITABLE, "--init", "edit=respelled").out
    )


@pytest.mark.parametrize("batch", [1, 2, 8])
def test_the_same_bytes_from_every_batch_size_seed_and_torch(cli, batch):
    taken = cli("snapshot", f"{MODELS}:Broad", "--input", f"{batch}x3x9x9", "--seed", batch)
    assert taken.out == BROAD.read_text()


def test_stored_wiring_and_digests_of_code_still_hold(cli):
    """Users have committed such files, so this one is never written again."""
    stored = MODELS.with_name("schema-2-digests.json")
    assert cli("snapshot", f"{MODELS}:Gated", "--input", "2x5x4").out == stored.read_text()


def test_other_inputs_are_no_drift_and_still_show_an_edit(cli):
    assert cli("snapshot", *EDITABLE, "-o", "base.json").code == 0
    for options in (("--input", "2x3x13x13"), ("--input", "2x3x9x9", "--fake")):
        linted = drift(cli, f"{MODELS}:Broad", *options, "--baseline", BROAD)
        assert linted["findings"] == []
        assert "not compared" in linted["notes"][-1]
    larger = (EDITABLE[0], "--input", "2x3x6x6", "--init", "edit=residual")
    assert changes(cli, "base.json", *larger) == [("operators", BLOCKS, "no longer add")]


@pytest.mark.parametrize(
    ("model", "init"),
    [
        *(("LayerDrop", f"coin={coin}") for coin in ("torch", "python", "numpy", "own")),
        *(("Experts", f"how={how}") for how in ("mask", "rows", "each")),
    ],
)
def test_layer_drop_and_routing_are_no_drift_and_hide_no_edit(cli, model, init):
    target = (f"{MODELS}:{model}", "--init", init, "--input", "3x4")
    taken = {cli("snapshot", *target, "--seed", seed).out for seed in range(4)}
    assert len(taken) == 1
    Path("base.json").write_text(taken.pop())
    assert drift(cli, *target, "--baseline", "base.json", "--seed", 9)["findings"] == []
    ((kind, _, message),) = changes(cli, "base.json", *target, "--init", "residual=False")
    assert (kind, message) == ("operators", "no longer add(fc, input)")


def test_a_branch_on_values_is_no_drift(cli):
    target, ran = f"{MODELS}:Either", set()
    assert cli("snapshot", target, "-o", "base.json").code == 0
    for seed in range(1, 6):
        linted = drift(cli, target, "--baseline", "base.json", "--seed", seed)
        assert linted["findings"] == []
        ran.add(linted["calls"][2]["fqn"])
    assert ran == {"left", "right"}


@pytest.mark.parametrize("form", ["traced.pt", "exported.pt2"])
def test_a_graph_has_its_operators_too(cli, form):
    for name, edit, batch in (("a", None, 2), ("b", None, 3), ("c", "function", 2)):
        net, x = architectures.Editable(edit), torch.randn(batch, 3, 4, 4)
        net.blocks = torch.nn.ModuleList()  # its assertion cannot be exported
        if form == "traced.pt":
            torch.jit.trace(net, x).save(form)
        else:
            torch.export.save(torch.export.export(net, (x,)), form)
        assert cli("snapshot", form, "--trust", "-o", f"{name}.json").code == 0
    assert changes(cli, "a.json", "b.json") == []
    assert changes(cli, "a.json", "c.json") == [("operators", [""], "relu(conv) → silu(conv)")]


def test_torchs_own_helpers_count_by_their_names_and_not_by_their_insides(cli):
    target = f"{MODELS}:Sampling"
    taken = cli("snapshot", target)
    assert taken.out == cli("snapshot", target, "--init", "validate=False").out
    assert "add(input, out)" in taken.json["operators"][""]
    assert "Laplace.rsample" in changes(cli, target, "--init-b", "kind=Laplace")[0][2]


def test_a_file_shows_its_classes_without_running(cli):
    for name, act in (("a.pt", torch.nn.GELU), ("b.pt", torch.nn.Sigmoid)):
        torch.save(torch.nn.Sequential(torch.nn.Linear(2, 2), act()), name)
    assert changes(cli, "a.pt", "b.pt") == [("type", ["1"], "GELU → Sigmoid")]


def test_schema_1_is_compared_on_what_it_holds_and_says_so(cli):
    new = cli("snapshot", *EDITABLE).json
    old = {key: new[key] for key in ("modinspect", "source", "mode", "tensors", "ties", "calls")}
    Path("old.json").write_text(json.dumps(old | {"schema": 1}))
    linted = drift(cli, *EDITABLE, "--init", "edit=class", "--baseline", "old.json")
    assert (linted["findings"], linted["skipped"]) == ([], [])
    assert "class, settings, output shapes and operators" in linted["notes"][-1]
    result = cli("diff", "old.json", *EDITABLE, "--init", "edit=residual")
    assert result.code == 0
    assert "schema 1" in result.out


def test_schema_1_keeps_the_calls_of_the_seeded_step(cli):
    target = (f"{MODELS}:LayerDrop", "--input", "3x4")
    old = cli("snapshot", *target).json | {"schema": 1, "modules": None, "operators": None}
    old["calls"] = [
        call["fqn"] for call in cli("trace", *target, "--format", "json").model["calls"]
    ]
    Path("old.json").write_text(json.dumps(old))
    assert drift(cli, *target, "--baseline", "old.json")["findings"] == []
    assert cli("snapshot", *target, "-o", "new.json").code == 0
    assert changes(cli, "old.json", "new.json") == []


@pytest.mark.parametrize("how", ["chunk", "index", "slice", "weights", "keywords", "by hand"])
def test_swapping_query_key_and_value_is_a_drift(cli, how):
    target = (f"{MODELS}:Attending", "--init", f"how={how}", "--input", "2x5x4")
    taken = cli("snapshot", *target)
    Path("base.json").write_text(taken.out)
    assert changes(cli, "base.json", *target[:-1], "3x5x4", "--seed", 3) == []
    for order in ("kqv", "qvk", "qkk"):
        found = changes(cli, "base.json", *target, "--init", f"order={order}")
        assert [(kind, names) for kind, names, _ in found] == [("operators", [""])]
    older = taken.json
    del older["modules"][""]["wiring"]
    Path("older.json").write_text(json.dumps(older))
    result = cli("diff", "older.json", *target)
    assert result.code == 0 and "write it again" in " ".join(result.out.split())


PAST_A_BRANCH = """
import random, torch
from torch import nn
SCALE = 2
def finish(x):
    return x.relu() * SCALE
class Rare(nn.Module):
    def forward(self, x):
        return x.tanh()
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rare, self.fc = Rare(), nn.Linear(8, 8)
    def forward(self, x):
        if CHOICE:
            x = self.rare(x)
        hidden = self.fc(x)
        return finish(hidden + x)
"""


@pytest.mark.parametrize("choice", ["torch.rand(()) > 2", "random.random() > 2", "x.sum() > 1e9"])
def test_an_edit_past_a_branch_is_a_drift(cli, choice):
    source = PAST_A_BRANCH.replace("CHOICE", choice)
    edits = {
        ("hidden", "state"): False,
        ("x = self.rare(x)", "x = self.rare(\n x)  # seldom"): False,
        ("hidden + x", "hidden"): True,
        ("relu", "sigmoid"): True,
        ("SCALE = 2", "SCALE = 3"): True,
        ("tanh", "exp"): True,
        (choice, "False"): True,
    }
    Path("net.py").write_text(source)
    assert cli("snapshot", "net.py:Net", "-o", "base.json").code == 0
    for number, (edit, drifts) in enumerate(edits.items()):
        Path(f"net{number}.py").write_text(source.replace(*edit))
        linted = drift(cli, f"net{number}.py:Net", "--baseline", "base.json", "--seed", number)
        assert bool(linted["findings"]) == drifts, edit
