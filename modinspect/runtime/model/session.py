"""Whether the model spans ranks, and the process group that modinspect itself has started."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch.distributed as dist
from msgspec import Struct


class RankWatcher(Protocol):
    """Keeps the ranks of a job in step with each other."""

    recorder: Any  # of what this rank is doing

    def step(self, step: Any) -> AbstractContextManager[None]: ...

    def on_any_rank(self, condition: bool) -> bool: ...


class Session(Struct, frozen=True):
    world_size: int
    lockstep: RankWatcher | None = None  # None in a plan, where one process stands for every rank


current: Session | None = None


def in_session() -> bool:
    """Whether this runs under torchrun or `--world-size`."""
    return current is not None


def has_group() -> bool:
    """Whether there is a process group, be it ours or a Python caller's."""
    return dist.is_available() and dist.is_initialized()


def on_any_rank(condition: bool) -> bool:
    """Ranks must take the same steps, so a step that depends on values asks this first."""
    return current.lockstep.on_any_rank(condition) if current and current.lockstep else condition
