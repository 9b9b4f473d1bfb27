import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from modinspect.compare import read_snapshot
from modinspect.errors import InspectError
from tests.baselines.models import Net, build

pytestmark = pytest.mark.usefixtures("in_tmp_path")

HERE = Path(__file__).parent
MODELS = HERE / "models.py"
BUILD = f"{MODELS}:build"
# Written by the first release. Never write it again: every later release must open it.
FIRST_RELEASE = HERE / "schema-1.json"

DRIFTS = [
    ("tied=False", "untied", "head.weight"),
    ("hidden=9", "shape", "second.0.weight"),
    ("dtype=bfloat16", "dtype", "first.weight"),
    ("frozen=True", "frozen", "first.weight"),
    ("dead=True", "added", "aux.weight"),
    ("swapped=True", "call-order", "second"),
]


def test_a_snapshot_holds_what_torch_says(cli):
    net, ids = build(frozen=True)
    called = []
    for fqn, module in net.named_modules():
        module.register_forward_pre_hook(lambda *_, fqn=fqn: called.append(fqn))
    net(ids)
    tensors = dict(net.named_parameters(remove_duplicate=False)) | dict(net.named_buffers())

    snapshot = cli("snapshot", BUILD, "--init", "frozen=True").json
    assert snapshot["calls"] == called
    assert snapshot["ties"] == [{"names": ["emb.weight", "head.weight"], "relation": "object"}]
    assert {
        name: (tensor["shape"], f"torch.{tensor['dtype']}", tensor["trainable"])
        for name, tensor in snapshot["tensors"].items()
    } == {name: (list(t.shape), str(t.dtype), t.requires_grad) for name, t in tensors.items()}


def test_the_same_bytes_from_any_folder_and_seed(cli, process):
    assert cli("snapshot", BUILD, "-o", "here.json", "--seed", "1").code == 0
    elsewhere = process("snapshot", "models.py:build", cwd=HERE, env={"PYTHONHASHSEED": "7"})
    assert Path("here.json").read_bytes() == elsewhere.out.encode()


def test_one_change_is_one_line(cli):
    before = cli("snapshot", BUILD).out.splitlines()
    after = cli("snapshot", BUILD, "--init", "dead=True").out.splitlines()
    assert len(after) == len(before) + 3  # two tensors and their module


def test_the_first_releases_snapshot_still_matches(cli):
    assert read_snapshot(FIRST_RELEASE).calls[:3] == ("", "emb", "first")
    assert cli("diff", FIRST_RELEASE, BUILD).code == 0


@pytest.mark.parametrize(("init", "kind", "name"), DRIFTS)
def test_each_drift_is_named(cli, init, kind, name):
    result = cli("diff", FIRST_RELEASE, BUILD, "--init", init, "--format", "json")
    assert result.code == 1
    assert {change["kind"] for change in result.json["changes"]} == {kind}
    assert any(name in change["names"] for change in result.json["changes"])

    result = cli("lint", BUILD, "--init", init, "--baseline", FIRST_RELEASE, "--format", "json")
    rule = "broken-tie" if kind == "untied" else "baseline-drift"
    assert result.code == 1
    (finding,) = (each for each in result.model["findings"] if each["rule"] == rule)
    assert name in finding["subjects"]


def test_retraining_is_no_drift(cli):
    net, ids = build()
    net(ids).square().sum().backward()
    torch.optim.SGD(net.parameters(), lr=0.1).step()
    torch.save(net.state_dict(), "retrained.pt")
    for how in ((), ("--model", BUILD)):
        result = cli("lint", "retrained.pt", *how, "--baseline", FIRST_RELEASE)
        assert result.code == 0, result


def test_code_runs_in_the_mode_of_the_snapshot(cli):
    target = f"{MODELS}:AuxiliaryHead"
    assert cli("snapshot", target, "--mode", "eval", "-o", "eval.json").code == 0
    assert cli("diff", "eval.json", target).code == 0
    assert "newly called" in cli("diff", "eval.json", target, "--init", "always=True").out


