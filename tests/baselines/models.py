"""One small model, and each way in which it may drift from its baseline."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, tied=True, hidden=6, frozen=False, dead=False, swapped=False):
        super().__init__()
        self.swapped = swapped
        self.emb = nn.Embedding(8, 4)
        self.first = nn.Linear(4, 4)
        self.second = nn.Sequential(nn.Linear(4, hidden), nn.ReLU(), nn.Linear(hidden, 4))
        self.norm = nn.BatchNorm1d(3)
        self.head = nn.Linear(4, 8, bias=False)
        self.register_buffer("scale", torch.ones(4), persistent=False)
        self.first.requires_grad_(not frozen)
        if tied:
            self.head.weight = self.emb.weight
        if dead:
            self.aux = nn.Linear(4, 4)

    def forward(self, ids):
        x = self.emb(ids) * self.scale
        x = self.first(self.second(x)) if self.swapped else self.second(self.first(x))
        return self.head(self.norm(x))


def build(dtype="float32", **changes):
    return Net(**changes).to(getattr(torch, dtype)), torch.tensor([[1, 2, 3], [4, 5, 6]])


def with_bad_inputs():
    return Net(), torch.tensor([[99]])


class AuxiliaryHead(nn.Module):
    def __init__(self, always=False):
        super().__init__()
        self.always = always
        self.body = nn.Linear(4, 4)
        self.aux = nn.Linear(4, 4)

    def forward(self, x):
        return self.body(x) + self.aux(x) if self.training or self.always else self.body(x)


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Linear(4, 1)

    def forward(self, x):
        x = x.requires_grad_()
        return torch.autograd.grad(self.energy(x).square().sum(), x, create_graph=True)[0]
