"""C++ frontend modules, whose children take no hooks: calls are inferred from parameter reads."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.overrides import TorchFunctionMode  # noqa: F401

from modinspect.runtime.recorder import Recorder
from modinspect.runtime.tree import Tree


@contextmanager
def watch(recorder: Recorder, tree: Tree, notes: list[str]) -> Iterator[None]:
    yield
