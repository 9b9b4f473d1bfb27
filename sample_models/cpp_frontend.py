"""The C++ module in cpp/net.cpp. Its first use compiles it, which needs ninja and a minute."""

import hashlib
import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path

import torch
from torch import nn
from torch.utils import cpp_extension

SOURCE = Path(__file__).parent / "cpp" / "net.cpp"


@cache
def extension():
    # One build folder for each source text and torch, so that a fresh clone compiles nothing.
    key = hashlib.sha256(SOURCE.read_bytes() + torch.__file__.encode()).hexdigest()[:12]
    folder = Path(cpp_extension.get_default_build_root()) / f"modinspect-{torch.__version__}-{key}"
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / SOURCE.name).exists():
        shutil.copy(SOURCE, folder)
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # where pip puts ninja
    return cpp_extension.load("cpp_net", [str(folder / SOURCE.name)], build_directory=str(folder))


def net():
    """A torch.nn.cpp.ModuleWrapper, as bind_module makes them."""
    return extension().Net()


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 4)
        self.inner = net()

    def forward(self, x):
        return self.inner(self.first(x))
