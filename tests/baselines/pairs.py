"""A reference model, a port of it with other names and layouts, and ways to get the port wrong."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

WIDTH = 16


class Dense(nn.Module):
    """Keeps its weight the other way round from Linear, as GPT-2's layers do."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln = nn.LayerNorm(WIDTH)
        self.c_fc, self.act = Dense(WIDTH, 2 * WIDTH), nn.GELU()
        self.c_down, self.c_proj = Dense(2 * WIDTH, WIDTH), Dense(WIDTH, WIDTH)
        self.drop = nn.Dropout(0.5)

    def forward(self, x):
        return x + self.drop(self.c_proj(self.c_down(self.act(self.c_fc(self.ln(x))))))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(20, WIDTH)
        self.h = nn.ModuleList(Layer() for _ in range(3))
        self.lm_head = Dense(WIDTH, 20)

    def forward(self, input_ids):
        x = self.wte(input_ids)
        for layer in self.h:
            x = layer(x)
        return {"logits": self.lm_head(x)}


class Block(nn.Module):
    def __init__(self, layer, fault):
        super().__init__()
        self.fault = fault
        self.norm = nn.LayerNorm(WIDTH, eps={"eps": 1e-1, "small eps": 3e-4}.get(fault, 1e-5))
        self.up, self.down = linear(layer.c_fc), linear(layer.c_down, reshaped=fault == "reshaped")
        self.out = linear(layer.c_proj, as_stored=fault == "untransposed")
        if fault == "bias":
            nn.init.ones_(self.up.bias)

    def forward(self, x):
        """On rows, where the reference has sequences."""
        hidden = self.up(self.norm(x))
        hidden = self.out(self.down(F.relu(hidden) if self.fault == "relu" else F.gelu(hidden)))
        return hidden if self.fault == "residual" else x + hidden


def linear(dense, as_stored=False, reshaped=False):
    layer = nn.Linear(*dense.weight.shape)
    weight = dense.weight.reshape(layer.weight.shape) if as_stored or reshaped else dense.weight.T
    layer.load_state_dict({"weight": weight, "bias": dense.bias})
    return layer


class Port(nn.Module):
    """Under one seed it has the weights of Reference. The `faults` are those of its blocks."""

    def __init__(self, faults=(None, None, None)):
        super().__init__()
        source = Reference()
        self.tokens = source.wte
        self.blocks = nn.Sequential(*map(Block, source.h, faults))
        self.head = linear(source.lm_head)

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids).flatten(0, 1))).unflatten(0, ids.shape)


def convolutions(stride=1):
    layers = []
    for channels in (3, 4, 4):
        norm = nn.BatchNorm2d(4)
        nn.init.uniform_(norm.running_var, 0.2, 2)
        nn.init.normal_(norm.running_mean)
        layers += [nn.Conv2d(channels, 4, 3, stride if layers else 1, 1), norm, nn.ReLU(True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)).eval()


def folded(wrongly=None, renumbered=False):
    net = convolutions()
    for at in (0, 3, 6):
        net[at + 1].eps = 1.0 if at == wrongly else 1e-5
        net[at], net[at + 1] = fuse_conv_bn_eval(net[at], net[at + 1]), nn.Identity()
    kept = (layer for layer in net if not (renumbered and isinstance(layer, nn.Identity)))
    return nn.Sequential(*kept)


def mlp():
    return nn.Sequential(
        nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)
    )


def quantized(broken=False):
    net = mlp()
    if broken:
        net[2].weight.data.neg_()
    return torch.ao.quantization.quantize_dynamic(net)


class Attention(nn.Module):
    def __init__(self, fused=False, swapped=False, shifted=None):
        super().__init__()
        self.fused = fused
        parts = {name: nn.Linear(8, 8) for name in ("q", "k", "v", "out")}
        if swapped:
            parts["q"], parts["k"] = parts["k"], parts["q"]
        if shifted:
            parts[shifted].weight.data += 0.5
        self.out = parts.pop("out")
        if fused:
            self.qkv = nn.Linear(8, 24)
            for name in ("weight", "bias"):
                getattr(self.qkv, name).data = torch.cat([getattr(p, name) for p in parts.values()])
        else:
            self.q, self.k, self.v = parts.values()

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1) if self.fused else (self.q(x), self.k(x), self.v(x))
        return self.out(F.scaled_dot_product_attention(q, k, v))


