"""What a model holds and torch does not know of, or knows twice. Each takes a batch of width 4."""

import weakref

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from sample_models.faults.gradients import TwoLayers, linear


class OneLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = linear()

    def forward(self, x):
        return self.a(x)


# unregistered-module


class LayersInAList(OneLayer):
    def __init__(self):
        super().__init__()
        self.layers = [linear(), nn.Sequential(linear(), nn.BatchNorm1d(4), nn.Dropout())]

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.a(x)


class LayersInADict(OneLayer):
    def __init__(self):
        super().__init__()
        self.heads = {"left": [linear()], "right": [linear()]}

    def forward(self, x):
        return self.heads["left"][0](self.a(x))


class LayerMadeInForward(OneLayer):
    def forward(self, x):
        return nn.Linear(4, 4)(self.a(x))


class ListOfRegisteredLayers(TwoLayers):
    def __init__(self):
        super().__init__()
        self.order = [self.a, nn.Sequential(nn.ReLU(), self.b)]
        self.decayed = [self.a.weight, self.b.weight]

    def forward(self, x):
        return self.order[1](self.order[0](x))


class ListOfActivations(OneLayer):
    def __init__(self):
        super().__init__()
        self.activations = [nn.ReLU(), nn.Tanh()]

    def forward(self, x):
        return nn.Softmax(1)(self.activations[1](self.a(x)))


# unregistered-parameter


class Scaled(OneLayer):
    def forward(self, x):
        return self.a(x) * self.w


class ScaledParameter(Scaled):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4)) * 2


class TensorThatRequiresGrad(Scaled):
    def __init__(self):
        super().__init__()
        self.w = torch.ones(4, requires_grad=True)


class ParametersInAList(OneLayer):
    def __init__(self):
        super().__init__()
        self.scales = [nn.Parameter(torch.ones(4)) for _ in range(2)]

    def forward(self, x):
        return self.a(x) * self.scales[0] + self.scales[1]


class ParameterMadeInForward(OneLayer):
    def forward(self, x):
        return self.a(x) * nn.Parameter(torch.randn(4))


class ParameterMadeOnFirstCall(OneLayer):
    def forward(self, x):
        if not hasattr(self, "w"):
            self.w = nn.Parameter(torch.ones(x.shape[1]))
        return self.a(x) * self.w


class Reparametrized(TwoLayers):
    def __init__(self):
        super().__init__()
        prune.l1_unstructured(self.a, "weight", 0.5)
        parametrizations.weight_norm(self.b)


class SpectralNorms(TwoLayers):
    def __init__(self):
        super().__init__()
        nn.utils.spectral_norm(self.a)
        parametrizations.spectral_norm(self.b)


class Lazy(TwoLayers):
    def __init__(self):
        super().__init__()
        self.b = nn.LazyLinear(4)


# unregistered-tensor


class PlainTensor(Scaled):
    def __init__(self):
        super().__init__()
        self.w = torch.arange(4.0)


class PlainTableInAChild(nn.Module):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.randn(16, 4)

        def forward(self, x):
            return x + self.table[3].to(x.dtype)

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(linear(), self.Positions())

    def forward(self, x):
        return self.body(x)


class ScalarAttribute(Scaled):
    def __init__(self):
        super().__init__()
        self.w = torch.tensor(2.0)


class RebuiltAroundItsOwnWeights(OneLayer):
    def forward(self, x):
        layer = nn.Linear(4, 4)
        layer.weight, layer.bias = self.a.weight, self.a.bias
        return layer(x)


class TensorsMadeInForward(OneLayer):
    def forward(self, x):
        self.last = torch.tensor([1.0, 2.0, 3.0, 4.0]) + torch.arange(4)
        return self.a(x) * self.last


class TensorMovedByForward(PlainTensor):
    def forward(self, x):
        return self.a(x) * self.w[:4].to(x.device)


class AnchorsMovedByForward(PlainTensor):
    """As torchvision's SSD does: work on the CPU, and move the result."""

    def forward(self, x):
        return self.a(x) * torch.cat([self.w[:2], torch.ones(2)]).to(x.device)


class OnlyTheResultIsMoved(PlainTensor):
    def forward(self, x):
        return (self.a(x) * self.w).to(x.device)


class TensorNeverRead(PlainTensor):
    def forward(self, x):
        return self.a(x)


# repeated-layer


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def one_layer_three_times():
    return Stack([linear()] * 3)


def one_block_twice():
    return nn.Sequential(*[nn.Sequential(linear(), nn.ReLU(), linear()), nn.Tanh()] * 2)


def shared_activations():
    relu, prelu = nn.ReLU(), nn.PReLU()
    return Stack([linear(), relu, prelu, linear(), relu, prelu])


class CalledInALoop(OneLayer):
    def forward(self, x):
        for _ in range(3):
            x = self.a(x)
        return x


# module-cycle


class ChildHoldsParent(OneLayer):
    def __init__(self):
        super().__init__()
        self.a.parent = self


class ChildRefersToParent(OneLayer):
    def __init__(self):
        super().__init__()
        self.a.parent = weakref.ref(self)
        self.a.owners = [self]
