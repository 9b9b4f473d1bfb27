"""A pass of `diff --outputs` must be true, and a sound port, export or cast must get one."""

import copy
import json
from collections import namedtuple
from dataclasses import make_dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import modinspect
from modinspect.runtime.model.float32 import float32_runs_as
from tests.baselines import pairs, shipping
from tests.baselines.shipping import Caching, Formula, ListCache, Pooling, Skip, detection
from tests.conftest import ROOT

pytestmark = [pytest.mark.usefixtures("in_tmp_path"), pytest.mark.filterwarnings("ignore")]

ROWS = {"input": "2x20x8"}
SOURCE = Path(shipping.__file__)


def compared(*arguments, **options):
    return modinspect.diff(*arguments, outputs=True, **options).outputs


def verdicts(outputs, purpose):
    return {trial.verdict for trial in outputs.trials if trial.purpose == purpose}


def line_of(comment):
    lines = SOURCE.read_text().splitlines()
    return f"shipping.py:{next(n for n, line in enumerate(lines, 1) if comment in line)}"


def quantized(net):
    return torch.ao.quantization.quantize_dynamic(net)


def first_flipped(y):
    return torch.cat([-y[..., :1], y[..., 1:]], -1)


@pytest.mark.parametrize("coarsen", [nn.Module.half, nn.Module.bfloat16, quantized])
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (detection, partial(detection, inverted=True)),
        (lambda y: detection(y).mT, lambda y: detection(y, inverted=True).mT),
        (lambda y: y.float() + 1000, lambda y: 1000 - y.float()),
        (
            lambda y: y * torch.tensor([1e-2, 1, 1, 1, 1, 1e3]),
            lambda y: first_flipped(y) * torch.tensor([1e-2, 1, 1, 1, 1, 1e3]),
        ),
        (lambda y: {"logits": 4 * y.float() - 100}, lambda y: {"logits": y.float() - 100}),
        (lambda y: y.softmax(-1), lambda y: first_flipped(y).softmax(-1)),
        (F.relu, lambda y: F.relu(first_flipped(y))),
    ],
)
def test_no_large_value_or_offset_excuses_the_rest(right, wrong, coarsen):
    assert compared(Formula(right), coarsen(Formula(right)), **ROWS).agree
    assert not compared(Formula(right), coarsen(Formula(wrong)), **ROWS).agree


def test_an_offset_excuses_nothing_in_float32_either():
    outputs = compared(Formula(lambda y: y + 1e4), Formula(lambda y: 1.05 * y + 1e4), **ROWS)
    assert not outputs.agree


def test_tensors_in_the_lists_of_a_returned_object_count():
    old, new = (Formula(lambda y, k=k: SimpleNamespace(boxes=[y, k * y])) for k in (2, 3))
    assert compared(old, old).agree
    outputs = compared(old, new)
    assert not outputs.agree and "mul(2)" in outputs.first_difference.cause


@pytest.mark.parametrize(
    "formula",
    [
        lambda y, k: namedtuple("Output", "y count")(y, k),
        lambda y, k: namedtuple("Output", "y seed")(y, k << 70),
        lambda y, k: make_dataclass("Output", ["y", "array"])(y, k * y.numpy()),
        lambda y, k: torch.sparse_coo_tensor([[0, k]], y[0, :2], (4,)),
        lambda y, k: torch.nested.nested_tensor([y[:k], y[k:]]),
    ],
)
def test_numbers_in_records_and_the_places_of_values_count(formula):
    old, new = (Formula(partial(formula, k=k)) for k in (1, 2))
    assert compared(old, old, torch.ones(4, 8)).agree
    outputs = compared(old, new, torch.ones(4, 8))
    assert (outputs.agree, outputs.first_difference.before) == (False, "")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("store", "cause"),
    [
        (ListCache, None),
        (lambda k, v: (k, v), None),
        (lambda k, v: ListCache(v, k), "Tensor 0 of the cache holds other values."),
        (lambda k, v: (k, 2 * v), "Tensor 1 of the cache holds other values."),
        (
            lambda k, v: ListCache(k, v[:, 1:]),
            "Tensor 1 of the cache is 2×5×8 in A and 2×4×8 in B.",
        ),
        (lambda k, v: ListCache(k), "The cache holds 2 tensors in A and 1 in B."),
    ],
)
def test_a_key_value_cache_counts(store, cause, dtype):
    ids = torch.arange(10).view(2, 5)
    outputs = compared(Caching(), Caching(store).to(dtype), (ids, torch.ones_like(ids)))
    assert (outputs.agree, outputs.first_difference.cause) == (cause is None, cause)
    assert [pair.before for pair in outputs.returned] == ["output 0", "ListCache"]


