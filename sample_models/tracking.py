"""Small models that module trackers get wrong. `CASES` gives each with its inputs."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def linear():
    return nn.Linear(4, 4)


class InPlaceChild(nn.Module):
    def __init__(self, seen=None):
        super().__init__()
        self.fc = nn.Parameter(torch.eye(4))
        self.seen = seen

    def forward(self, batch):
        x = torch.mm(batch["x"], self.fc).relu_()
        if self.seen:
            self.seen(x)
        return {"x": x * 2}


class Mod(nn.Module):
    """Children in containers, called out of order, passing dicts."""

    def __init__(self, seen=None):
        super().__init__()
        self.a = InPlaceChild(seen)
        self.b = nn.ModuleDict({"nest": InPlaceChild(seen)})
        self.c = nn.ModuleList([InPlaceChild(seen)])

    def forward(self, batch):
        return self.b["nest"](self.a(self.c[0](batch)))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.idle = linear(), linear(), nn.ReLU()

    def forward(self, x):
        return self.left(self.idle(x)) + self.right(x)


class TwoEmbeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.out = nn.Embedding(9, 4), nn.Embedding(9, 4), linear()

    def forward(self, ids):
        return self.out(self.words(ids) + self.places(torch.arange(ids.shape[1])))


class FanOut(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.q, self.k, self.v = nn.LayerNorm(4), linear(), linear(), linear()

    def forward(self, x):
        x = self.norm(x)
        q, k, v = self.q(x), self.k(x), self.v(x)
        return (q @ k.transpose(-1, -2)).softmax(-1) @ v


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.shortcut = linear(), nn.Sequential(linear(), nn.BatchNorm1d(4))
        self.body, self.act = nn.Sequential(linear(), nn.ReLU(), linear()), nn.ReLU(inplace=True)

    def forward(self, x):
        x = self.stem(x)
        out = self.body(x)
        out += self.shortcut(x)
        return self.act(out)


class Shifts(nn.Module):
    def forward(self, x):
        return x.add_(1)


class DoublesHalf(nn.Module):
    def forward(self, x):
        half = x[:, :2]
        x.mul_(2)
        return half


class InPlaceOnView(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.halve = linear(), DoublesHalf()
        self.act, self.last = Shifts(), nn.Linear(2, 2)

    def forward(self, x):
        return self.last(self.halve(self.act(self.first(x).view(-1, 4))))


class ReturnsItsInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.same, self.last = linear(), nn.Identity(), linear()

    def forward(self, x):
        return self.last(self.same(self.first(x)))


class TakesKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = linear()

    def forward(self, *, features):
        return self.fc(features).tanh()


class KeywordOnly(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner = linear(), TakesKeyword()

    def forward(self, x):
        return self.inner(features=self.first(x))


class FrozenFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).requires_grad_(False)

    @torch.no_grad()
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.layers(x).cos()


class InBlocks(nn.Module):
    """Calls inside `no_grad` and `autocast`, and around them."""

    def __init__(self):
        super().__init__()
        self.frozen, self.a, self.b = FrozenFeatures(), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        y = self.frozen(x)
        with torch.autocast("cpu"):
            return self.b(self.a(self.a(x))) + y + self.frozen(x)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = linear()

    def forward(self, x):
        return self.fc(self.fc(x))


@dataclass
class Pair:
    mean: torch.Tensor
    spread: torch.Tensor


class GivesPair(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.spread = linear(), linear()

    def forward(self, x):
        return Pair(self.mean(x), self.spread(x).exp())


class DataclassOutput(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = GivesPair()

    def forward(self, x):
        return self.inner(x)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.last = linear(), linear()
        self.block = nn.Sequential(linear(), nn.Tanh(), linear())
        self.reentrant = reentrant

    def forward(self, x):
        return self.last(checkpoint(self.block, self.first(x), use_reentrant=self.reentrant))


class CallsItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = linear()

    def forward(self, x, depth=2):
        return self(self.fc(x), depth - 1).tanh() if depth else x


class HoldsItsParent(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = TakesKeyword()
        self.child.parent = self

    def forward(self, x):
        return self.child(features=x)


class DiscardsOne(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.dropped = linear(), linear()

    def forward(self, x):
        self.dropped(x)
        return self.used(x)


class HoldsNonLeaf(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = linear()
        self.scale = nn.Parameter(torch.ones(4)).exp()

    def forward(self, x):
        return self.fc(x) * self.scale


def features():
    return torch.randn(2, 4)


CASES = {
    "containers": lambda: (Mod(), {"x": features()}),
    "branches": lambda: (Branches(), features()),
    "two embeddings": lambda: (TwoEmbeddings(), torch.randint(9, (2, 3))),
    "fan-out": lambda: (FanOut(), torch.randn(2, 3, 4)),
    "residual": lambda: (Residual(), features()),
    "in-place on a view": lambda: (InPlaceOnView(), features()),
    "returns its input": lambda: (ReturnsItsInput(), features()),
    "keyword-only": lambda: (KeywordOnly(), features()),
    "twice in a row": lambda: (Twice(), features()),
    "dataclass output": lambda: (DataclassOutput(), features()),
    "reentrant checkpoint": lambda: (Checkpointed(reentrant=True), features()),
    "plain checkpoint": lambda: (Checkpointed(reentrant=False), features()),
    "calls itself": lambda: (CallsItself(), features()),
    "holds its parent": lambda: (HoldsItsParent(), features()),
    "discards one": lambda: (DiscardsOne(), features()),
    "holds a non-leaf": lambda: (HoldsNonLeaf(), features()),
    "transformer layer": lambda: (
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        torch.randn(2, 3, 4),
    ),
}
