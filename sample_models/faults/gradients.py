"""Parameters that get no gradient, or not always, or two. Each model takes a batch of width 4."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def linear():
    return nn.Linear(4, 4)


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = linear()
        self.b = linear()

    def forward(self, x):
        return self.b(self.a(x))


# unused-parameter


class ForgottenLayer(TwoLayers):
    def forward(self, x):
        return self.a(self.a(x))


class DeadSubtree(TwoLayers):
    def __init__(self):
        super().__init__()
        self.aux = nn.Sequential(linear(), nn.LayerNorm(4), nn.Sequential(linear()))


class DeadInEveryBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(ForgottenLayer(), ForgottenLayer())

    def forward(self, x):
        return self.blocks(x)


class LastLayerLeftOut(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(linear() for _ in range(3))

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            if index < 2:
                x = layer(x)
        return x


class OnlyItsShapeIsRead(TwoLayers):
    def forward(self, x):
        return self.a(x) + torch.zeros_like(self.b.bias) + self.b.weight.shape[0]


class OptionalCondition(TwoLayers):
    def forward(self, x, condition: torch.Tensor | None = None):
        return self.a(x) if condition is None else self.a(x) + self.b(condition)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        x = x.unsqueeze(1)
        return self.attention(x, x, x)[0]


class ReadWithoutCall(TwoLayers):
    def forward(self, x):
        return self.b.forward(F.linear(x, self.a.weight, self.a.bias))


class FrozenSpare(ForgottenLayer):
    def __init__(self):
        super().__init__()
        self.b.requires_grad_(False)


class TrainingHead(TwoLayers):
    def forward(self, x):
        x = self.a(x)
        return x + self.b(x) if self.training else x


# detached-parameter


class Discarded(TwoLayers):
    def forward(self, x):
        self.b(x)
        return self.a(x)


class DiscardedChain(TwoLayers):
    def __init__(self):
        super().__init__()
        self.c = linear()

    def forward(self, x):
        torch.relu(self.b(torch.relu(self.a(x))))
        return self.c(x)


class Detached(TwoLayers):
    def forward(self, x):
        return self.b(torch.relu(self.a(x)).detach())


class DetachedAndRevived(TwoLayers):
    def forward(self, x):
        return self.b(self.a(x).detach().requires_grad_())


class ThroughData(TwoLayers):
    def forward(self, x):
        return self.b(self.a(x).data)


class UnderNoGrad(DiscardedChain):
    def forward(self, x):
        with torch.no_grad():
            x = self.b(self.a(x))
        return self.c(x)


class ReentrantFirstLayer(TwoLayers):
    def forward(self, x):
        return self.b(checkpoint(self.a, x, use_reentrant=True))


class ThroughArgmax(TwoLayers):
    def forward(self, x):
        return self.b(x) * self.a(x).argmax(1, keepdim=True)


class ThroughTheIndicesOfMax(TwoLayers):
    def forward(self, x):
        return x * self.b(self.a(x)).max(1, keepdim=True).indices


class RoundsWithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return None


class BehindAFunctionThatReturnsNone(TwoLayers):
    def forward(self, x):
        return RoundsWithoutGradient.apply(self.b(self.a(x)))


class LeftOutOfTheLoss(TwoLayers):
    def forward(self, x):
        return {"loss": self.a(x).square().mean(), "extra": self.b(x)}


class FreshLora(TwoLayers):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.b.weight)


class FrozenTeacher(FrozenSpare):
    def forward(self, x):
        with torch.no_grad():
            target = self.b(x)
        return self.a(x) - target


class ProbeOnFrozenBackbone(Detached):
    def __init__(self):
        super().__init__()
        self.a.requires_grad_(False)


class ProbeBesideTheLoss(TwoLayers):
    def forward(self, x):
        features = self.a(x)
        return features, self.b(features.detach())


class WrittenIntoASlice(TwoLayers):
    def forward(self, x):
        joined = x.new_zeros(x.shape[0], 8)
        joined[:, :4] = self.a(x)
        joined[:, 4:] = self.b(x)
        return joined


# sometimes-unused


class LayerDrop(TwoLayers):
    def forward(self, x):
        x = self.a(x)
        return x if self.training and bool(torch.rand([]) < 0.1) else self.b(x)


class PythonLayerDrop(TwoLayers):
    def forward(self, x):
        x = self.a(x)
        return x if self.training and random.random() < 0.5 else self.b(x)


class BranchOnData(TwoLayers):
    def forward(self, x):
        return self.a(x) if self.training and bool(x.sum() > 0) else self.b(x)


class Experts(nn.Module):
    """More experts than a few small batches can reach."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(4, 64)
        self.experts = nn.ModuleList(linear() for _ in range(64))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(1).topk(1)
        rows = [self.experts[n](row) for n, row in zip(chosen[:, 0].tolist(), x, strict=True)]
        return weights * torch.stack(rows)


class StochasticDepth(TwoLayers):
    def forward(self, x):
        x = self.a(x)
        if self.training:
            return x + self.b(x) * (torch.rand(x.shape[0], 1) < 0.5)
        return x + self.b(x)


# gradient-accumulated-twice


class CheckpointedTwice(TwoLayers):
    reentrant = True

    def forward(self, x):
        x = checkpoint(self.b, self.a(x), use_reentrant=self.reentrant)
        return checkpoint(self.b, x, use_reentrant=self.reentrant)


class InsideAndOutsideACheckpoint(TwoLayers):
    def forward(self, x):
        return checkpoint(self.b, self.b(self.a(x)), use_reentrant=True)


class CheckpointedTwiceWithoutReentry(CheckpointedTwice):
    reentrant = False


class CheckpointedOnce(TwoLayers):
    def forward(self, x):
        return checkpoint(self.b, self.a(self.a(x)), use_reentrant=True)
