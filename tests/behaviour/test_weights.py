import copy

import pytest
import torch
from torch import nn

import modinspect
from tests.operators.models import Apply

X = torch.randn(6, 8)


class Unfilled(nn.Linear):
    def __init__(self, how):
        super().__init__(8, 8)
        self.how = how
        self.register_buffer("scratch", torch.empty(8))
        if how == "legacy":
            self.weight = nn.Parameter(torch.Tensor(8, 8))
        elif how == "rows":
            self.weight = nn.Parameter(torch.cat([self.weight[:7].detach(), torch.empty(1, 8)]))
        elif how != "buffer":
            self.weight = nn.Parameter(torch.empty(8, 8))
        if how == "half":
            self.half()
        if how == "loaded":
            self.load_state_dict(nn.Linear(8, 8).state_dict(), strict=False)

    def forward(self, x):
        if self.how == "first batch":
            nn.init.eye_(self.weight)
        return super().forward(x) + (self.scratch if self.how == "buffer" else 0)


@pytest.mark.parametrize(
    ("how", "names"),
    [
        *[(how, ["weight"]) for how in ("empty", "legacy", "rows", "half")],
        ("buffer", ["scratch"]),
        ("loaded", []),
        ("first batch", []),
    ],
)
def test_memory_that_was_never_filled(how, names):
    report = modinspect.lint(f"{__file__}:Unfilled", init={"how": how})
    found = [(each.rule, *each.subjects) for each in report.findings]
    assert (report.error, found) == (None, [("uninitialized-weight", name) for name in names])


def positioned(positions):
    add = Apply(lambda x: x + positions(x).sin().to(x.dtype).reshape(-1, 1))
    return nn.Sequential(nn.Linear(2, 2), add)


@pytest.mark.parametrize(
    ("positions", "options"),
    [
        (lambda x: torch.arange(x.shape[1]).to(x.dtype), {"dtype": "bfloat16"}),
        (lambda x: torch.arange(x.shape[1], dtype=x.dtype), {"dtype": "bfloat16"}),
        (lambda x: torch.arange(x.shape[1]) * x.new_ones(1), {"dtype": "bfloat16"}),
        (
            lambda x: torch.arange(x.shape[1])[:, None].float() @ torch.ones(1, 1),
            {"autocast": "bf16"},
        ),
    ],
    ids=["cast", "arange", "promotion", "autocast"],
)
def test_positions_that_merge(finding, findings, positions, options):
    model = positioned(positions)
    found = finding("rounded-index", "warning", model, torch.randn(2, 300, 2), **options)
    assert found.subjects == ("1",)
    assert "up to 299 in bfloat16" in found.message
    assert findings(model, torch.randn(2, 257, 2), **options) == []
    assert findings(model, torch.randn(2, 300, 2)) == []


def test_positions_in_a_buffer_that_was_cast(finding):
    model = positioned(lambda x: model.positions[: x.shape[1]])
    model.register_buffer("positions", torch.arange(3000.0))
    found = finding("rounded-index", "warning", model.half(), torch.randn(2, 4, 2).half())
    assert found.subjects == ("positions",)


def test_rounded_counts_and_constants_do_no_harm(findings):
    model = positioned(lambda x: torch.tensor([301, 1001, 1003, -9999, 0]).to(x.dtype))
    assert findings(model, torch.randn(2, 5, 2), dtype="bfloat16") == []


class WithCopy(nn.Module):
    def __init__(self, name, make):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
        self.add_module(name, make(self.net))

    def forward(self, x):
        return self.net(x)


def frozen_copy(net):
    return copy.deepcopy(net).requires_grad_(False)


def same_memory(net):
    other = frozen_copy(net)
    for mine, theirs in zip(other.parameters(), net.parameters(), strict=True):
        mine.data = theirs.data
    return other


@pytest.mark.parametrize(
    "name", ["ema", "model_avg", "model_ema", "teacher", "target_net", "critic_target"]
)
@pytest.mark.parametrize("make", [lambda net: net, copy.copy, same_memory])
def test_a_copy_that_is_none(finding, name, make):
    found = finding("aliased-copy", "warning", WithCopy(name, make), X)
    assert found.message.startswith(f"{name} shares all its weights with net,")


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("ema", frozen_copy),
        ("teacher", lambda net: nn.Sequential(net[0], frozen_copy(net[1]))),
        ("target_embedding", lambda net: net[0]),
        ("schema", lambda net: net),
        ("avg_branch", lambda net: net),
    ],
)
def test_a_true_copy_and_a_shared_part(findings, name, make):
    assert findings(WithCopy(name, make), X) == []


def test_a_declared_tie_is_no_aliased_copy(findings):
    ties = [[f"ema.{name}", f"net.{name}"] for name in ("0.weight", "0.bias", "1.weight", "1.bias")]
    assert findings(WithCopy("ema", lambda net: net), X, ties=ties) == []


@pytest.mark.parametrize(
    ("key", "cloned", "expected"),
    [
        ("ema", False, "warning"),
        ("teacher", False, "warning"),
        ("state_dict", False, "note"),
        ("ema", True, None),
    ],
)
def test_sections_of_a_checkpoint(tmp_path, key, cloned, expected):
    net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
    other = copy.deepcopy(net) if cloned else net
    torch.save({"model": net.state_dict(), key: other.state_dict()}, tmp_path / "last.pt")
    report = modinspect.lint(tmp_path / "last.pt", static=True)
    found = [(each.rule, each.severity) for each in report.findings]
    assert found == ([("aliased-copy", expected)] if expected else [])


def test_an_overflow_of_float16_is_named(finding, findings):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    for layer in model:
        nn.init.normal_(layer.weight, std=300)
    assert findings(model) == []
    found = finding("non-finite-output", "warning", model, dtype="float16")
    assert found.subjects == ("1",) and "float16" in found.message
