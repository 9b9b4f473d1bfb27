"""Models whose inputs have to be worked out from their layers and their errors."""

import torch
from torch import nn


class LeNet(nn.Module):
    def __init__(self, channels=1, flat=256):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(channels, 6, 5), nn.Conv2d(6, 16, 5)
        self.pool, self.fc = nn.MaxPool2d(2), nn.Linear(flat, 10)
        self.flat = flat

    def forward(self, x):
        x = self.pool(self.conv2(self.pool(self.conv1(x))))
        return self.fc(x.view(-1, self.flat))


class HeadFirst(nn.Module):
    """The first layer registered is not the first one called."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4 * 31 * 31, 3)
        self.body = nn.Conv2d(3, 4, 3, stride=2)

    def forward(self, image):
        return self.head(self.body(image).flatten(1))


class TwoWidths(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.out = nn.Linear(5, 4), nn.Linear(9, 4), nn.Linear(8, 1)

    def forward(self, a, b):
        return self.out(torch.cat([self.right(b), self.left(a)], dim=1))


class ImageAndText(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.words = nn.Conv2d(3, 4, 3), nn.Embedding(11, 4)

    def forward(self, image, text):
        return self.conv(image).mean((2, 3)) * self.words(text).mean(1)


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(23, 1)

    def forward(self, state, action):
        return self.fc(torch.cat([state, action], dim=1))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.gru = nn.Embedding(7, 4), nn.GRU(4, 4, batch_first=True)

    def forward(self, tokens, lengths):
        return self.gru(nn.utils.rnn.pack_padded_sequence(self.words(tokens), lengths, True))[1]


class Patches(nn.Module):
    """A vision transformer's front: its position table fixes the image size."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 8, stride=8)
        self.positions = nn.Parameter(torch.zeros(1, 144, 8))

    def forward(self, x):
        return self.patches(x).flatten(2).transpose(1, 2) + self.positions


class ShortContext(nn.Module):
    """Its position table is shorter than the usual guess at a length."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(65, 4), nn.Embedding(8, 4)

    def forward(self, idx):
        return self.words(idx) + self.places(torch.arange(idx.shape[1]))


class Unpacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(6, 18)

    def forward(self, x):
        batch, length, width = x.shape
        return self.qkv(x).view(batch, length, 3, width)


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(13, 3))

    def forward(self, x):
        return x @ self.w


class UserAndItem(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items, self.out = nn.Embedding(9, 4), nn.Embedding(5, 4), nn.Linear(8, 1)

    def forward(self, user, item):
        return self.out(torch.cat([self.users(user), self.items(item)], dim=1))


class Conditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.out = nn.Embedding(10, 10), nn.Linear(110, 3)

    def forward(self, noise, labels):
        return self.out(torch.cat([self.classes(labels), noise], dim=1))


class Video(nn.Conv2d):
    def forward(self, x):
        batch, frames, channels, height, width = x.shape
        return self._conv_forward(
            x.view(batch * frames, channels, height, width), self.weight, None
        )


class ChannelsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        return self.conv(x.permute(0, 3, 1, 2))


class Spectral(nn.Module):
    """Complex weights, and real data that is long enough for 12 frequencies."""

    def __init__(self):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(3, 3, 12, dtype=torch.complex64))

    def forward(self, x):
        spectrum = torch.fft.rfft(x.permute(0, 2, 1))[..., :12]
        return torch.fft.irfft(torch.einsum("bix,iox->box", spectrum, self.modes))


class LiftedSpectral(Spectral):
    def __init__(self):
        super().__init__()
        self.lift = nn.Linear(5, 3)

    def forward(self, x):
        return super().forward(self.lift(x))


class ScaledInFullPrecision(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.fc = nn.Parameter(torch.ones(())), nn.Linear(3, 2).bfloat16()

    def forward(self, x):
        return self.fc(x) * self.scale


class ComplexFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Linear(3, 4, dtype=torch.complex64), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.mix(x).abs())


class Impossible(nn.Linear):
    def forward(self, x, scale: float):
        if x.shape[0] != 77:
            raise ValueError("needs a full deck")
        return super().forward(x) * scale


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


def conv1d():
    layers = nn.Conv1d(2, 4, 7, stride=2), nn.MaxPool1d(4), nn.Flatten(), nn.Linear(4 * 124, 2)
    return nn.Sequential(*layers)


def conv3d():
    return nn.Sequential(nn.Conv3d(2, 3, 3), nn.MaxPool3d(2), nn.Flatten(), nn.Linear(3 * 5**3, 2))


def deep_strides():
    return nn.Sequential(*[nn.Conv2d(2, 2, 5, stride=3, groups=2) for _ in range(4)])


def bag_of_positions():
    return nn.Sequential(nn.Embedding(3, 4), nn.Flatten(), nn.Linear(20, 2))
