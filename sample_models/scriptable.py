"""Models whose control flow, state and types TorchScript keeps."""

import torch
from torch import nn


class Branching(nn.Module):
    """Which layers run, and how often, depends on the data."""

    def __init__(self):
        super().__init__()
        self.positive, self.negative = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.loop = nn.Linear(4, 4)

    def forward(self, x):
        rounds = int(x[0, 0].abs())
        if x.sum() > 0:  # noqa: SIM108
            x = self.positive(x)
        else:
            x = self.negative(x)
        for _ in range(rounds):
            x = self.helper(x)
        return x

    def helper(self, x):
        return self.loop(x)

    @torch.jit.export
    def encode(self, x):
        return self.positive(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, x):
        states, _ = self.lstm(x)
        return self.head(states[:, -1])


class Counting(nn.Module):
    """Keeps state between runs, part of it with a graph."""

    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.runs, self.state = 0, torch.zeros(4)

    def forward(self, x):
        self.runs += 1
        self.state = self.norm(self.fc(x + self.state))
        return self.state


class Forking(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        future = torch.jit.fork(self.a, x)
        return self.b(x) + torch.jit.wait(future)


class Box:
    def __init__(self, content: torch.Tensor):
        self.content = content


class Packs(nn.Linear):
    def forward(self, x) -> tuple[Box, torch.Tensor]:
        return Box(x @ self.weight), self.bias * 2


class UsesScriptClass(nn.Module):
    def __init__(self):
        super().__init__()
        self.packs = Packs(4, 4)

    def forward(self, x):
        box, shift = self.packs(x)
        return box.content + shift


class Sinusoid(nn.Linear):
    """Whole numbers times a Python float, which tracing stores as a float64 tensor."""

    def forward(self, x):
        return super().forward(x * torch.exp(torch.arange(4) * -0.5))