@pytest.mark.parametrize(
    "other",
    [{"store": lambda k, v: None}, {"store": lambda k, v: shipping.OwnCache(v, k)}, {"scale": 4}],
)
def test_a_cache_that_may_rightly_differ_is_left_out_with_a_note(other):
    report = modinspect.diff(Caching(), Caching(**other), outputs=True)
    assert not report.differs and "cache was left out" in report.notes[-1]


def test_the_spare_room_of_a_cache_does_not_count():
    def store(k, v, leftover):
        room = k.new_empty(len(k), 99, 8).fill_(leftover)  # whatever the memory held
        room[:, : k.shape[1]] = k
        return ListCache(room)

    old, new = (Caching(partial(store, leftover=n)) for n in (1, 9))
    report = modinspect.diff(old, new, outputs=True)
    assert not report.differs and "torch.empty" in report.notes[-1]


def test_a_returned_size_is_exported():
    assert compared(Formula(lambda y: (y, y.shape[0])), as_="exported", **ROWS).agree


def test_what_is_cached_for_padding_does_not_count():
    ids, mask = torch.arange(4).view(2, 2), torch.tensor([[1, 1], [1, 0]])
    zeroing = Caching(lambda k, v: ListCache(k, v * mask[..., None]))
    assert compared(Caching(), zeroing, (ids, mask)).agree
    assert not compared(Caching(), zeroing, (ids, torch.ones_like(mask))).agree


def test_a_cast_that_rounds_the_signal_away_fails():
    assert not compared(Formula(lambda y: y + 1000), as_="bfloat16", **ROWS).agree


def test_one_given_row_still_shows_an_inverted_score():
    nets = Formula(detection).half(), Formula(partial(detection, inverted=True)).half()
    assert not compared(*nets, torch.ones(1, 8).half()).agree
    assert compared(Formula(detection), nets[0], torch.ones(1, 8)).agree


def test_the_measures_of_scores_and_embeddings_against_torch():
    def both(y):
        return {"logits": y, "embedding": y}

    old, new = Formula(both, 40), Formula(lambda y: both(y + 0.5 * y.roll(1, -1)), 40)
    x = torch.randn(50, 8)
    was, now = old(x)["logits"], new(x)["logits"]
    scores, embeddings = (pair.fidelity for pair in compared(old, new, x).returned)
    divergence = F.kl_div(now.log_softmax(1), was.softmax(1), reduction="batchmean")
    assert scores.top1 == pytest.approx((was.argmax(1) == now.argmax(1)).float().mean().item())
    assert scores.divergence == pytest.approx(divergence.item(), rel=1e-2)
    assert embeddings.cosine == pytest.approx(F.cosine_similarity(was, now).mean().item(), 1e-5)


@pytest.mark.parametrize(("margin", "agree"), [(0.05, True), (1.0, False)])
def test_a_changed_choice_counts_only_where_it_was_no_near_tie(margin, agree):
    def scores(y, sign):
        return {"logits": torch.cat([y, y.new_tensor([9, 9 + sign * margin]).expand(20, 2)], 1)}

    old, new = (Formula(partial(scores, sign=sign)).bfloat16() for sign in (-1, 1))
    outputs = compared(old, new, torch.randn(20, 8).bfloat16())
    measured = outputs.returned[0].fidelity
    assert (outputs.agree, measured.top1, measured.changed) == (agree, 0, 0 if agree else 20)


def test_the_precision_is_the_one_that_ran():
    def precision(net):
        outputs = compared(Formula(torch.clone), net, **ROWS)
        assert outputs.agree
        return outputs.precision

    idle = Formula(torch.clone)
    idle.spare = nn.Linear(2, 2).bfloat16()
    autocast = Formula(torch.clone)
    autocast.forward = torch.autocast("cpu", torch.bfloat16)(autocast.forward)
    assert precision(idle) == "float32"
    assert precision(autocast) == "bfloat16"
    assert precision(shipping.packed(Formula(torch.clone))) == "int8"
    assert precision(shipping.FourBits(torch.clone)) == "int4"


@pytest.mark.parametrize(("capability", "conv"), [((7, 5), "float32"), ((8, 0), "tf32")])
def test_cudnn_uses_tf32_unasked_where_the_gpu_has_it(monkeypatch, capability, conv):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert float32_runs_as(torch.device("cuda"), "conv") == conv
    assert float32_runs_as(torch.device("cuda"), "matmul") == "float32"
    assert float32_runs_as(torch.device("cpu"), "conv") == "float32"


