"""Comparing ranks. They talk through the store, so the script's process group is left alone."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from itertools import count
from typing import Any

import msgspec
import torch.distributed as dist
from msgspec import Struct

from modinspect.facts import Place
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.model.session import has_group
from modinspect.runtime.private.distributed import default_store, fsdp_mesh, is_dtensor, is_fsdp
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import AfterBackward, BeforeUpdate, ModelCalled
from modinspect.runtime.watching.fingerprints import checksums
from modinspect.runtime.watching.loop import LoopCollector
from modinspect.runtime.watching.models import Model
from modinspect.runtime.watching.touches import Touches
from modinspect.runtime.watching.uses import Use

_BATCHES_COMPARED = 8
_exchanges = count()  # every rank makes the same number of them


class ModelOnRank(Struct):
    type: str
    # Of each trained parameter that is not sharded: before the first step, and after the last.
    checksums: dict[str, tuple[int, int]]
    batches: list[tuple[int, ...]]


class Rank(Struct):
    """What one rank tells the others."""

    steps: int
    error: str | None
    scaled_at: Place | None
    models: list[ModelOnRank]


class Replicas(LoopCollector):
    def start(self) -> None:
        self._touches = self.using(Touches)
        self.heard: dict[int, Rank] = {}  # from each rank, by rank 0
        self.scaled_at: Place | None = None  # a line that changes gradients before a step
        self.store: Any = None  # held, as the script may destroy its group before we are done
        self.rank, self.world_size = 0, 1
        self.groups: dict[Model, list[int] | None] = {}  # the data-parallel one of this rank
        self.bypassed: dict[Model, Place | None] = {}
        self._inputs: dict[Model, tuple[Use, tuple[int, ...], bool]] = {}
        self._batches: defaultdict[Model, list[tuple[int, ...]]] = defaultdict(list)

    @on(ModelCalled)
    def called(self, event: ModelCalled) -> None:
        if not has_group():
            return
        use, model, inputs = event.use, event.use.model, all_tensors((event.args, event.kwargs))
        if self.store is None:
            self.store = default_store()
            self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        if model not in self.groups:
            self.groups[model] = _data_parallel_group(model)
        earlier = self._inputs.get(model)
        awaits_backward = earlier is not None and earlier[0].graph_is_alive
        if use.with_grad and not awaits_backward:
            wanted = len(self._batches[model]) < _BATCHES_COMPARED
            sums = tuple(checksums(t for t in inputs if wanted and not t.requires_grad))
            self._inputs[model] = use, sums, stack.is_running("DistributedDataParallel.forward")

    @on(AfterBackward)
    def passed(self, event: AfterBackward) -> None:
        for model in self._inputs.keys() & {use.model for use in event.backward.uses}:
            use, sums, through_ddp = self._inputs.pop(model)
            if sums:
                self._batches[model].append(sums)
            if model.ddp is not None and not through_ddp:
                self.bypassed.setdefault(model, use.place)

    @on(BeforeUpdate)
    def updating(self, event: BeforeUpdate) -> None:
        self.scaled_at = self._touches.before_step.get("scaled") or self.scaled_at

    def exchange(self, error: str | None, seconds: float) -> None:
        """Hear what each rank tells within that time."""

        def both_sums(model: Model) -> Iterator[tuple[str, tuple[int, int]]]:
            for name, entry in self.loop.entries_of(model).items():
                if entry.first_checksum is not None and not is_dtensor(entry.tensor):
                    yield name, (entry.first_checksum, checksums([entry.tensor])[0])

        told = [ModelOnRank(m.type, dict(both_sums(m)), self._batches[m]) for m in self.loop.titles]
        own = Rank(self.loop.steps.taken, error, self.scaled_at, told)
        store, prefix = self.store, f"modinspect/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        ranks, number = range(self.world_size), next(_exchanges)
        keys = [f"{prefix}/{number}/{rank}" for rank in ranks]
        heard = self.heard = {self.rank: own}
        try:
            store.set(keys[self.rank], msgspec.json.encode(own))
            if self.rank == 0:
                with suppress(RuntimeError):
                    store.wait(keys, timedelta(seconds=seconds))
                for rank in (rank for rank in ranks if store.check([keys[rank]])):
                    heard[rank] = msgspec.json.decode(store.get(keys[rank]), type=Rank)
            # No rank may leave while another is still in a collective with it.
            if self.rank == 0:
                store.set(f"{keys[0]}/heard", "")
            elif own.error is None:
                store.wait([f"{keys[0]}/heard"], timedelta(seconds=seconds))
        except RuntimeError:
            pass  # the caller names the ranks that are missing


def _data_parallel_group(model: Model) -> list[int] | None:
    """The ranks that share this model's data-parallel group, if anything declares one."""
    if model.ddp is not None:
        return dist.get_process_group_ranks(model.ddp.process_group)
    if model.first_fsdp is not None:
        return dist.get_process_group_ranks(model.first_fsdp.process_group)
    if model.engine is not None:
        return dist.get_process_group_ranks(model.engine.data_parallel_group)
    for module in filter(is_fsdp, model.tree.modules):
        if (mesh := fsdp_mesh(module)) is not None:
            return list(mesh.mesh.flatten().tolist())
    return [dist.get_rank()] if any(map(is_dtensor, model.parameters().values())) else None
