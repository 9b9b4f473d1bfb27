"""Models that would take a report with them."""

import ctypes
import os
import signal
import sys
import threading
import time

import torch
from torch import nn


class Sound(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        self.misbehave()
        return self.fc(x)

    def misbehave(self):
        assert torch.get_default_dtype() == torch.float32


class Dead(Sound):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(4, 4)


class Vanishes(Sound):
    def misbehave(self):
        os._exit(0)


class ExitsInBackward(Sound):
    def forward(self, x):
        output = self.fc(x)
        if output.requires_grad:
            output.register_hook(lambda _: sys.exit(0))
        return output


class ExitsInTrain(Sound):
    def train(self, mode=True):
        sys.exit(0)


class Segfaults(Sound):
    def misbehave(self):
        ctypes.string_at(0)


class IsKilled(Sound):
    def misbehave(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Hangs(Sound):
    def misbehave(self):
        time.sleep(3600)


class Pollutes(Dead):
    def __init__(self):
        super().__init__()
        os.chdir("..")
        torch.set_default_dtype(torch.float64)
        threading.Thread(target=time.sleep, args=(3600,)).start()
        sys.stdout.close()

    def misbehave(self):
        pass


class Debugged(Sound):
    def __init__(self):
        super().__init__()
        answer = 6 * 7  # noqa: F841
        breakpoint()