class Patches(nn.Module):
    """One layer as a convolution, or as a Linear on channels-last."""

    def __init__(self, last=False):
        super().__init__()
        self.last, conv, self.head = last, nn.Conv2d(3, 5, 1), nn.Linear(5, 2)
        self.mix = nn.Linear(3, 5) if last else conv
        self.mix.load_state_dict(
            {"weight": conv.weight.view_as(self.mix.weight), "bias": conv.bias}
        )

    def forward(self, x):
        x = self.mix(x.flatten(2).mT) if self.last else self.mix(x).flatten(2).mT
        return self.head(x)


class Returning(nn.Module):
    def __init__(self, what="both"):
        super().__init__()
        self.what, self.a, self.b = what, nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        a, b = self.a(x), self.b(x)
        return {
            "both": (a, b),
            "swapped": (b, a),
            "first": a,
            "named": {"a": a, "b": b},
            "named backwards": {"b": b, "a": a},
            "cut": (a, b[:, :2]),
            "nan": (a, b * torch.nan),
            "only nan": a * torch.nan,
            "masked": (a.masked_fill(x > 0, -1e9), b),
            "masked and shifted": ((a + 0.01).masked_fill(x > 0, -1e9), b),
            "one": (a, 1),
            "two": (a, 2),
            "nothing": None,
        }[self.what]


class Positions(nn.Module):
    def __init__(self, shift=0.0):
        super().__init__()
        self.table = nn.Parameter(torch.randn(2, 4) + shift)

    def forward(self):
        return self.table


class WithPositions(nn.Module):
    def __init__(self, shift=0.0):
        super().__init__()
        self.positions, self.fc = Positions(shift), nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x + self.positions())


def statically_quantized(broken=False):
    """Each convolution takes in its BatchNorm and its ReLU, and leaves an Identity for each."""
    quantization, net = torch.ao.quantization, convolutions()
    if broken:
        net[4].running_var.fill_(1e-3)
    net = quantization.fuse_modules(net, [[str(n), str(n + 1), str(n + 2)] for n in (0, 3, 6)])
    net = nn.Sequential(quantization.QuantStub(), *net, quantization.DeQuantStub()).eval()
    net.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(net, inplace=True)(torch.randn(16, 3, 8, 8))
    return quantization.convert(net)


class Branch(nn.Module):
    """With a scale of zero it starts as the identity, as timm's residual blocks do."""

    def __init__(self, scale):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.drop = None if scale else nn.Identity()
        nn.init.constant_(self.norm.weight, scale)

    def forward(self, x):
        return x + self.norm(self.fc(self.drop(x) if self.drop else x))


def branches(scale=1.0):
    return nn.Sequential(Branch(scale), Branch(scale))


class Heads(nn.Module):
    """Attention by hand or by torch's layer, over a table of positions."""

    def __init__(self, stock=False, fault=None):
        super().__init__()
        self.stock, self.fault = stock, fault
        self.first, self.table = nn.Linear(8, 8), nn.Parameter(torch.randn(5, 8))
        self.norm, layer = nn.LayerNorm(8), nn.MultiheadAttention(8, 2, batch_first=True)
        if fault == "table":
            nn.init.zeros_(self.table)
        if fault == "transposed":
            layer.out_proj.weight.data = layer.out_proj.weight.T.clone()
        if stock:
            self.attention = layer
        else:
            self.qkv, self.out = nn.Linear(8, 24), layer.out_proj
            self.qkv.weight, self.qkv.bias = layer.in_proj_weight, layer.in_proj_bias

    def forward(self, x):
        x = self.norm(self.first(x) + self.table)
        if self.stock:
            return self.attention(x, x, x)[0]
        heads = 4 if self.fault == "heads" else 2
        q, k, v = self.qkv(x).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fault:
            k = torch.cat([k], -2)  # as a key-value cache does, to no effect
        y = F.scaled_dot_product_attention(q, k, v, is_causal=self.fault == "causal")
        y = y.transpose(1, 2).flatten(2)
        return self.out(y[:, -1:] if self.fault == "last" else y)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return self.base(x) + self.extra(x)


def adapted(merged_by=None):
    """An adapter under a wrapper's prefix, or merged into the weight with this scale."""
    attention = Attention()
    attention.v = layer = Adapted(attention.v)
    net = nn.Sequential(OrderedDict(body=nn.Sequential(OrderedDict(attention=attention))))
    if merged_by is None:
        return nn.Sequential(OrderedDict(wrapped=net))
    layer.base.weight.data += merged_by * layer.extra.weight
    attention.v = layer.base
    return net


class Router(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def forward(self, scores):
        return scores * 2, scores.topk(self.k).values


class Routed(nn.Module):
    def __init__(self, k=2):
        super().__init__()
        self.fc, self.router = nn.Linear(4, 4), Router(k)

    def forward(self, x):
        return self.router(self.fc(x))[1].sum(-1)