def test_a_forward_that_needs_autograd_matches_its_own_snapshot(cli):
    target = f"{MODELS}:Forces"
    assert cli("snapshot", target, "-o", "forces.json").code == 0
    result = cli("lint", target, "--baseline", "forces.json", "--select", "baseline-drift")
    assert result.code == 0, result


def test_what_weights_cannot_tell_is_null(cli):
    save_file({"w": torch.ones(2)}, "w.safetensors")
    snapshot = cli("snapshot", "w.safetensors").json
    assert (snapshot["ties"], snapshot["calls"], snapshot["mode"]) == (None, None, None)
    assert snapshot["tensors"]["w"]["trainable"] is None


def test_a_scripted_file_has_the_order_of_its_source(cli):
    torch.jit.script(Net(swapped=True)).save("scripted.pt")
    assert cli("snapshot", "scripted.pt", "--input", "2x3:int64", "-o", "s.json").code == 0
    changes = cli("diff", FIRST_RELEASE, "s.json", "--format", "json").json["changes"]
    assert [(c["kind"], c["names"]) for c in changes] == [("call-order", ["first", "second"])]


def test_a_failed_run_leaves_the_old_file(cli):
    Path("base.json").write_text(old := '{"modinspect": "snapshot"}')
    result = cli("snapshot", f"{MODELS}:with_bad_inputs", "-o", "base.json")
    assert (result.code, Path("base.json").read_text()) == (2, old)
    assert "emb" in result.err


def test_the_model_is_never_overwritten(cli):
    torch.save({"w": torch.ones(2)}, "w.pt")
    assert cli("snapshot", "w.pt", "-o", "w.pt").code == 2
    assert torch.load("w.pt").keys() == {"w"}


def test_a_bare_snapshot_rewrites_each_configured_baseline(cli):
    for name in "abc":
        torch.save({name: torch.ones(2)}, f"{name}.pt")
    assert "Name one of a.pt, b.pt, c.pt" in cli("snapshot").err
    Path("pyproject.toml").write_text(
        '[tool.modinspect]\nmodels = [{ target = "a.pt", baseline = "a.json" }, "b.pt",'
        '{ target = "c.pt", baseline = "c.json" }]'
    )
    assert cli("snapshot").code == 0
    written = {path.name: list(read_snapshot(path).tensors) for path in Path().glob("*.json")}
    assert written == {"a.json": ["a"], "c.json": ["c"]}
    assert cli("snapshot", "-o", "one.json").code == 2


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: json.dumps(json.loads(text), indent=4, sort_keys=True),
    ],
)
def test_a_snapshot_as_checkouts_and_formatters_leave_it(resave):
    Path("copy.json").write_bytes(resave(FIRST_RELEASE.read_text()).encode())
    assert read_snapshot(Path("copy.json")) == read_snapshot(FIRST_RELEASE)
    Path("copy.json").write_text(FIRST_RELEASE.read_text(), encoding="utf-16")
    assert read_snapshot(Path("copy.json")) == read_snapshot(FIRST_RELEASE)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"schema": 1', '"schema": 3', "Upgrade modinspect"),
        ('"schema": 1', '"schema": null', "damaged"),
        ('  "ties"', '<<<<<<< HEAD\n  "ties"', "merge conflict"),
        ("[8, 4]", '"8x4"', "damaged"),
        ("]\n}", "", "damaged"),
        ('"snapshot"', '"other"', "not a snapshot"),
        ('{\n  "modinspect"', '// ours\n{\n  "modinspect"', "comment on line 1"),
        ('{\n  "modinspect"', '{\n  # ours\n  "modinspect"', "comment on line 2"),
        ('"train",', '"train", /* ours */', "comment on line 5"),
    ],
)
def test_an_unreadable_snapshot_names_the_cause(old, new, cause):
    Path("copy.json").write_text(FIRST_RELEASE.read_text().replace(old, new))
    with pytest.raises(InspectError, match=cause):
        read_snapshot(Path("copy.json"))


def test_a_missing_snapshot_says_how_to_make_one():
    with pytest.raises(InspectError, match="modinspect snapshot TARGET -o none"):
        read_snapshot(Path("none"))
