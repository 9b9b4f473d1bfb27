import copy

import pytest
import torch
from torch import nn

import modinspect
from tests.operators.models import Apply

X = torch.randn(6, 8)


def zeroed(layer):
    for tensor in layer.parameters():
        nn.init.zeros_(tensor)
    return layer


def dead(width, bias):
    model = nn.Sequential(nn.Linear(8, width), nn.ReLU(inplace=True), nn.Linear(width, 2))
    nn.init.constant_(model[0].bias, bias)
    return model


def between(function, width=8):
    return nn.Sequential(nn.Linear(8, width), Apply(function), nn.Linear(width, 2))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.lora_A = nn.Linear(8, 2, bias=False)
        self.lora_B = zeroed(nn.Linear(2, 8, bias=False))

    def forward(self, x):
        return self.base(x) + self.lora_B(self.lora_A(x))


def both_factors_zero():
    model = Adapted()
    zeroed(model.lora_A)
    return model


class AdaLnZero(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.gate = nn.Linear(8, 8), zeroed(nn.Linear(8, 8))
        self.final = zeroed(nn.Linear(8, 8))

    def forward(self, x):
        return self.final(x + self.gate(x) * self.branch(x))


class UnusedToken(nn.Linear):
    """This batch masks nothing, so the token that stands for what is masked gets zeros."""

    def __init__(self):
        super().__init__(8, 8)
        self.token = nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return super().forward(torch.where(x > 100, self.token, x))


class OneKey(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x[:, None], x[:, None], x[:, None])[0]


@pytest.mark.parametrize(
    ("build", "names", "dies"),
    [
        (both_factors_zero, ["lora_A.weight", "lora_B.weight"], "lora_B, where a weight is zero"),
        (lambda: zeroed(dead(4, 0)), ["0.weight", "0.bias", "2.weight"], "a weight is zero"),
        (lambda: between(torch.round), ["0.weight", "0.bias"], "Sequential.1, where round"),
        (lambda: between(torch.sign), ["0.weight", "0.bias"], "Sequential.1, where sign"),
        (lambda: between(nn.Softmax(-1), 1), ["0.weight", "0.bias"], "over one element"),
        (lambda: dead(4, -20), ["0.weight", "0.bias"], "Sequential.1, where every unit"),
    ],
)
def test_a_gradient_that_stays_zero(finding, build, names, dies):
    model = build()
    before = copy.deepcopy(model.state_dict())
    found = finding("zero-gradient", "warning", model, X)
    assert list(found.subjects) == names
    assert dies in found.message
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        model(X).sub(1).square().mean().backward()
        optimizer.step()
    assert all(torch.equal(model.get_parameter(name), before[name]) for name in names)


@pytest.mark.parametrize(
    "build",
    [
        Adapted,
        AdaLnZero,
        UnusedToken,
        lambda: OneKey(8, 2, batch_first=True),
        lambda: between(lambda x: x + (x.round() - x).detach()),
        lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)),
        lambda: nn.Sequential(Apply(lambda x: x.gt(0).long()), nn.Embedding(50, 4)),
    ],
)
def test_a_zero_gradient_that_wakes_or_does_no_harm(findings, build):
    assert findings(build(), X) == []


def test_an_adapter_that_is_frozen_at_zero(finding, findings):
    model = nn.Sequential(Adapted().requires_grad_(False), nn.Linear(8, 2))
    assert finding("zero-adapter", "warning", model, X).subjects == ("0.lora_B.weight",)
    nn.init.normal_(model[0].lora_B.weight)
    assert findings(model, X) == []


def test_a_frozen_norm_that_follows_the_data(finding, findings):
    model = nn.Sequential(nn.BatchNorm1d(8).requires_grad_(False), nn.Linear(8, 2))
    assert finding("frozen-norm-moves", "note", model, X).subjects == ("0",)
    model[0].eval()
    assert findings(model, X) == []


def deep(std, activation=nn.Identity, healthy=0):
    layers = [nn.Linear(16, 16, bias=activation is nn.Sigmoid) for _ in range(12)]
    for index, layer in enumerate(layers):
        nn.init.normal_(layer.weight, std=0.25 if index < healthy else std)
    return nn.Sequential(*[nn.Sequential(layer, activation()) for layer in layers])


@pytest.mark.parametrize(
    ("build", "change", "start"),
    [
        (lambda: deep(0.004, healthy=5), "activations shrink", "5.0"),
        (lambda: deep(10, healthy=5), "activations grow", "5.0"),
        (lambda: deep(0.04, nn.Sigmoid), "gradients shrink", "10.0"),
    ],
)
def test_a_scale_that_runs_away(finding, build, change, start):
    found = finding("extreme-scale", "note", build(), torch.randn(6, 16))
    assert (change in found.message, found.subjects) == (True, (start,))


def test_a_branch_that_is_scaled_down_on_purpose(findings):
    class Scaled(nn.Linear):
        def forward(self, x):
            return x + 1e-8 * super().forward(x)

    model = nn.Sequential(nn.Linear(8, 8), *[Scaled(8, 8) for _ in range(8)], nn.Linear(8, 2))
    assert findings(model, X) == []


@pytest.mark.parametrize("x", [torch.zeros(2, 8), torch.zeros(2, 8, dtype=torch.long)])
def test_an_input_of_zeros_kills_no_relu(findings, x):
    first = nn.Identity() if x.is_floating_point() else nn.Embedding(9, 8, padding_idx=0)
    assert findings(nn.Sequential(first, dead(32, 0)), x) == []


def test_an_input_of_zeros_hides_no_dead_layer(finding):
    assert finding("zero-gradient", "warning", dead(4, -20), torch.zeros(2, 8))


@pytest.mark.parametrize("samples", [2, 3])
def test_zero_biases_before_norms_do_not_wait_for_each_other(findings, samples):
    blocks = [nn.Sequential(nn.Linear(8, 2), nn.BatchNorm1d(2), nn.Linear(2, 8)) for _ in range(9)]
    for block in blocks:
        nn.init.zeros_(block[0].bias)
    assert findings(nn.Sequential(*blocks), X[:samples], select="zero-gradient") == []


def test_a_layer_under_vmap_is_passed_over():
    class Mapped(nn.Sequential):
        def forward(self, x):
            return torch.vmap(super().forward)(x)

    assert not modinspect.lint(Mapped(nn.Linear(8, 2)), X, select="extreme-scale").skipped
