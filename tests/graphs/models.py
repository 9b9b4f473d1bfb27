from dataclasses import dataclass

import torch
from torch import nn

from tests.operators.models import Apply, Tied

OUTSIDE = torch.arange(4.0)


def tied():
    return Tied(), torch.tensor([1, 2])


class Strays(nn.Module):
    """Reads each of its strays twice, and already has the names that lifting would choose."""

    def __init__(self):
        super().__init__()
        self._param_constant0 = nn.Parameter(torch.randn(4))
        self.register_buffer("_tensor_constant0", torch.randn(4))
        self._tensor_constant1 = torch.randn(4)
        self.loose = [nn.Parameter(torch.randn(4))]

    def forward(self, x):
        for _ in range(2):
            x = x * self._param_constant0 + self._tensor_constant0
            x = x * self.loose[0] + self._tensor_constant1 + OUTSIDE
        return x


def strays():
    return Strays(), torch.ones(4)


class AwkwardNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.graph = nn.Linear(4, 4)
        self.code = nn.ModuleDict(
            {name: nn.Linear(4, 4) for name in ('a"b', "in", "<&lt;\\", "é\n")}
        )

    def forward(self, x):
        for layer in (self.graph, *self.code.values()):
            x = layer(x)
        return x


def awkward():
    return AwkwardNames(), torch.ones(1, 4)


class PartlyNoGrad(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad():
            self.layer.weight.clamp_(-9, 9)
            target = self.layer(x).tanh()
        return (self.layer(x) - target).exp() * self.layer(x).detach()


@dataclass
class Scored:
    loss: torch.Tensor
    logits: torch.Tensor
    extra: dict


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, batch, scale, *, labels):
        logits = self.layer(batch["x"] + batch["rest"][1]) * scale
        return Scored((logits - labels).square().mean(), logits, {"scale": scale, "x": batch["x"]})


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 4), nn.GRU(4, 4)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def rounding():
    def quantize(x, weight):
        return StraightThrough.apply(x * weight) * torch.tensor([1.0, 2.0])

    return Apply(quantize, (2,)), torch.ones(2)
