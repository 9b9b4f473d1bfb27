"""Which samples a loader gives, and in what order, from what its data set has stored.

Asking a data set for a sample could draw random numbers or read files, so it is never done.
"""

import dis
import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count, islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data
from torch.utils.weak import WeakIdKeyDictionary

from modinspect.facts import Place
from modinspect.facts.data import Likeness, Loader, Order, Samples
from modinspect.runtime.model.equality import as_array
from modinspect.runtime.watching.readings import has_values

_KEPT = 1024  # samples from each end of a data set
_MOST_INDICES = 1 << 21  # of a Subset or a sampler, which are copied to be searched
_ROW = 512  # values of a stored sample that are read
_TRIALS = 128
_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)

Field = Any  # of a stored sample: an array, a number or a text


class Datasets:
    """It holds none of them, and an id may go to another object, so it numbers them."""

    def __init__(self) -> None:
        self._numbers, self._next = WeakIdKeyDictionary(), count()

    def describe(
        self, loader: Any, length: int | None, place: Place | None, first: tuple[int, ...]
    ) -> Loader:
        """`first` are the indices of its first batch."""
        layers = _layers(loader)
        sampler, samples = layers[-1], Samples()
        likeness: tuple[Likeness, ...] = ()
        order, size = _order(layers, first), None
        with suppress(Exception):  # a data set or a sampler may refuse a length in any way
            size = len(loader.dataset)
            if not isinstance(loader.dataset, data.IterableDataset):
                chosen = _chosen(sampler, size)
                size = size if chosen is None else len(chosen)
                if order == "sequential":
                    likeness = _likeness(loader.dataset, chosen, len(first))
                known = first if chosen is None else chosen
                samples = self._samples(loader.dataset, known, is_all=chosen is not None)
        return Loader(
            place=place,
            length=length,
            size=size,
            order=order,
            workers=getattr(loader, "num_workers", 0),
            sampler=type(sampler).__name__,
            has_set_epoch=hasattr(sampler, "set_epoch"),
            advances_at_end=any(map(_advances_at_end, layers)),
            samples=samples,
            likeness=likeness,
        )

    def _samples(self, dataset: Any, chosen: Any, *, is_all: bool) -> Samples:
        """The lowest and highest indices, so that two overlapping sets have some in common."""
        positions: set[int] = set()
        contents: list[int] = []
        is_joined = isinstance(dataset, data.Subset | data.ConcatDataset)
        is_plain = isinstance(chosen, range) and not is_joined
        if len(chosen) > (2 * _KEPT if is_plain else _MOST_INDICES):
            chosen, is_all = np.r_[_indices(chosen[:_KEPT]), _indices(chosen[-_KEPT:])], False
        parts = list(islice(_parts(dataset, _indices(chosen)), 16))
        for base, indices in parts:
            kept, indices = _KEPT // len(parts), np.unique(indices)
            if len(indices) > 2 * kept:
                indices, is_all = np.r_[indices[:kept], indices[-kept:]], False
            if (identity := self._identity(base)) is not None:
                positions.update(hash((identity, index)) for index in indices.tolist())
            contents += filter(None, map(_content, _records(base, indices)))
        # Where samples repeat within a set, they recur in another by chance.
        are_distinct = len(set(contents)) >= 0.98 * len(contents)
        return Samples(
            positions=frozenset(positions),
            contents=frozenset(contents if are_distinct else ()),
            is_whole=is_all,
        )

    def _identity(self, dataset: Any) -> object:
        """None for one that may make up its samples. An attribute may switch its split."""
        held = getattr(dataset, "__dict__", {})
        if type(dataset).__module__.startswith("datasets."):
            return held.get("_fingerprint")  # the Trainer gives each loader a copy
        if not any(_length(store) >= len(dataset) for store in _members(held)):
            return None
        if dataset not in self._numbers:
            self._numbers[dataset] = next(self._next)
        switches = (value for value in held.values() if isinstance(value, str | bool))
        return self._numbers[dataset], len(dataset), *switches


