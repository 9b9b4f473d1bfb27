"""Outputs that are not finite, not repeatable, or not each sample's own."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from sample_models.faults.gradients import TwoLayers, linear


class Between(TwoLayers):
    """Takes a batch of width 4."""

    def __init__(self, middle):
        super().__init__()
        self.middle = middle

    def forward(self, x):
        return self.b(self.middle(self.a(x)))


# non-finite-output


class LogOfNegative(nn.Module):
    def forward(self, x):
        return torch.log(-x.abs() - 1)


class Overflow(nn.Module):
    def forward(self, x):
        return torch.exp(x.abs() + 1000)


class RootOfZero(nn.Module):
    """Finite in forward. Its gradient is not."""

    def forward(self, x):
        return x + torch.sqrt(x * 0)


class MaskedSoftmax(nn.Module):
    def __init__(self, hidden=2):
        super().__init__()
        self.hidden = hidden

    def forward(self, x):
        return x.masked_fill(torch.arange(4) < self.hidden, float("-inf")).softmax(1)


class HarmlessLogOfZero(nn.Module):
    def forward(self, x):
        return (x + torch.log(torch.arange(4.0))).softmax(1)


class MaskedLogits(TwoLayers):
    def forward(self, x):
        return self.b(self.a(x)).masked_fill(torch.arange(4) < 2, float("-inf")).log_softmax(1)


def log_of_negative():
    return Between(LogOfNegative())


def overflow():
    return Between(Overflow())


def root_of_zero():
    return Between(RootOfZero())


def wholly_masked_row():
    return Between(MaskedSoftmax(hidden=4))


def partly_masked_row():
    return Between(MaskedSoftmax())


def harmless_log_of_zero():
    return Between(HarmlessLogOfZero())


def nan_weight():
    model = TwoLayers()
    with torch.no_grad():
        model.a.weight[0, :3] = float("nan")
    return model


# random-in-eval


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.1)


class AttentionAlwaysDrops(nn.Module):
    def forward(self, x):
        x = x.view(-1, 2, 2)
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).flatten(1)


class PythonNoise(nn.Module):
    def forward(self, x):
        return x * random.random()


class DropsInTraining(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, training=self.training)


class IdleDraws(nn.Module):
    def forward(self, x):
        torch.rand([])
        x = x.view(-1, 1, 2, 2)
        return F.rrelu(F.scaled_dot_product_attention(x, x, x)).flatten(1)


def functional_dropout():
    return Between(AlwaysDrops())


def attention_dropout():
    return Between(AttentionAlwaysDrops())


def python_noise():
    return Between(PythonNoise())


def dropout_layers():
    return Between(nn.Sequential(nn.Dropout(), DropsInTraining()))


def idle_draws():
    return Between(IdleDraws())


# batch-mixing


class Encoder(nn.Module):
    """Takes batch × sequence × 4."""

    def __init__(self, batch_first=False):
        super().__init__()
        self.embed = linear()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first)

    def forward(self, x):
        return self.layer(self.embed(x))


class PooledLstm(nn.Module):
    """Takes batch × sequence × 4."""

    def __init__(self, batch_first=False):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, num_layers=2, batch_first=batch_first)

    def forward(self, x):
        steps, (hidden, _) = self.lstm(x)
        return steps[:, -1], hidden


class TwoTowers(Encoder):
    """Takes a batch of width 4, and batch × sequence × 4."""

    def forward(self, summary, sequence):
        return summary + super().forward(sequence).mean(1)


class ViewForTranspose(nn.Module):
    def forward(self, x):
        return x.t().reshape(x.shape)


class Pairwise(TwoLayers):
    def forward(self, x):
        return self.a(x) @ self.b(x).t()


class BatchSummary(TwoLayers):
    def forward(self, x):
        x = self.b(self.a(x))
        return x, x.mean(0), x.sum()


class ContrastiveLoss(TwoLayers):
    def forward(self, x):
        a, b = self.a(x), self.b(x)
        return {"features": a, "pair_loss": (a @ b.t()).logsumexp(1) - (a * b).sum(1)}


def wrong_view():
    return Between(ViewForTranspose())


def softmax_over_the_batch():
    return Between(nn.Softmax(0))


def batch_norm():
    return Between(nn.BatchNorm1d(4))