def test_a_call_differs_by_its_own_error_and_its_parent_is_not_blamed():
    old = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4)) for _ in range(2)))
    new = copy.deepcopy(old)
    new[0][0].bias.data += 50
    new[1][0].bias.data += 0.25
    blamed = {p.before: p.max_abs for p in compared(old, new).calls if p.verdict == "differs"}
    assert blamed == pytest.approx({"0.0": 50, "1.0": 0.25}, rel=1e-3)


def test_a_parent_is_not_blamed_for_a_child_that_returns_its_input():
    old, new = Skip(), Skip()
    for net, function in ((old, torch.tanh), (new, lambda x: x)):
        net.b = shipping.Apply(function)
        net.forward = lambda x, net=net: net.b(hidden := net.a(x)) + hidden
    assert [pair.before for pair in compared(old, new).calls if pair.verdict == "differs"] == ["b"]


def test_a_mask_follows_data_that_has_time_first():
    outputs = compared(nn.TransformerEncoderLayer(8, 2, 8), as_="float64")
    assert all("agrees" in verdicts(outputs, each) for each in ("padding", "batch", "length"))


@pytest.mark.parametrize("make", [Pooling, shipping.Causal, shipping.ByLength])
def test_an_ignored_mask_shows(make):
    outputs = compared(make(), make(uses_mask=False))
    assert "differs" in verdicts(outputs, "padding")
    assert verdicts(outputs, "draw") == {"agrees"}
    assert compared(make(), make()).agree


def test_what_is_returned_for_padding_does_not_count():
    outputs = compared(shipping.Tokenwise(), shipping.Tokenwise(uses_mask=False))
    assert (outputs.agree, verdicts(outputs, "padding")) == (True, {"agrees"})


@pytest.mark.parametrize(
    ("formula", "purpose", "verdict"),
    [
        (lambda y: y.sum(1) / int(y.shape[1]), "length", "differs"),
        (lambda y: y.view(2, -1, 6) if len(y) == 2 else y, "batch", "differs"),
        (lambda y: y + torch.ones(int(y.shape[1]), 1), "length", "fails"),
    ],
)
def test_a_baked_size_is_a_difference_on_either_side(formula, purpose, verdict):
    net, x = Formula(formula), torch.zeros(2, 20, 8)
    traced = torch.jit.trace(net, x)
    for sides in ((net, traced), (traced, net)):
        outputs = compared(*sides, **ROWS)
        assert not outputs.agree
        assert verdict in verdicts(outputs, purpose)
    fixed = compared(net, traced, x)
    assert fixed.agree and [trial.purpose for trial in fixed.trials] == ["given"]


def test_a_size_that_an_export_declares_is_no_difference():
    net, x = Formula(lambda y: y.sum(1) / int(y.shape[1])), torch.zeros(2, 20, 8)
    program = torch.export.export(net, (x,), dynamic_shapes=[{0: torch.export.Dim("n", max=3)}])
    report = modinspect.diff(net, program, outputs=True)
    assert not report.differs
    assert "a batch of 3×20×8.\nNot tried, as a side declares its sizes: other len" in str(report)
    assert compared(net, as_="exported", **ROWS).agree


def test_a_compiled_side_runs_compiled():
    def doubling(graph, inputs):
        return lambda *args: [2 * output for output in graph(*args)]

    whole, part = torch.compile(Skip(), backend=doubling), Skip()
    part.act.compile(backend=doubling)
    for net in (whole, part):
        outputs = compared(Skip(), net)
        assert not outputs.agree
        assert "compiling makes the difference" in outputs.first_difference.cause
    assert compared(Skip(), torch.compile(Skip(), backend="aot_eager"), backward=True).agree
    other = Skip()
    other.b.bias.data += 1
    assert compared(Skip(), torch.compile(other, backend="eager")).first_difference.before == "b"


def test_as_compiled_with_the_default_backend():
    outputs = compared(Formula(torch.tanh), None, torch.randn(3, 8), as_="compiled")
    assert (outputs.agree, outputs.graph_breaks, len(outputs.calls)) == (True, (), 1)


