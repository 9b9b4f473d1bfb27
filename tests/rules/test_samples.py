"""Each faulty model gives its one finding and each twin gives none, in every form that it has."""

import warnings
from typing import NamedTuple

import pytest
import torch

import modinspect
from sample_models.faults import gradients as g
from sample_models.faults import outputs as o
from sample_models.faults import registration as r
from sample_models.faults import ties as t

A, B = ["a.weight", "a.bias"], ["b.weight", "b.bias"]


class Case(NamedTuple):
    """`forms`: live, and a (s)cripted, (t)raced or (e)xported file, (f)ake, or (g)uessed."""

    build: object
    forms: str
    rule: str | None = None
    subjects: list[str] | None = None
    words: str = ""
    severity: str | None = None  # if not the rule's own


def layers(*names):
    return [f"{name}.{kind}" for name in names for kind in ("weight", "bias")]


ALL = "stefg"
CASES = [
    Case(g.ForgottenLayer, ALL, "unused-parameter", B),
    Case(g.DeadSubtree, ALL, "unused-parameter", layers("aux.0", "aux.1", "aux.2.0"), "reads aux,"),
    Case(g.DeadInEveryBlock, ALL, "unused-parameter", layers("blocks.0.b", "blocks.1.b")),
    Case(g.LastLayerLeftOut, ALL, "unused-parameter", layers("layers.2")),
    Case(g.OnlyItsShapeIsRead, ALL, "unused-parameter", B),
    Case(g.OptionalCondition, "fg", "unused-parameter", B, "argument", "note"),
    Case(g.TwoLayers, ALL),
    Case(g.SelfAttention, ALL),
    Case(g.ReadWithoutCall, ALL),
    Case(g.FrozenSpare, ALL),
    Case(g.TrainingHead, ALL),
    Case(g.Discarded, "fg", "detached-parameter", B, "Discarded.b is discarded"),
    Case(g.DiscardedChain, "fg", "detached-parameter", A + B, "is discarded"),
    Case(g.Detached, ALL, "detached-parameter", A, "Detached cuts the graph with .detach()"),
    Case(g.DetachedAndRevived, "sfg", "detached-parameter", A, "with .detach()"),
    Case(g.ThroughData, "fg", "detached-parameter", A, "with .detach(), .data"),
    Case(g.UnderNoGrad, "sefg", "detached-parameter", A + B, "runs under torch.no_grad()"),
    Case(g.ReentrantFirstLayer, "fg", "detached-parameter", A, "reentrant checkpoint"),
    Case(g.ThroughArgmax, ALL, "detached-parameter", A, "aten.argmax"),
    Case(g.ThroughTheIndicesOfMax, ALL, "detached-parameter", A + B, "aten.max"),
    Case(g.BehindAFunctionThatReturnsNone, "fg", "detached-parameter", A + B, "none flows back"),
    Case(g.LeftOutOfTheLoss, "sefg", "detached-parameter", B, "`loss`", "note"),
    Case(g.FreshLora, ALL),
    Case(g.FrozenTeacher, ALL),
    Case(g.ProbeOnFrozenBackbone, ALL),
    Case(g.ProbeBesideTheLoss, ALL),
    Case(g.WrittenIntoASlice, ALL),
    Case(g.LayerDrop, "sfg", "sometimes-unused", B),
    Case(g.PythonLayerDrop, "fg", "sometimes-unused", B),
    Case(g.BranchOnData, "s", "sometimes-unused", A + B),
    Case(g.Experts, "g", "sometimes-unused", layers(*(f"experts.{n}" for n in range(64)))),
    Case(g.StochasticDepth, "sfg"),
    Case(g.CheckpointedTwice, "fg", "gradient-accumulated-twice", B),
    Case(g.InsideAndOutsideACheckpoint, "fg", "gradient-accumulated-twice", B),
    Case(g.CheckpointedTwiceWithoutReentry, "fg"),
    Case(g.CheckpointedOnce, "fg"),
    Case(r.LayersInAList, "fg", "unregistered-module", ["layers[0]", "layers[1]"]),
    Case(r.LayersInADict, "fg", "unregistered-module", ["heads['left'][0]", "heads['right'][0]"]),
    Case(r.LayerMadeInForward, "fg", "unregistered-module", ["<Linear>"]),
    Case(r.ListOfRegisteredLayers, "tefg"),
    Case(r.ListOfActivations, "efg"),
    Case(r.ScaledParameter, "sfg", "unregistered-parameter", ["w"], "never trains"),
    Case(r.TensorThatRequiresGrad, "sfg", "unregistered-parameter", ["w"], "requires grad"),
    Case(r.ParametersInAList, "sfg", "unregistered-parameter", ["scales[0]", "scales[1]"]),
    Case(r.ParameterMadeInForward, "fg", "unregistered-parameter", ["<Parameter>"]),
    Case(r.ParameterMadeOnFirstCall, "fg", "unregistered-parameter", ["w"], "made in forward"),
    Case(r.Reparametrized, "tefg"),
    Case(r.SpectralNorms, "fg"),
    Case(r.Lazy, ""),
    Case(r.PlainTensor, "sefg", "unregistered-tensor", ["w"]),
    Case(r.PlainTableInAChild, "sfg", "unregistered-tensor", ["body.1.table"]),
    Case(r.ScalarAttribute, ALL),
    Case(r.RebuiltAroundItsOwnWeights, "fg"),
    Case(r.TensorsMadeInForward, "tfg"),
    Case(r.TensorMovedByForward, ALL),
    Case(r.OnlyTheResultIsMoved, "fg", "unregistered-tensor", ["w"]),
    Case(r.AnchorsMovedByForward, "efg"),
    Case(r.TensorNeverRead, ALL),
    Case(r.one_layer_three_times, ALL, "repeated-layer", ["layers.0", "layers.1", "layers.2"]),
    Case(r.one_block_twice, ALL, "repeated-layer", ["0", "2"]),
    Case(r.shared_activations, ALL),
    Case(r.CalledInALoop, ALL),
    Case(r.ChildHoldsParent, "fg", "module-cycle", ["a.parent"]),
    Case(r.ChildRefersToParent, "fg"),
    Case(t.TiedThroughData, "sfg", "storage-only-tie", ["a.weight", "b.weight"]),
    Case(t.TiedThroughATranspose, "stfg", "storage-only-tie", ["a.weight", "b.weight"]),
    Case(t.TrulyTied, ALL),
    Case(t.DisjointSlices, "stfg"),
    Case(o.log_of_negative, "ste", "non-finite-output", ["middle"], "aten.log, in Between.middle"),
    Case(o.overflow, "ste", "non-finite-output", ["middle"], "aten.exp"),
    Case(o.root_of_zero, "ste", "non-finite-output", ["middle"], "the backward pass of"),
    Case(o.wholly_masked_row, "ste", "non-finite-output", ["middle"], "softmax"),
    Case(o.partly_masked_row, ALL),
    Case(o.harmless_log_of_zero, ALL),
    Case(o.MaskedLogits, ALL),
    Case(o.nan_weight, "steg", "non-finite-weight", ["a.weight"], "3 NaN of 16"),
    Case(o.functional_dropout, "stfg", "random-in-eval", ["middle"], "Between.middle"),
    Case(o.attention_dropout, "stfg", "random-in-eval", ["middle"]),
    Case(o.python_noise, "g", "random-in-eval", ["middle"], "Python's", "note"),
    Case(o.dropout_layers, ALL),
    Case(o.idle_draws, ALL),
    Case(o.wrong_view, "stg", "batch-mixing", ["middle"], "mix in Between.middle"),
    Case(o.softmax_over_the_batch, "steg", "batch-mixing", ["middle"]),
    Case(o.batch_norm, ALL),
    Case(o.Pairwise, ALL),
    Case(o.BatchSummary, "sfg"),
    Case(o.ContrastiveLoss, "sefg"),
]


