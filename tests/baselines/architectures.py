"""Models whose architecture can be edited, and models that never run the same way twice."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

EDIT = None  # stands for an edit of the source, which no setting of a module would give away


def warn_if_large(x):
    """transformers tests its inputs for padding in this way, which chooses nothing."""
    if x.max() > 1e6:
        print("The input is large.")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4, eps=1e-6 if EDIT == "eps" else 1e-5)
        self.fc = nn.Linear(4, 4)
        self.act = nn.Sigmoid() if EDIT == "class" else nn.GELU()

    def forward(self, x):
        assert x.isfinite().all()
        warn_if_large(x)
        normed = self.norm(x)
        y = self.act(self.fc(normed))
        y = y.softmax(dim=1 if EDIT == "axis" else -1) * (0.25 if EDIT == "scale" else 0.5)
        if EDIT == "respelled":
            return torch.add(y.contiguous(), x)
        return y if EDIT == "residual" else y + (normed if EDIT == "rewired" else x)


class Editable(nn.Module):
    def __init__(self, edit=None):
        super().__init__()
        globals()["EDIT"] = edit
        self.conv = nn.Conv2d(3, 4, 3, stride=2 if edit == "stride" else 1, padding=1)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        x = self.conv(x)
        x = F.silu(x) if EDIT == "function" else F.relu(x, inplace=EDIT == "respelled")
        x = x.flatten(2).mT
        for block in self.blocks:
            x = block(x)
        return x.flatten(1) if EDIT == "output" else x


class Broad(nn.Module):
    """Many of torch's layers and functions, with the batch in other places than the first."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.MaxPool2d(2))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, activation=F.gelu)
        self.rnn = nn.LSTM(8, 8, batch_first=True)
        self.scale, self.head = nn.Parameter(torch.ones(8)), nn.Linear(8, 5)

    def forward(self, x):
        x = F.interpolate(self.stem(x), scale_factor=2.0)
        x = self.encoder(x.flatten(2).permute(2, 0, 1)).transpose(0, 1)
        x = x + F.scaled_dot_product_attention(x, x, x, is_causal=True)
        x = F.dropout(F.leaky_relu(self.rnn(x)[0], 0.1), 0.2, self.training) @ self.scale.diag()
        x = torch.stack([F.normalize(sample, dim=-1) for sample in x]) / x.shape[0]
        return F.log_softmax(self.head(F.layer_norm(x, (8,)).flatten(0, 1)).squeeze(), dim=-1)


class Residual(nn.Module):
    def __init__(self, residual):
        super().__init__()
        self.fc = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4))
        self.join = (lambda x, y: x + y) if residual else (lambda x, y: y)

    def forward(self, x):
        return self.join(x, self.fc(x))


class LayerDrop(nn.Module):
    def __init__(self, coin="torch", residual=True):
        super().__init__()
        self.coin, self.own = coin, random.Random() if coin == "own" else None
        self.first = nn.Linear(4, 4)
        self.layers = nn.ModuleList(Residual(residual) for _ in range(4))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            source = {"python": random, "numpy": np.random, "own": self.own}.get(self.coin)
            if not self.training or (source.random() if source else torch.rand([])) > 0.5:
                x = layer(x)
        return x


class Experts(nn.Module):
    def __init__(self, how="mask", residual=True):
        super().__init__()
        self.how, self.router = how, nn.Linear(4, 8)
        self.experts = nn.ModuleList(Residual(residual) for _ in range(8))

    def forward(self, x):
        choice = self.router(x).argmax(-1)
        if self.how == "each":
            return torch.stack([self.experts[n](row) for n, row in zip(choice, x, strict=True)])
        out = x.clone()
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == number)
            if len(rows) if self.how == "rows" else (choice == number).any():
                out[rows] = expert(x[rows])
        return out


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.left, self.right = nn.Linear(4, 1), nn.Linear(4, 4), Residual(True)

    def forward(self, x):
        return self.left(x).relu() if self.gate(x).sum() > 0 else self.right(x)


class Sampling(nn.Module):
    def __init__(self, kind="Normal", validate=True):
        super().__init__()
        self.mean, self.out = nn.Linear(4, 4), nn.Linear(4, 4)
        self.make = lambda mean: getattr(torch.distributions, kind)(mean, 1, validate_args=validate)

    def forward(self, x):
        return self.out(self.make(self.mean(x)).rsample()) + x


class Attending(nn.Module):
    """Query, key and value, made in each of the usual ways, and handed on in the given order."""

    def __init__(self, how, order="qkv"):
        super().__init__()
        self.how, self.pick = how, lambda *parts: [parts["qkv".index(name)] for name in order]
        self.qkv, self.turn = nn.Linear(4, 12), nn.Tanh()
        self.q, self.k, self.v = (nn.Linear(4, 4) for _ in range(3))
        self.weight = nn.Parameter(torch.randn(12, 4))
        self.stock = nn.MultiheadAttention(4, 2, batch_first=True)

    def parts(self, x):
        if self.how == "chunk":
            return self.qkv(x).chunk(3, -1)
        if self.how == "index":
            stacked = self.qkv(x).unflatten(-1, (3, 4)).permute(2, 0, 1, 3)
            return stacked[0], stacked[1], stacked[2]
        if self.how == "slice":
            wide = self.qkv(x)
            return wide[..., :4], wide[..., 4:8], wide[..., 8:]
        if self.how == "weights":
            return [F.linear(x, weight) for weight in self.weight.chunk(3)]
        return self.q(x), self.k(x), self.v(x)

    def forward(self, x):
        q, k, v = self.pick(*(self.turn(2 * part) for part in self.parts(x)))
        if self.how == "keywords":
            return self.stock(query=q, key=k, value=v)[0]
        q, k, v = (part.unflatten(-1, (2, 2)).transpose(1, 2) for part in (q, k, v))
        if self.how == "by hand":
            return (q @ k.mT).softmax(-1) @ v
        return F.scaled_dot_product_attention(q, k, v)


LIMIT = 1e9


class Gated(nn.Module):
    """Its snapshot has `wiring`, and the `code` of methods, functions, lambdas and constants."""

    def __init__(self):
        super().__init__()
        self.attend, self.rare = Attending("index"), Residual(True)

    def forward(self, x):
        x = self.attend(x)
        warn_if_large(x)
        return self.rare(x) if x.sum() > LIMIT else x
