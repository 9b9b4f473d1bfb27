"""Sound models that look faulty from one forward pass, and the real faults that resemble them."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


class Spare(nn.Module):
    """No code mentions `spare`. Each subclass finds another use for it."""

    def __init__(self):
        super().__init__()
        self.main, self.spare, self.enabled = nn.Linear(4, 4), nn.Linear(4, 4), False

    def forward(self, x, mask=None):
        return self.main(x) if mask is None else self.main(x) * mask


class BehindAnArgument(Spare):
    def forward(self, x, prompt=None):
        has_prompt = prompt is not None
        return self.main(x) + self.spare(prompt) if has_prompt else self.main(x)


class AfterAnEarlyReturn(Spare):
    def forward(self, x, features_only=True):
        if features_only:
            return self.main(x)
        return self._head(self.main(x))

    def _head(self, x):
        return self.spare(x)


class SecondTower(Spare):
    def forward(self, x, text=None):
        encoded = self._encode(text) if text is not None else None
        return self.main(x), encoded

    def _encode(self, text):
        return self.spare(text)


class ReturnedOnRequest(Spare):
    def forward(self, x, both=False):
        extra = self.spare(x)
        return (self.main(x), extra) if both else self.main(x)


class ReturnedByAHelper(Spare):
    def forward(self, x, both=False):
        hidden, extra = self._both(x)
        return hidden + extra if both else hidden

    def _both(self, x):
        return self.main(x), self.spare(x)


class FoldedForInference(Spare):
    def forward(self, x):
        if self.training:
            return 2 * self.main(x)
        self.spare.weight.data, self.spare.bias.data = 2 * self.main.weight, 2 * self.main.bias
        return self.spare(x)


class SwitchedOffForGood(Spare):
    def forward(self, x, prompt=None):
        if self.enabled and prompt is not None:
            x = x + self.spare(prompt)
        return self.main(x)


class ForgottenBesideAnArgument(Spare):
    def forward(self, x, mask=None):
        self.spare(x)
        return super().forward(x, mask)


class OnlyLookedAfter(Spare):
    def reset_parameters(self):
        nn.init.zeros_(self.spare.weight)

    def head(self):
        return self.spare

    def _never_called(self, x):
        return self.spare(x)

    @torch.no_grad()
    def sample(self, x):
        return self.spare(x)


class UsedByTheLoss(Spare):
    def loss(self, x):
        return self.spare(self(x)).square().mean()


class InferenceForward(Spare):
    @torch.no_grad()
    def forward(self, x):
        return self.spare(self.main(x))

    def training_step(self, x):
        return self.spare(self.main(x)).square().mean()


class CutOnTheTrainingPath(Spare):
    def forward(self, x):
        return self.main(self.spare(x).detach())

    def training_step(self, x):
        return self(x).square().mean()


class Conditional(torch.distributions.Distribution):
    def __init__(self, network, context):
        super().__init__(validate_args=False)
        self.score = lambda x: -(x - network(context)).square().sum(-1)
        self.context = context


class ReturnsADistribution(Spare):
    def forward(self, x):
        return Conditional(self.spare, self.main(x))


class ReturnsANormal(Spare):
    def forward(self, x):
        return torch.distributions.Normal(self.main(x), 1.0)


class Acts(Spare):
    def forward(self, x):
        return self.spare(x).argmax(1), self.main(x)


class ReturnsASample(Spare):
    def forward(self, x):
        return torch.distributions.Normal(self.spare(x), 1.0).sample(), self.main(x)


class DecodesASample(Spare):
    def forward(self, x):
        return self.main(torch.distributions.Normal(self.spare(x), 1.0).sample())


class BothOutputs(Spare):
    def forward(self, x):
        hidden = self.main(x)
        return hidden, self.spare(hidden)


class TakesOneOutput(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = BothOutputs()

    def forward(self, x):
        return self.tower(x)[0]


class WithACopy(nn.Module):
    def __init__(self, name="online_target", make=copy.deepcopy):
        super().__init__()
        self.online = nn.Linear(4, 4)
        self.add_module(name, make(self.online))

    def forward(self, x):
        return self.online(x)


class KeepsItsTemplate(nn.Module):
    def __init__(self):
        super().__init__()
        self.template = nn.Linear(4, 4)
        self.layers = nn.Sequential(*(copy.deepcopy(self.template) for _ in range(2)))

    def forward(self, x):
        return self.layers(x)


class CentresOnItsFirstBatch(nn.Linear):
    def __init__(self, once=True):
        super().__init__(4, 4)
        self.register_buffer("centre", torch.zeros(4))
        self.once, self.ready = once, False

    def forward(self, x):
        if not self.ready:
            self.centre.copy_(x.mean(0))
            self.ready = self.once
        return super().forward(x - self.centre)


class KeepsItsState(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("state", torch.zeros(0))

    def forward(self, x):
        if self.state.shape != x.shape:
            self.state = torch.zeros_like(x)
        self.state = 0.9 * self.state + super().forward(x)
        return self.state


class MovesItsOwnTable(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.table = torch.ones(4)

    def _apply(self, fn, recurse=True):
        self.table = fn(self.table)
        return super()._apply(fn, recurse)

    def forward(self, x):
        return super().forward(x) * self.table


class Classifier(nn.Linear):
    """Returns the logits, and beside them what `score` makes of them and the targets."""

    def __init__(self, score=F.cross_entropy):
        super().__init__(4, 3)
        self.score = score

    def forward(self, x, targets):
        logits = super().forward(x)
        return logits, self.score(logits, targets)


class AfterAWarmUp(Spare):
    steps = 0

    def forward(self, x):
        self.steps += 1
        if self.steps < 1000:
            return self.main(x)
        return self.main(self.spare(x))


class SwitchedOnLater(Spare):
    def enable(self):
        self.enabled = True

    def forward(self, x):
        return self.main(self.spare(x) if self.enabled else x)


class WithNoNumericColumns(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.numeric = nn.Linear(0, 4)

    def forward(self, x):
        return super().forward(x) + self.numeric(x[:, :0])


class OncePerCondition(Spare):
    def forward(self, x, conditions=()):
        return self.main(x) + sum(self.spare(each) for each in conditions)


class Refines(Spare):
    def forward(self, x, rounds=0):
        for _ in range(rounds):
            x = self.spare(x)
        return self.main(x)


class ChosenByName(Spare):
    def forward(self, x, head="main"):
        return getattr(self, head)(x)


class ChosenByMatch(Spare):
    def forward(self, x, head="main"):
        match head:
            case "main":
                return self.main(x)
        return self.spare(x)


class UpdatedApart(Spare):
    def update_value(self, x):
        self.spare(x).square().mean().backward()


class Synchronised(Spare):
    def synchronise(self):
        self.spare.load_state_dict(self.main.state_dict())


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        return F.mse_loss(self.student(x), self.teacher(x).detach())


class Reorders(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.order = torch.tensor([3, 2, 1, 0])

    def forward(self, x):
        return super().forward(x)[:, self.order]


class CachesItsTable(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.table = None
        self(torch.zeros(1, 4))

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(4.0, device=x.device)
        return super().forward(x) + self.table


class SwitchedOffBesideGetattr(Spare):
    def forward(self, x, head="main"):
        return getattr(self, head)(self.spare(x) if self.enabled else x)