def test_as_compiled_lists_the_graph_breaks_by_module(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    net = nn.Sequential(nn.Linear(4, 4), shipping.Branching())
    for _ in range(2):
        report = modinspect.diff(net, outputs=True, as_="compiled")
        (found,) = report.outputs.graph_breaks
        assert (report.differs, found.modules) == (False, ("1",))
        assert found.place.endswith(line_of("no graph can hold"))
    assert "Graph breaks" in str(report) and "no inner calls" in str(report)


@pytest.mark.parametrize(
    ("form", "model", "comment"),
    [("exported", "Branching", "no graph can hold"), ("onnx", "Bessel", "ONNX lacks")],
)
def test_a_form_that_cannot_be_made_names_the_line(cli, form, model, comment):
    result = cli("diff", "--outputs", f"{SOURCE}:{model}", "--as", form, "--input", "2x4")
    assert (result.code, result.out) == (2, "")
    assert line_of(comment) in result.err


def test_as_exported_keeps_names_sizes_and_gradients():
    outputs = compared(Pooling(), as_="exported", backward=True)
    assert [(pair.before, pair.after) for pair in outputs.calls][:2] == [
        ("embed",) * 2,
        ("head",) * 2,
    ]
    assert {trial.purpose for trial in outputs.trials if trial.verdict == "agrees"} == {
        *("draw", "padding", "batch", "length")
    }
    assert outputs.agree and len(outputs.gradients.tensors) == 3


def test_onnx_as_a_form_and_as_a_file(cli):
    report = modinspect.diff(Pooling(), outputs=True, as_="onnx")
    assert not report.differs and "no inner calls" in str(report)
    ids = torch.ones(2, 5, dtype=torch.int64)
    torch.onnx.export(Pooling().eval(), (ids, ids.clone()), "net.onnx", verbose=False)
    result = cli("diff", "--outputs", f"{SOURCE}:Pooling", "net.onnx", "--format", "json")
    assert result.code == 0, result.err
    assert [t["verdict"] for t in result.json["outputs"]["trials"]][-3:] == ["fixed"] * 3
    assert not compared("net.onnx", Pooling(uses_mask=False)).agree
    Path("bad.onnx").write_text("not a model")
    assert "cannot load bad.onnx" in cli("diff", "--outputs", "net.onnx", "bad.onnx").err
    assert "has none" in cli("diff", "--outputs", "net.onnx", "net.onnx", "--backward").err


@pytest.mark.parametrize(
    ("fault", "call", "cause"),
    [
        ("cut", "a", "Only B runs detach"),
        ("backward", "act", "hands on"),
        ("frozen", "b", "b.bias"),
    ],
)
def test_backward_names_the_call_where_the_gradients_part(fault, call, cause):
    assert compared(Skip(), Skip(fault)).agree
    outputs = compared(Skip(), Skip(fault), backward=True)
    assert (outputs.agree, outputs.gradients.first.before) == (False, call)
    assert cause in outputs.gradients.first.cause


def test_sound_gradients_agree_across_names_layouts_and_dtypes():
    nets = []
    for make in (pairs.Reference, pairs.Port):
        torch.manual_seed(0)
        nets.append(make())
    outputs = compared(*nets, backward=True)
    assert outputs.agree and len(outputs.gradients.tensors) == len([*nets[0].parameters()])
    assert compared(nets[0], as_="bfloat16", backward=True).agree
    # Before BatchNorm, a bias has no gradient but rounding.
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    assert compared(net, as_="float64", backward=True, mode="train", input="8x4").agree


def test_assert_same_leaves_live_models_as_they_were():
    nets = Skip(), Skip("cut")
    nets[0].a.weight.grad = gradient = torch.ones(4, 4)
    states = [copy.deepcopy(net.state_dict()) for net in nets]
    modinspect.assert_same(*nets, mode="train", input="8x4")
    modinspect.assert_same(nets[0], as_="exported", mode="train", input="8x4")
    modinspect.assert_same(nets[0], as_=torch.float16)
    with pytest.raises(AssertionError, match="gradients differ, and first part at a"):
        modinspect.assert_same(*nets, torch.ones(3, 4), backward=True)
    with pytest.raises(AssertionError, match="same inputs"):
        modinspect.assert_same(nets[0], Formula(torch.clone))
    for net, state in zip(nets, states, strict=True):
        torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
        assert all(module.training for module in net.modules())
    assert nets[0].a.weight.grad is gradient and nets[1].a.weight.grad is None


def test_diff_in_python_compares_structure_too():
    report = modinspect.diff(Skip(), Skip("frozen"), torch.ones(3, 4))
    assert [(change.kind, change.names) for change in report.changes] == [("frozen", ("b.bias",))]


def test_diff_in_python_takes_state_dicts():
    report = modinspect.diff({"w": torch.ones(3)}, {"w": torch.zeros(3)}, values=True)
    assert [(change.names, change.movement.max_abs) for change in report.changes] == [(("w",), 1)]


def test_every_view_has_the_verdict_and_the_tolerance(cli):
    arguments = ("diff", "--outputs", f"{SOURCE}:Skip", "--init-b", "fault=cut", "--backward")
    for format in ("text", "markdown", "html"):
        result = cli(*arguments, "--format", format)
        assert result.code == 1
        assert "The gradients differ, and first part at a" in result.out
        assert "rtol 2e-05" in result.out.replace("\\", "")
    schema = json.loads((ROOT / "docs/schema.json").read_text())
    jsonschema.validate(cli(*arguments, "--format", "json").json, schema)
