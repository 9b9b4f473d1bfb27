import torch
from torch import nn


class Tied(nn.Module):
    """32 tied weights, 8 biases, 8 of normalization and 160 of LSTM; 9 + 3 in buffers."""

    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding(8, 4)
        self.blocks = nn.ModuleList([nn.BatchNorm1d(4)])
        self.rnn = nn.LSTM(4, 4)
        self.head = nn.Linear(4, 8)
        self.head.weight = self.emb.weight
        self.head.bias.requires_grad_(False)
        self.register_buffer("steps", torch.arange(3))
        self.plain = torch.ones(8)

    def forward(self, ids):
        return self.head(self.rnn(self.blocks[0](self.emb(ids)))[0]) * self.plain + self.steps[0]


class Tagged(torch.Tensor):
    pass


def trained():
    model = Tied()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor([1, 2])).sum().backward()
    optimizer.step()
    return model, optimizer