def likeness_in(store: Any, gap: int) -> tuple[Likeness, ...]:
    """Of a tensor that the script takes slices of."""
    return _likeness(data.TensorDataset(store), range(len(store)), gap)


def _layers(loader: Any) -> list[Any]:
    """The loader, its batch sampler and so on, down to what chooses the order."""
    layers = [loader]
    while len(layers) < 8:
        held = getattr(layers[-1], "__dict__", {})
        inner = (held.get(name) for name in ("base_dataloader", "batch_sampler", "sampler"))
        if (layer := next((each for each in inner if each is not None), None)) is None:
            break
        layers.append(layer)
    return layers


def _order(layers: list[Any], first: tuple[int, ...]) -> Order | None:
    if isinstance(layers[0].dataset, data.IterableDataset):
        return None
    for layer in layers[1:]:
        if isinstance(layer, _SHUFFLING) or getattr(layer, "shuffle", None) is True:
            return "shuffled"
    if type(layers[-1]) in (data.SequentialSampler, data.DistributedSampler, range):
        return "sequential"
    steps = set(np.diff(first).tolist())
    if len(first) >= 4 and steps == {1}:
        return "sequential"
    return "shuffled" if len(steps) > 1 and hasattr(layers[-1], "set_epoch") else None


def _advances_at_end(layer: Any) -> bool:
    method = inspect.unwrap(getattr(type(layer), "__iter__", iter))
    if not inspect.isgeneratorfunction(method):
        return False
    return any(each.opname == "STORE_ATTR" for each in dis.get_instructions(method))


