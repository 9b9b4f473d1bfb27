"""Models whose first layer does not tell their inputs. Each is one kind that real ones are."""

import shlex

import pytest
import torch
from torch import nn, rand, randint, randn
from torch.utils._python_dispatch import TorchDispatchMode

import modinspect


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch, self.time, self.kind = nn.Conv2d(4, 8, 2), nn.Linear(1, 8), nn.Embedding(5, 8)

    def forward(self, sample, timestep=None, class_labels=None):
        condition = self.time(timestep.float()[:, None]) + self.kind(class_labels)
        return self.patch(sample) + condition[..., None, None]


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.visual, self.words = nn.Conv2d(3, 8, 4), nn.Embedding(50, 8)

    def forward(self, image=None, text=None):
        seen = self.visual(image).mean((2, 3))
        return seen if text is None else seen * self.words(text).mean(1)


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(8, 4), nn.Linear(6, 4)

    def forward(self, x, context=None):
        query, key = self.query(x), self.key(x if context is None else context)
        return torch.einsum("bd,bnd->bn", query, key)


class PassesOn(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.other = nn.Embedding(9, 4), nn.Linear(6, 4)

    def forward(self, ids, **others):
        return self.attend(self.words(ids), **others)

    def attend(self, x, context=None):
        assert context is not None, "context must be given"
        return x + self.other(context).mean(1, keepdim=True)


class Matcher(nn.Conv2d):
    def __init__(self):
        super().__init__(1, 4, 3)

    def forward(self, data):
        return super().forward(data["left"]) - super().forward(data["right"])


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Conv2d(3, 4, 3)

    def forward(self, images, targets=None):
        if self.training and targets is None:
            raise ValueError("targets should not be none in training")
        boxes = self.body(torch.stack(list(images))).mean((2, 3))
        return {"loss": (boxes - torch.cat([each["boxes"] for each in targets])).abs().mean()}


class ChecksAfterAStride(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(5, 8, 3, 2, 1)
        self.register_buffer("waves", torch.zeros(75, 8))

    def forward(self, mel):
        x = self.conv(mel).mT
        assert x.shape[1:] == self.waves.shape, "wrong length"
        return x + self.waves


class WantsAMultiple(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, 1)

    def forward(self, x):
        if x.shape[-1] % (self.in_channels + 9) != 0:
            raise ValueError("cannot be cut into windows")
        return super().forward(x)


class Documented(nn.Module):
    def __init__(self):
        super().__init__()
        self.joints, self.out = 7, nn.Linear(5, 2)

    def forward(self, poses):
        """Args:
        poses (Tensor): of shape (batch, time, joints, 3).
        """
        return self.out(torch.einsum("btjc,jcd->btd", poses, torch.ones(7, 3, 5)))


class AddsInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch, self.table = nn.Conv2d(3, 4, 8, 8), nn.Parameter(torch.zeros(1, 36, 4))

    def forward(self, x):
        x = self.patch(x).flatten(2).mT
        x += self.table
        return x


class Powers(nn.Conv2d):
    def __init__(self):
        super().__init__(10, 4, 3)

    def forward(self, x):
        return super().forward(torch.cat([x**power for power in range(10)], 1))


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_steps, self.n_features, self.mix = 12, 5, nn.Linear(120, 1)

    def forward(self, x, missing_mask):
        return self.mix(torch.cat([x * missing_mask, missing_mask], 2).flatten(1))


class IdsInATable(nn.Module):
    def __init__(self):
        super().__init__()
        self.city, self.out = nn.Embedding(3, 4), nn.Linear(2, 4)

    def forward(self, x):
        return self.city(x[:, :6].long()).sum(1) + self.out(x[:, 6:8])


class EdgeNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.node, self.edge = nn.Linear(4, 6), nn.Linear(3, 6)

    def forward(self, x, edge_index, edge_attr):
        nodes = self.node(x)
        return nodes.index_add(0, edge_index[1], nodes[edge_index[0]] * self.edge(edge_attr))


class LossOnRequest(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.projection = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x, return_loss=False):
        return self.projection(self.body(x)).square().mean() if return_loss else self.body(x)


class Unconditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(3))

    def forward(self, c=None):
        return self.mean * 2 if c is None else self.conditioner(c)


def test_a_model_that_takes_nothing():
    report = modinspect.trace(Unconditional())
    assert (report.error, report.calls[0].inputs) == (None, ())


IMAGES = rand(3, 3, 8, 8)
# Inputs that each model's author would give it.
RIGHT = {
    Denoiser: (randn(3, 4, 8, 8), randint(9, (3,)), randint(5, (3,))),
    TwoTowers: (IMAGES, randint(50, (3, 5))),
    CrossAttention: (randn(3, 8), randn(3, 5, 6)),
    PassesOn: {"ids": randint(9, (3, 5)), "context": randn(3, 2, 6)},
    Matcher: ({"left": IMAGES[:, :1], "right": IMAGES[:, :1]},),
    Detector: (list(IMAGES), [{"boxes": rand(1, 4)}] * 3),
    ChecksAfterAStride: (randn(3, 5, 150),),
    WantsAMultiple: (randn(3, 2, 11, 11),),
    Documented: (randn(3, 4, 7, 3),),
    AddsInPlace: (randn(3, 3, 48, 48),),
    Powers: (IMAGES[:, :1],),
    Forecaster: (randn(3, 12, 5), torch.ones(3, 12, 5)),
    IdsInATable: (torch.ones(3, 8),),
    EdgeNetwork: (randn(5, 4), randint(5, (2, 9)), randn(9, 3)),
    LossOnRequest: (randn(3, 3), True),
}


@pytest.mark.parametrize("build", RIGHT, ids=lambda build: build.__name__)
def test_a_guess_calls_what_the_right_inputs_call_and_can_be_repeated(build, cli):
    model, right, called = build(), RIGHT[build], set()
    hooks = [
        layer.register_forward_pre_hook(lambda *_, name=name: called.add(name))
        for name, layer in model.named_modules()
    ]
    model(**right) if isinstance(right, dict) else model(*right)
    for hook in hooks:
        hook.remove()
    report = modinspect.trace(model)
    assert (report.error, {call.fqn for call in report.calls}) == (None, called)

    words = shlex.split(report.run.guess)
    pairs = list(zip(words[::2], words[1::2], strict=True))
    value = {text.partition("=")[0]: True for flag, text in pairs if flag == "--value"}
    shapes = [text for flag, text in pairs if flag == "--input"]
    assert modinspect.trace(model, input=shapes, value=value).calls == report.calls


class Joins(nn.Linear):
    def forward(self, x):
        x = torch.cat((x, x, x), 0)
        return super().forward(x)


def test_code_is_not_read_as_a_documented_shape():
    assert modinspect.trace(Joins(3, 1)).run.guess == "--input 2x3"


def test_the_parts_of_a_dict_can_be_given():
    report = modinspect.trace(Matcher(), input=["data.left=5x1x9x9"])
    assert [value.shape for value in report.calls[0].inputs] == [(5, 1, 9, 9)] * 2


class ClosedTower(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(2, 2), nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9))

    def forward(self, x, extra=None):
        return self.small(x) if extra is None else self.large(extra.no_such_method())


def test_a_guess_that_leaves_much_idle_says_so():
    (note,) = modinspect.trace(ClosedTower()).notes
    assert "97% of the parameters idle: large" in note and "left out extra" in note


class ShortTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.slots = nn.Embedding(9, 4), nn.Embedding(5, 4)

    def forward(self, ids):
        return self.words(ids) + self.slots(torch.arange(ids.shape[1]))


def test_no_index_out_of_range_reaches_an_operator():
    """On a GPU, one would end all further use of the device."""
    fits = []

    class Device(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.embedding.default:
                fits.append(int(args[1].max()) < len(args[0]))
            return operator(*args, **kwargs or {})

    with Device():
        report = modinspect.trace(ShortTable())
    assert report.error is None and fits and all(fits)
