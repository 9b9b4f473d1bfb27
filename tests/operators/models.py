import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Apply(nn.Module):
    """A function of the inputs and then of parameters with the given shapes."""

    def __init__(self, function, *shapes, dtype=None):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList([torch.randn(shape, dtype=dtype) for shape in shapes])

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.body = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))
        self.drop = nn.Dropout()
        self.shortcut = nn.Conv2d(4, 8, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.drop(self.body(x)) + self.shortcut(x)


class Checkpointed(nn.Module):
    """Checkpoints a method, which has a product of its own between two layers."""

    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.stem, self.first, self.last = (nn.Linear(4, 4, bias=False) for _ in range(3))
        self.mix = nn.Parameter(torch.randn(4, 4))

    def block(self, x):
        return self.last(self.first(x @ self.mix).relu()).tanh()

    def forward(self, x):
        return checkpoint(self.block, self.stem(x), use_reentrant=self.reentrant)


class EndsInLayer(Checkpointed):
    """The node that starts the recomputation is a layer's, not the method's."""

    def block(self, x):
        return self.last(self.first(x @ self.mix))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding(8, 4)
        self.body = nn.Linear(4, 4)
        self.head = nn.Linear(4, 8, bias=False)
        self.head.weight = self.emb.weight

    def forward(self, ids):
        return self.head(self.body(self.body(self.emb(ids)) * 2).relu())


def by_name(report):
    return {call.fqn: call for call in report.calls if not call.recompute}
