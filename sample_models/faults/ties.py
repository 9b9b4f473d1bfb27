"""Weights that are shared, seem to be, or should be."""

import torch
from torch import nn

from sample_models.faults.gradients import TwoLayers


class Untied(nn.Module):
    """With `ties = [["emb.weight", "head.weight"]]`, a broken tie."""

    def __init__(self, vocabulary=8, width=4):
        super().__init__()
        self.emb = nn.Embedding(vocabulary, width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens):
        return self.head(self.emb(tokens))


class Tied(Untied):
    def __init__(self, vocabulary=8, width=4):
        super().__init__(vocabulary, width)
        self.head.weight = self.emb.weight


# storage-only-tie


class TiedThroughData(TwoLayers):
    def __init__(self):
        super().__init__()
        self.b.weight.data = self.a.weight.data


class TiedThroughATranspose(TwoLayers):
    def __init__(self):
        super().__init__()
        self.b.weight = nn.Parameter(self.a.weight.t())


class TrulyTied(TwoLayers):
    def __init__(self):
        super().__init__()
        self.b.weight = self.a.weight


class DisjointSlices(TwoLayers):
    def __init__(self):
        super().__init__()
        self.a.weight, self.b.weight = map(nn.Parameter, torch.randn(4, 8).chunk(2, dim=1))
