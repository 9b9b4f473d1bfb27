"""The process group that modinspect itself has started, if it has."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from modinspect.runtime.distributed.lockstep import Lockstep


class Session(Struct, frozen=True):
    world_size: int
    lockstep: Lockstep | None = None  # None in a plan, where one process stands for every rank


current: Session | None = None


@contextmanager
def opened(session: Session) -> Iterator[None]:
    global current
    current = session
    try:
        yield
    finally:
        current = None
