"""Pairs of models that one batch of random inputs, or one loose tolerance, cannot tell apart."""

import torch
from torch import nn
from torch.nn import functional as F


class Formula(nn.Module):
    """One layer, and whatever is done with its output."""

    def __init__(self, formula, width=6):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.formula = nn.Linear(8, width), formula

    def forward(self, x):
        return self.formula(self.fc(x))


def detection(y, inverted=False):
    """Boxes in pixels, beside a score."""
    score = (4 * y[..., 4:5]).sigmoid()
    return torch.cat([y[..., :4].sigmoid() * 640, 1 - score if inverted else score], -1)


class Pooling(nn.Module):
    def __init__(self, uses_mask=True):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 3)
        self.weigh = (lambda keep: keep) if uses_mask else torch.ones_like

    def forward(self, input_ids, attention_mask=None):
        keep = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        states = self.embed(input_ids)
        keep = self.weigh(keep[..., None].to(states.dtype))
        return self.head((states * keep).sum(1) / keep.sum(1))


class Causal(Pooling):
    """Padding at the end reaches no kept position, whether the mask is used or not."""

    def forward(self, input_ids, attention_mask):
        return (self.embed(input_ids) * self.weigh(attention_mask[..., None])).cumsum(1)


class Tokenwise(Pooling):
    """The two forms differ only at the padded positions."""

    def forward(self, input_ids, attention_mask):
        return self.embed(input_ids) + self.weigh(attention_mask[..., None])


class ByLength(Pooling):
    def forward(self, input_ids, lengths):
        return super().forward(input_ids, torch.arange(input_ids.shape[1]) < lengths[:, None])


class HalfBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Skip(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.act = Apply(HalfBack.apply if fault == "backward" else torch.tanh)
        self.skip = torch.detach if fault == "cut" else torch.clone
        self.b.bias.requires_grad = fault != "frozen"

    def forward(self, x):
        hidden = self.a(x)
        return self.norm(self.skip(hidden) + self.act(self.b(hidden)))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        if x.abs().sum() > 1e6:  # the line that no graph can hold
            return x
        return x


class Bessel(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)  # the line that ONNX lacks


class Packed(torch.Tensor):
    """Holds int8 and claims to be a float, as torchao's weights do."""

    @staticmethod
    def __new__(cls, qdata, scale):
        return torch.Tensor._make_wrapper_subclass(cls, qdata.shape, dtype=scale.dtype)

    def __init__(self, qdata, scale):
        self.qdata, self.scale = qdata, scale

    def __tensor_flatten__(self):
        return ["qdata", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Packed(inner["qdata"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        if operator is torch.ops.aten.detach.default:
            return Packed(args[0].qdata, args[0].scale)
        args = [a.qdata * a.scale if isinstance(a, Packed) else a for a in args]
        return operator(*args, **kwargs or {})


def packed(net):
    scale = net.fc.weight.detach().abs().max() / 127
    weight = Packed((net.fc.weight.detach() / scale).round().to(torch.int8), scale)
    net.fc.weight = nn.Parameter(weight, requires_grad=False)
    return net


class Params4bit(nn.Parameter):
    """The class of bitsandbytes' weights, which are bytes."""


class FourBits(Formula):
    def __init__(self, formula):
        super().__init__(formula)
        self.scale = float(self.fc.weight.detach().abs().max()) / 7
        codes = (self.fc.weight.detach() / self.scale).round().add(8).to(torch.uint8)
        self.codes = Params4bit(codes, requires_grad=False)

    def forward(self, x):
        return F.linear(x, (self.codes.float() - 8) * self.scale, self.fc.bias)


class ListCache:
    def __init__(self, *tensors):
        self.layers = list(tensors)


class OwnCache(ListCache):
    pass


class Caching(nn.Module):
    """`store` makes what it returns beside the logits. `scale` is moved from `head` into `v`."""

    def __init__(self, store=ListCache, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.store = nn.Embedding(50, 8), store
        self.k, self.v, self.head = (nn.Linear(8, 8, bias=False) for _ in range(3))
        self.v.weight.data *= scale
        self.head.weight.data /= scale

    def forward(self, input_ids, attention_mask):
        x = self.embed(input_ids)
        k, v = self.k(x), self.v(x)
        return self.head(k.sigmoid() * v), self.store(k, v)
