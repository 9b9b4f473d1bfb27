"""Which model, section and options each side of a diff gets, and how its weights are matched."""

from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from safetensors.torch import save_file
from torch import nn

from modinspect.compare.renames import Renames
from tests.baselines import models, pairs

pytestmark = [pytest.mark.usefixtures("in_tmp_path"), pytest.mark.filterwarnings("ignore")]

BUILD = f"{models.__file__}:build"


def test_snapshot_lint_and_diff_all_apply_the_targets_table(cli):
    table = f"{{ target = '{BUILD}', init = 'hidden=9', baseline = 'base.json' }}"
    Path("pyproject.toml").write_text(f"[tool.modinspect]\nmodels = [{table}]")
    assert cli("snapshot", BUILD, "-o", "base.json").code == 0
    assert '"shape": [9, 4]' in Path("base.json").read_text()
    assert cli("lint", BUILD, "--select", "baseline-drift").code == 0
    assert cli("diff", "base.json", BUILD).code == 0
    assert cli("diff", "base.json", BUILD, "--init", "hidden=6").code == 1


def test_a_broken_config_stops_no_diff_of_files(cli):
    torch.save(models.Net().state_dict(), "w.pt")
    assert cli("snapshot", "w.pt", "-o", "w.json").code == 0
    Path("pyproject.toml").write_text("[tool.modinspect]\nmodles = []")
    assert cli("diff", "w.pt", "w.pt").code == 0
    assert "config was not applied" in cli("diff", "w.json", "w.pt").out
    assert cli("diff", "w.json", BUILD).code == 2


def test_key_goes_to_the_side_that_has_sections(cli):
    ema = models.Net().state_dict()
    torch.save({"model": models.Net(hidden=9).state_dict(), "ema": ema}, "ck.pt")
    torch.save(ema, "release.pt")
    for other in (BUILD, "release.pt"):
        assert cli("diff", "ck.pt", other).code == 1
        assert cli("diff", "ck.pt", other, "--key", "ema").code == 0
    assert cli("diff", "ck.pt", "--key-a", "model", "--key-b", "ema").code == 1
    assert cli("diff", "release.pt", BUILD, "--key", "ema").code == 2


def test_every_model_of_a_checkpoint_is_compared(cli):
    parts = {"G": nn.Linear(4, 4), "D": nn.Linear(4, 1)}

    def save(path):
        torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": 1}, path)

    save("a.pt")
    nn.init.ones_(parts["D"].weight)
    save("b.pt")
    report = cli("diff", "a.pt", "b.pt", "--values", "--format", "json").json
    assert [change["names"] for change in report["changes"]] == [["D.weight"]]
    assert sorted(report["unchanged"]) == ["D.bias", "G.bias", "G.weight"]
    parts["D"] = nn.Linear(4, 2)
    save("c.pt")
    assert "D.weight" in cli("diff", "a.pt", "c.pt").out
    torch.save(parts["G"].state_dict(), "g.pt")
    assert "also holds D" in cli("diff", "a.pt", "g.pt", "--values").out


def test_values_find_a_weight_that_was_renamed_and_transposed(cli):
    for name, make in (("a.safetensors", pairs.Reference), ("b.safetensors", pairs.Port)):
        torch.manual_seed(0)
        save_file(state := make().state_dict(), name)
    report = cli("diff", "a.safetensors", "b.safetensors", "--values", "--format", "json").json
    assert {change["kind"] for change in report["changes"]} == {"renamed", "shape"}
    assert set(report["unchanged"]) == set(state)


def test_a_square_weight_that_was_transposed_in_place_has_moved(cli):
    weight = torch.randn(6, 6)
    torch.save({"w": weight}, "a.pt")
    torch.save({"w": weight.T}, "b.pt")
    (change,) = cli("diff", "a.pt", "b.pt", "--values", "--format", "json").json["changes"]
    assert (change["kind"], change["movement"]["changed"]) == ("values", 30)
    assert "the other's transpose" in change["message"]


def test_values_match_a_quantized_weight_with_its_source(cli):
    net = pairs.mlp()
    nn.init.zeros_(net[0].bias)
    small = torch.ao.quantization.quantize_dynamic(net)
    torch.save(net.state_dict(), "a.pt")
    torch.save(small.state_dict(), "b.pt")
    report = cli("diff", "a.pt", "b.pt", "--values", "--format", "json").json
    steps = [change["movement"]["max_abs"] for change in report["changes"] if "movement" in change]
    errors = [
        (small[n].weight().dequantize() - net[n].weight).abs().max().item() for n in (0, 2, 4)
    ]
    assert steps == pytest.approx(errors, rel=1e-4)
    assert len(report["unchanged"]) == 3
    assert "removed" not in {change["kind"] for change in report["changes"]}


def test_renames_as_prefixes():
    before = {"enc.fc.weight": (2, 3), "enc.fc.bias": (2,), "norm.gamma": (5,)}
    after = {"body.fc.weight": (2, 3), "body.fc.bias": (2,), "norm.weight": (5,)}
    assert set(Renames(before, after).prefixes()) == {
        ("enc.", "body."),
        ("norm.gamma", "norm.weight"),
    }


def test_markdown_has_the_change_in_parameters_and_keeps_names_as_text(cli):
    was, now = (sum(p.numel() for p in models.Net(dead=d).parameters()) for d in (False, True))
    assert cli("snapshot", BUILD, "-o", "base.json").code == 0
    summary = cli("diff", "base.json", BUILD, "--init", "dead=True", "--format", "markdown").out
    assert f"Parameters: {was} → {now} (+{now - was}, +{now / was - 1:.1%})." in summary
    torch.save({"w": torch.ones(1)}, "a.pt")
    torch.save({"w": torch.ones(1), "`<b>x</b>|[y](z)": torch.ones(2)}, "b.pt")
    page = (
        MarkdownIt().enable("table").render(cli("diff", "a.pt", "b.pt", "--format", "markdown").out)
    )
    assert "<td>`&lt;b&gt;x&lt;/b&gt;|[y](z)</td>" in page
