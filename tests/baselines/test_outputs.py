"""`diff --outputs` on pairs whose first difference is known by construction."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import modinspect
from tests.baselines import pairs

pytestmark = [pytest.mark.usefixtures("in_tmp_path"), pytest.mark.filterwarnings("ignore")]

PAIRS = Path(pairs.__file__)
IMAGE = ("--input", "2x3x8x8")


@pytest.fixture
def run(cli):
    def run(*arguments):
        words = [f"{PAIRS}{word}" if word.startswith(":") else word for word in arguments]
        result = cli("diff", "--outputs", *words, "--format", "json")
        assert result.code < 2, result.err
        assert result.code == (not result.json["outputs"]["agree"])
        return result.json

    return run


def calls(report, verdict):
    rows = report["outputs"]["calls"]
    return {(row["before"], row["after"]): row for row in rows if row["verdict"] == verdict}


def first(report):
    (change,) = report["changes"]
    assert change["kind"] == "outputs"
    return tuple(change["names"]), change["message"]


def built(make, **init):
    torch.manual_seed(0)
    return make(**init).eval()


def test_a_right_port_agrees_call_by_call(run):
    report = run(":Reference", ":Port")
    assert report["changes"] == []
    expected = {("h.1.c_fc", "blocks.1.up"), ("h.2", "blocks.2"), ("lm_head", "head"), ("", "")}
    assert calls(report, "agrees").keys() >= expected
    assert ("h.0.act", None) in calls(report, "unpaired")


@pytest.mark.parametrize(
    ("fault", "names", "cause"),
    [
        ("untransposed", ("h.1.c_proj", "blocks.1.out"), "agree. The weight is the other's transp"),
        ("reshaped", ("h.1.c_down", "blocks.1.down"), "same values in another order"),
        ("bias", ("h.1.c_fc", "blocks.1.up"), "The bias differs by up to 1."),
        ("eps", ("h.1.ln", "blocks.1.norm"), "eps is 1e-05 in A and 0.1 in B"),
        ("small eps", ("h.1.ln", "blocks.1.norm"), "eps is 1e-05 in A and 0.0003 in B"),
        ("relu", ("h.1.c_down", "blocks.1.down"), "only A runs gelu, and only B runs relu"),
        ("residual", ("h.1", "blocks.1"), "only A runs add"),
    ],
)
def test_one_fault_is_named_with_its_cause(run, fault, names, cause):
    report = run(":Reference", ":Port", "--init-b", f"faults=[None, {fault!r}, None]")
    assert first(report)[0] == names
    assert cause in first(report)[1]
    assert list(calls(report, "differs")) == [names]
    assert ("h.0", "blocks.0") in calls(report, "agrees")
    assert ("", "") in calls(report, "inherits")


def test_a_second_fault_is_told_from_what_the_first_hands_on(run):
    report = run(":Reference", ":Port", "--init-b", "faults=['untransposed', None, 'eps']")
    made = [("h.0.c_proj", "blocks.0.out"), ("h.2.ln", "blocks.2.norm")]
    assert list(calls(report, "differs")) == made
    assert ("h.1.c_proj", "blocks.1.out") in calls(report, "inherits")


def test_sizes_and_given_tolerances_against_torch(run):
    ids, faults = torch.randint(20, (3, 5)), ["bias", None, None]
    torch.save(ids, "ids.pt")
    old, new = built(pairs.Reference)(ids)["logits"], built(pairs.Port, faults=faults)(ids)
    largest = (old - new).abs().max().item()
    arguments = (":Reference", ":Port", "--init-b", f"faults={faults}", "--input-file", "ids.pt")
    (returned,) = run(*arguments)["outputs"]["returned"]
    assert returned["max_abs"] == pytest.approx(largest, rel=1e-5)
    assert returned["relative"] == pytest.approx(((old - new).norm() / old.norm()).item(), rel=1e-2)
    for atol, rtol in ((largest * 1.01, 0), (largest * 0.99, 0), (0, 1e4), (0.1, 0.1)):
        report = run(*arguments, "--atol", str(atol), "--rtol", str(rtol))
        assert report["outputs"]["agree"] == torch.allclose(new, old, rtol, atol)


@pytest.mark.parametrize("form", ["scripted.pt", "traced.pt", "exported.pt2"])
def test_graphs_against_their_source(run, form):
    net, x = built(pairs.convolutions), torch.randn(2, 3, 8, 8)
    for path in (form, f"wrong-{form}"):
        if form == "exported.pt2":
            torch.export.save(torch.export.export(net, (x,)), path)
        else:
            (torch.jit.trace(net, x) if form == "traced.pt" else torch.jit.script(net)).save(path)
        net[4].eps = 0.5
    assert len(calls(run(":convolutions", form, "--trust", *IMAGE), "agrees")) == len(net) + 1
    names, message = first(run(f"wrong-{form}", ":convolutions", "--trust", *IMAGE))
    assert names == ("4", "4")
    assert "0.5" in message


@pytest.mark.parametrize(("renumbered", "partner"), [(False, "3"), (True, "2")])
def test_folded_batchnorm(run, renumbered, partner):
    arguments = (":convolutions", ":folded", "--init-b", f"renumbered={renumbered}", *IMAGE)
    assert ("4", partner) in calls(run(*arguments), "agrees")
    wrong = run(*arguments, "--init-b", "wrongly=3")
    assert list(calls(wrong, "differs")) == [("4", partner)]
    assert "folded" in first(wrong)[1]
    assert "stride is [2, 2] in A" in first(run(*arguments, "--init-a", "stride=2"))[1]


def test_a_statically_quantized_layer_stands_for_the_three_that_it_took_in(run):
    arguments = (":convolutions", ":statically_quantized", *IMAGE)
    report = run(*arguments)
    assert calls(report, "agrees").keys() >= {("2", "1"), ("5", "4"), ("8", "7")}
    assert "calibrated" in report["notes"][-1]
    assert list(calls(run(*arguments, "--init-b", "broken=True"), "differs")) == [("5", "4")]


def test_a_branch_that_starts_at_zero_is_blamed_where_it_is(run):
    report = run(":branches", "--init-a", "scale=0", "--init-b", "scale=1", "--input", "3x4")
    assert list(calls(report, "differs")) == [("0.norm", "0.norm"), ("1.norm", "1.norm")]
    assert not calls(report, "harmless")


@pytest.mark.parametrize(
    ("stock", "fault", "cause"),
    [
        (False, "table", "table differs by up to"),
        (False, "heads", "attention takes 2×2×5×4 in A and 2×4×5×2 in B"),
        (False, "causal", "only B runs scaled_dot_product_attention(is_causal=True)"),
        (False, "last", "It is given 2×5×8 in A and 2×1×8 in B."),
        (True, "transposed", "out.weight ↔ attention.out_proj.weight is the other's transpose."),
    ],
)
def test_a_cause_between_calls(run, stock, fault, cause):
    arguments = (":Heads", "--input", "2x5x8", "--init-b", f"stock={stock}")
    assert run(*arguments)["changes"] == []
    assert cause in first(run(*arguments, "--init-b", f"fault={fault}"))[1]


def test_a_merged_adapter_stands_for_the_whole_adapted_layer(run):
    arguments = (":adapted", "--input", "2x5x8", "--init-b")
    assert run(*arguments, "merged_by=1")["changes"] == []
    names = ("wrapped.body.attention.v", "body.attention.v")
    assert list(calls(run(*arguments, "merged_by=2"), "differs")) == [names]


def test_a_second_output_of_another_size_is_a_difference(run):
    names, message = first(run(":Routed", "--init-b", "k=1"))
    assert names == ("router", "router")
    assert "k is 2 in A and 1 in B" in message


def test_another_shape_is_blamed_once(run):
    report = run(":convolutions", "--init-b", "stride=2", *IMAGE)
    assert list(calls(report, "differs")) == [("3", "3")]
    assert "stride is [1, 1] in A and [2, 2] in B" in first(report)[1]


def test_fused_projections(run):
    arguments = (":Attention", "--init-b", "fused=True", "--input", "2x5x8")
    assert run(*arguments)["changes"] == []
    assert first(run(*arguments, "--init-b", "shifted=out"))[0] == ("out", "out")
    assert first(run(*arguments, "--init-b", "shifted=k"))[0] == ("k", "qkv")


def test_swapped_weights_are_blamed_and_not_paired_crosswise(run):
    report = run(":Attention", "--init-b", "swapped=True", "--input", "2x5x8")
    assert list(calls(report, "differs")) == [("q", "q"), ("k", "k")]


def test_channels_last(run):
    assert ("mix", "mix") in calls(run(":Patches", "--init-b", "last=True", *IMAGE), "agrees")


def test_the_tolerance_follows_the_coarser_dtype(run):
    assert run(":mlp", ":quantized")["outputs"]["precision"] == "int8"
    assert run(":mlp", ":quantized")["outputs"]["agree"]
    assert first(run(":mlp", ":quantized", "--init-b", "broken=True"))[0] == ("2", "2")
    report = run(":mlp", "--as", "bf16")
    assert (report["outputs"]["precision"], report["changes"]) == ("bfloat16", [])
    assert all(1e-4 < row["relative"] < 2e-2 for row in report["outputs"]["calls"])
    assert run(":mlp", "--as", "bf16", "--atol", "1e-5", "--rtol", "0")["changes"]


def test_rounding_is_not_blamed_on_the_inputs(run):
    report = run(":mlp", "--as", "bf16", "--atol", "1e-5", "--rtol", "0")
    assert all("Its inputs agree" in row["cause"] for row in calls(report, "differs").values())
    assert first(report)[1].endswith("B rounds to bfloat16.")


def test_an_overflow_in_float16_is_named(run):
    net = built(pairs.mlp)
    net[0].weight.data *= 1e3
    net[2].weight.data *= 1e4
    torch.save(net, "large.pt")
    names, message = first(run("large.pt", "--as", "float16"))
    assert names == ("2", "2")
    assert "finite on one side only" in message


def test_a_half_model_gets_inputs_of_its_own_dtype(run):
    torch.save(built(pairs.mlp).half(), "half.pt")
    assert run(":mlp", "half.pt")["outputs"]["agree"]


@pytest.mark.parametrize(
    ("before", "after", "agree"),
    [
        ("both", "swapped", False),
        ("both", "first", False),
        ("first", "both", False),
        ("both", "named", True),
        ("named", "named backwards", True),
        ("both", "cut", False),
        ("both", "nan", False),
        ("nan", "nan", True),
        ("masked", "masked and shifted", False),
        ("one", "two", False),
    ],
)
def test_what_the_models_return(run, before, after, agree):
    report = run(":Returning", "--init-a", f"what={before}", "--init-b", f"what={after}")
    assert report["outputs"]["agree"] == agree
    assert ("returns output 1." in str(report["changes"])) == ("first" in (before, after))


def test_each_side_has_its_own_model_key_and_init(run):
    state = built(pairs.Reference).state_dict()
    torch.save({"model": pairs.Reference().state_dict(), "ema": state}, "training.pt")
    save_file(built(pairs.Port).state_dict(), "port.safetensors")
    sides = ("training.pt", "port.safetensors", "--model-a", ":Reference", "--model-b", ":Port")
    assert run(*sides, "--key-a", "ema")["outputs"]["agree"]
    assert run(*sides, "--key", "ema")["outputs"]["agree"]
    assert not run(*sides)["outputs"]["agree"]
    assert run("training.pt", ":Port", "--model", ":Reference", "--key", "ema")["outputs"]["agree"]


def test_the_exit_code_is_about_outputs_alone(run):
    report = run(":Reference", ":Port", "--values")
    assert report["outputs"]["agree"]
    assert "renamed" in {change["kind"] for change in report["changes"]}


def test_train_mode_is_used_when_asked_for(run):
    assert first(run(":Reference", ":Port", "--mode", "train"))[0] == ("h.0", "blocks.0")


def test_a_weight_that_a_call_returns_is_never_written_to():
    nets = built(pairs.WithPositions), built(pairs.WithPositions, shift=1.0)
    table = nets[1].positions.table.clone()
    report = modinspect.diff(*nets, input="2x4", outputs=True)
    assert [row.before for row in report.outputs.calls if row.verdict == "differs"] == ["positions"]
    assert torch.equal(nets[1].positions.table, table)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((":mlp", "--outputs"), "two targets"),
        ((":mlp", "--as", "bf16"), "add --outputs"),
        ((":mlp", "--outputs", "--as", "int8"), "--as takes one of"),
        ((":mlp", ":mlp", "--outputs", "--atol", "nan"), "from 0 up"),
        ((":mlp", ":mlp", "--outputs", "--fake"), "without any"),
        ((":mlp", ":Returning", "--outputs"), "same inputs"),
        ((":Returning", ":Returning", "--outputs", "--init", "what=nothing"), "no values"),
        ((":Returning", ":Returning", "--outputs", "--init", "what=only nan"), "only NaN"),
    ],
)
def test_what_cannot_be_compared_is_an_error(cli, arguments, cause):
    result = cli("diff", *(f"{PAIRS}{a}" if a.startswith(":") else a for a in arguments))
    assert (result.code, result.out) == (2, "")
    assert cause in result.err


def test_a_model_that_ends_the_process_is_no_agreement(process):
    unruly = PAIRS.parent.parent / "verdict" / "unruly.py"
    result = process("diff", "--outputs", f"{unruly}:Sound", f"{unruly}:Vanishes", "--input=2x4")
    assert result.code == 2 and "exited with code 0" in result.err


def test_text_and_markdown(cli):
    sides = (
        f"{PAIRS}:Reference",
        f"{PAIRS}:Port",
        "--init-b",
        "faults=['untransposed', None, None]",
    )
    text = cli("diff", "--outputs", *sides).out
    assert "✓ h.0.c_down ↔ blocks.0.down\n✗ h.0.c_proj ↔ blocks.0.out   differs by " in text
    assert "\n  Its inputs agree. The weight is the other's transpose.\n" in text
    summary = cli("diff", "--outputs", *sides, "--format", "markdown").out
    assert "| `h.0.c_proj ↔ blocks.0.out` | differs by " in summary
    assert "Error by depth" in cli("diff", "--outputs", sides[0], "--as", "float16").out
