"""`--world-size N --fake`: one process plays rank 0, on torch's fake process group."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist
from msgspec.structs import replace

from modinspect.errors import InspectError
from modinspect.patching import Patches, attribute_set
from modinspect.report.model import ModelReport
from modinspect.runtime.model import session
from modinspect.runtime.private import distributed as private
from modinspect.runtime.ranks.totals import with_ranks
from modinspect.runtime.recording import collectives

_NOT_SHARDED = (
    "Nothing is sharded, so every rank holds the whole model. "
    "To plan a sharded one, name a function that calls fully_shard or parallelize_module."
)


def plan(world_size: int, work: Callable[[], ModelReport]) -> ModelReport:
    with _pretending(world_size):
        report = with_ranks(work())
    ranks, notes = report.ranks, report.notes
    if ranks and report.totals and min(ranks.rank_bytes) == report.totals.bytes:
        notes += (_NOT_SHARDED,) if world_size > 1 and not (ranks.traffic or report.error) else ()
    return replace(report, notes=notes)


@contextmanager
def _pretending(world_size: int) -> Iterator[None]:
    if dist.is_initialized():
        raise InspectError("--world-size needs a process group of its own, and one is running.")
    with Patches() as stack:
        # Code that was written for torchrun reads these.
        for name, value in (("RANK", 0), ("LOCAL_RANK", 0), ("WORLD_SIZE", world_size)):
            stack.set_variable(name, str(value))
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        store = private.fake_store()
        dist.init_process_group("fake", store=store, rank=0, world_size=world_size)
        stack.callback(private.forget_sharding_plans)
        stack.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        stack.enter_context(attribute_set(session, "current", session.Session(world_size)))
        stack.enter_context(collectives.watching(lambda request: None))
        yield
