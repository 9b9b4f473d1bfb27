"""What is told of a script's loaders, epochs and checkpoints."""

from typing import Any

from msgspec import Struct
from torch.utils.data import DataLoader

from modinspect.facts import Place
from modinspect.facts.data import Role


class LoaderPass(Struct, kw_only=True, eq=False, weakref=True):
    """One pass over a DataLoader. It is kept up to date, and is final at `PassEnded`.

    It is `training` from the first backward pass through one of its batches. It is `validation`
    once a model has been called on a batch, and the script has gone on without training on it.
    """

    loader: DataLoader[Any]
    length: int | None  # the batches of a whole pass, if the loader knows
    place: Place | None  # the line that asked for the first batch
    built_at: Place | None  # None for a loader that is older than the watch
    epoch: int  # from 1, or 0 before any training
    role: Role = "other"
    batches: int = 0  # handed out so far
    ahead: int = 0  # how many batches a prefetcher had fetched beyond the first, when that was used
    was_cut: bool = False
    is_trainers: bool = False  # Lightning's or the Trainer's own code takes its batches


class PassBegan(Struct, frozen=True):
    """The first batch has been asked for."""

    of: LoaderPass


class BatchDrawn(Struct, frozen=True):
    """`indices` are what the sampler gave: positions in `of.loader.dataset`, as a rule."""

    of: LoaderPass
    batch: Any
    indices: tuple[Any, ...] | None


class PassEnded(Struct, frozen=True):
    """It ran out, was cut or was dropped, or the watch is over."""

    of: LoaderPass


class EpochBegan(Struct, frozen=True):
    """Sent before the epoch's first backward pass, which is when it is known to be one."""

    number: int
    of: LoaderPass


class CheckpointSaved(Struct, frozen=True):
    """`state` holds weights, and has been written. `path` is None for a buffer."""

    state: Any
    path: str | None
    place: Place | None