def _chosen(sampler: Any, size: int) -> Any:
    """The indices that a sampler takes its own from, if that is known."""
    if isinstance(sampler, data.SequentialSampler | data.RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is data.DistributedSampler:
        return range(size)
    indices = sampler.indices if isinstance(sampler, data.SubsetRandomSampler) else sampler
    is_listed = isinstance(indices, list | tuple | range | np.ndarray | Tensor)
    return indices if is_listed and np.ndim(indices[0]) == 0 else None


def _indices(listed: Any) -> Any:
    return np.asarray(_array(listed), dtype=int)


def _picked(listed: Any, at: Any) -> Any:
    is_array = isinstance(listed, np.ndarray | Tensor)
    return _indices(listed[at] if is_array else [listed[each] for each in at.tolist()])


def _parts(dataset: Any, indices: Any) -> Iterator[tuple[Any, Any]]:
    """The data sets that really hold these samples, each with its own indices for them."""
    if isinstance(dataset, data.Subset):
        yield from _parts(dataset.dataset, _picked(dataset.indices, indices))
    elif isinstance(dataset, data.ConcatDataset):
        ends = dataset.cumulative_sizes
        for part, start, end in zip(dataset.datasets, [0, *ends], ends, strict=False):
            yield from _parts(part, indices[(start <= indices) & (indices < end)] - start)
    else:
        held = getattr(dataset, "__dict__", {}).values()
        inner: list[Any] = [each for each in held if isinstance(each, data.Dataset)]
        if len(inner) == 1 and len(inner[0]) == len(dataset):  # it only adds a transform
            yield from _parts(inner[0], indices)
        elif len(indices):
            yield dataset, indices


def _length(store: Any) -> int:
    if isinstance(store, Tensor | np.ndarray) or hasattr(type(store), "iloc"):
        return len(store) if store.ndim else 0
    return len(store) if isinstance(store, list | tuple) else 0


def _members(held: dict[str, Any]) -> Iterator[Any]:
    """An object's attributes, and what the small containers among them hold."""
    for value in held.values():
        yield value
        if isinstance(value, tuple | list | Mapping) and len(value) <= 8:
            yield from value.values() if isinstance(value, Mapping) else value


def _records(dataset: Any, indices: Any) -> list[list[Field]]:
    """What is stored for each of these samples."""
    is_bare = _length(dataset) > 0
    held = [dataset] if is_bare else _members(getattr(dataset, "__dict__", {}))
    stores = {id(store): store for store in held if _length(store) == len(dataset)}
    columns = [_rows(store, indices) for store in islice(stores.values(), 6)]
    return [[field for row in rows for field in row] for rows in zip(*columns, strict=True)]


def _rows(store: Any, indices: Any) -> list[list[Field]]:
    if isinstance(store, list | tuple):
        return [list(_fields(store[index])) for index in indices.tolist()]
    if hasattr(type(store), "iloc"):
        rows = store.iloc[indices].to_numpy()
    elif isinstance(store, Tensor) and not has_values(store):
        return [[]] * len(indices)
    else:
        rows = _array(_thinned(store, leading=1)[indices])
    if rows.dtype.kind in "biuf":
        return [[row] for row in rows]
    return [list(_fields(row)) for row in rows.tolist()]


def _fields(row: Any, *, is_named: bool = False) -> Iterator[Field]:
    if isinstance(row, np.ndarray) or (isinstance(row, Tensor) and row.is_cpu and has_values(row)):
        yield _array(_thinned(row, leading=0))
    elif isinstance(row, int | float | np.number):
        yield np.array(row)
    elif isinstance(row, str | os.PathLike):
        yield str(row)[:_ROW]
    elif isinstance(row, dict):
        for value in islice(row.values(), 8):
            yield from _fields(value, is_named=True)
    elif isinstance(row, list) and row and type(row[0]) is int:
        # A bare list of ids may be a history, which each split cuts in another place.
        yield from [np.array(row[:_ROW])] if is_named else []
    elif isinstance(row, list | tuple):
        for value in row[:8]:
            yield from _fields(value)


def _thinned(array: Any, *, leading: int) -> Any:
    sizes = array.shape[leading:]
    most = round(_ROW ** (1 / max(len(sizes), 1)))
    if np.prod(sizes) <= _ROW:
        return array
    return array[(slice(None),) * leading + tuple(slice(0, n, -(-n // most)) for n in sizes)]


def _array(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return as_array(values.float() if values.is_floating_point() else values)


def _content(record: list[Field]) -> int | None:
    """None if it would not tell a sample from another split's, as a label or a file's name."""
    telling = [
        field if isinstance(field, str) else field.tobytes()
        for field in record
        if (" " in field or os.path.isfile(field) if isinstance(field, str) else field.size > 1)
    ]
    rest = (field.tobytes() for field in record if not isinstance(field, str) and field.size == 1)
    return hash((*telling, *rest)) if telling else None


def _likeness(dataset: Any, chosen: Any, batch: int) -> tuple[Likeness, ...]:
    """A neighbour is half a batch away, so that pairs and small groups do not count."""
    size, gap = 0 if chosen is None else len(chosen), max(batch // 2, 4)
    if size < 8 * gap:
        return ()
    starts = np.unique(np.linspace(0, size - gap - 4, _TRIALS).astype(int))
    # Labels that take turns, as in 0, 1, 0, 1, would always be equal at one distance.
    beside = starts + gap + np.arange(len(starts)) % 4
    # A golden ratio spreads the distances, so that no period in the data meets them all.
    far = (starts + size // 4 + (np.arange(len(starts)) * 0.618 % 1 * size / 2).astype(int)) % size
    wanted = np.r_[starts, beside, far, np.arange(min(batch, size))]
    parts = list(islice(_parts(dataset, _picked(chosen, wanted)), 2))
    records = _records(*parts[0]) if len(parts) == 1 else []
    found = []
    for column in zip(*records, strict=False):
        if any(isinstance(each, str) or each.shape != column[0].shape for each in column):
            continue
        rows = np.stack(column).reshape(len(column), -1)
        is_whole = rows.dtype.kind in "bi"
        if rows.dtype.kind not in "biuf" or (is_whole and rows.shape[1] > 1):
            continue  # the distance between two rows of ids means nothing
        own, near, distant = np.split(rows[: 3 * len(starts)].astype(float), 3)
        with np.errstate(all="ignore"):
            margins = np.abs(own - distant).sum(1) - np.abs(own - near).sum(1)
        found.append(
            Likeness(
                nearer=int((margins > 0).sum()),
                farther=int((margins < 0).sum()),
                head=tuple(rows[3 * len(starts) :, 0].tolist()) if is_whole else None,
            )
        )
    return tuple(found)
