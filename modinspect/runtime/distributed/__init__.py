"""Models that span ranks. These names are what the rest of the runtime calls.

Without a process group each does nothing, and imports nothing more.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch.distributed as dist

from modinspect.runtime.distributed import session
from modinspect.runtime.distributed.hollow import build_hollow
from modinspect.runtime.distributed.shards import placed, shard_like, sharded_entry
from modinspect.runtime.private.distributed import class_before_fsdp, is_dtensor, local_part

if TYPE_CHECKING:
    from torch import Tensor

    from modinspect.runtime.distributed.traffic import Traffic
    from modinspect.runtime.step import Step
    from modinspect.runtime.tree import Tree

__all__ = [
    "build_hollow",
    "class_before_fsdp",
    "in_session",
    "is_dtensor",
    "local_part",
    "on_any_rank",
    "placed",
    "shard_like",
    "sharded_entry",
    "stand_ins",
    "watch",
]


def in_session() -> bool:
    """Whether this runs under torchrun or `--world-size`."""
    return session.current is not None


def watch(step: Step) -> AbstractContextManager[Traffic | None]:
    """Enter it first of all that a step enters."""
    if not _has_group():
        return nullcontext()
    from modinspect.runtime.distributed.stepping import distributed_step

    return distributed_step(step)


def stand_ins(tree: Tree) -> dict[int, Tensor]:
    """By id, each gathered parameter that FSDP has run with, and the registered one."""
    if not _has_group():
        return {}
    from modinspect.runtime.distributed import wrappers

    wrappers.refuse_first_fsdp(tree)
    return wrappers.stand_ins(tree)


def on_any_rank(condition: bool) -> bool:
    """Ranks must take the same steps, so a step that depends on values asks this first."""
    lockstep = session.current and session.current.lockstep
    return lockstep.on_any_rank(condition) if lockstep else condition


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()
