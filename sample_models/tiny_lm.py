"""The model in model.pt: nested containers, a layer called twice and a tied weight."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class TinyLM(nn.Module):
    def __init__(self, vocabulary=50, width=8, depth=3):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Block(width) for _ in range(depth))
        self.extras = nn.ModuleDict({"mix": nn.Linear(width, width)})
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.extras["mix"](self.embed(tokens))
        for layer in self.layers:
            x = layer(x)
        return self.head(self.extras["mix"](x))


def build():
    """A function target may bring its own inputs."""
    return TinyLM(), torch.randint(50, (4, 12))