def lint_as(form, case, file):
    torch.manual_seed(0)
    x, target = torch.randn(4, 4), f"{case.build.__module__}:{case.build.__name__}"
    if form in "fg":
        return modinspect.lint(target, **{"fake": True, "input": "4x4"} if form == "f" else {})
    model = case.build()
    if form == "l":
        return modinspect.lint(model, x)
    with warnings.catch_warnings(action="ignore"):
        if form == "s":
            torch.jit.script(model).save(file)
        elif form == "t":
            model.train(case.rule != "random-in-eval")
            torch.jit.trace(model, x, check_trace=False).save(file)
        else:
            torch.export.save(torch.export.export(model, (x,)), file)
    return modinspect.lint(file, x, trust=form == "e")


@pytest.mark.parametrize(
    ("case", "form"),
    [
        pytest.param(case, form, id=f"{case.build.__name__}-{form}")
        for case in CASES
        for form in f"l{case.forms}"
    ],
)
def test_one_finding_for_a_fault_and_none_for_a_twin(case, form, tmp_path):
    report = lint_as(form, case, str(tmp_path / "model.pt2"))
    assert report.error is None
    found = [(finding.rule, list(finding.subjects)) for finding in report.findings]
    assert found == ([(case.rule, case.subjects)] if case.rule else [])
    for finding in report.findings:
        assert case.words in finding.message
        assert finding.severity == (case.severity or modinspect.rules.RULES[case.rule].severity)
