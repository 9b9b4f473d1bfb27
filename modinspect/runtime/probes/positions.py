"""Runs a model on two inputs that differ at some positions, and sees which others change."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from modinspect.facts import CannotCheck
from modinspect.runtime.model.equality import changed
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.probes.edges import Edges, thinned
from modinspect.runtime.probes.experiment import Experiment, is_plain
from modinspect.runtime.probes.variation import swapped
from modinspect.runtime.recording.operators import OperatorRan, OperatorWatch, operator_name
from modinspect.runtime.recording.recorder import Frame, Recorder

_FEATURES = 64  # kept of each position, so that no large activation is kept whole
_FEWEST_LABELS = 3
_SEARCHES = ("aten.eq", "aten.ne", "aten.argmax")
_ASIDE = re.compile("loss|past|cache|attention")


class Layout(NamedTuple):
    """Which axes of a tensor are its samples and its positions."""

    batch: int
    time: int

    def first(self, tensor: Tensor) -> Tensor:
        """A view with the samples first and the positions second."""
        return tensor.movedim((self.batch, self.time), (0, 1))

    def fits(self, tensor: Tensor, size: tuple[int, ...]) -> bool:
        """Whether the tensor has this many samples and positions."""
        return tensor.dim() > max(self) and self.first(tensor).shape[:2] == size


BATCH_FIRST, TIME_FIRST, CHANNELS_FIRST = Layout(0, 1), Layout(1, 0), Layout(0, 2)


def with_other_values(tensor: Tensor, layout: Layout, where: Tensor) -> Tensor:
    """A copy that differs at these samples and positions. Ids stay among those that it has."""
    copy = tensor.detach().clone()
    view, where = layout.first(copy), where.to(tensor.device)
    old = view[where]
    if tensor.is_floating_point():
        noise = torch.randn(old.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        view[where] = old + (noise * (float(copy.float().abs().mean()) or 1.0)).to(old)
    else:
        # Special tokens tend to be the lowest and the highest ids.
        ids = copy.unique().tolist()
        one = ids[len(ids) // 2]
        other = ids[len(ids) // 2 - 1] if len(ids) > 1 else abs(one - 1)
        view[where] = torch.where(old == one, other, one).to(old)
    return copy


class Positions(Edges):
    """One forward pass in eval mode, with a few features of every position of every call.

    `changes` has the tensors to use in place of inputs, by the id of each input.
    """

    def __init__(
        self, experiment: Experiment, data: Tensor, layout: Layout, changes: dict[int, Tensor]
    ) -> None:
        super().__init__()
        experiment.require_operators()
        self._layout, self._size = layout, tuple(layout.first(data).shape[:2])
        self._data = changes.get(id(data), data)
        weights = Tree(experiment.loaded.module).parameters().values()
        self._widths = {tensor.shape[-1] for tensor in weights if tensor.dim()}
        self.searches_ids = False  # whether the model looks for a token, such as that for padding
        self.inputs = swapped(experiment.inputs, changes)
        if (returned := experiment.rerun(self.inputs, edges=self, grad=False)) is None:
            raise CannotCheck("the model failed when some positions of its input were changed")
        self.outputs: list[Tensor] = []  # with positions
        self.pooled: list[Tensor] = []  # with samples, and no positions
        for tensor, name, _ in returned:
            is_aside = name is None or _ASIDE.search(name)
            if is_aside or not (is_plain(tensor) and tensor.is_floating_point() and tensor.dim()):
                continue
            if (sketch := self._by_position(tensor)) is not None:
                self.outputs.append(sketch)
            elif len(tensor) == self._size[0] and tensor.dim() <= 2:
                self.pooled.append(thinned(tensor.reshape(len(tensor), 1, -1), _FEATURES))

    @contextmanager
    def watch(self, recorder: Recorder) -> Iterator[None]:
        operators = OperatorWatch(
            recorder, before=[self._searching], only=lambda op: operator_name(op) in _SEARCHES
        )
        with super().watch(recorder), operators:
            yield

    def sketch(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Of the first tensor that has positions."""
        length = self._size[1]
        for tensor in tensors:
            if tensor.is_floating_point() and tensor.dim() > 2:
                # Attention scores hold the later positions too, until they are masked.
                square = tensor.shape[1:].count(length) > 1
                scores = square and (tensor.dim() > 3 or length not in self._widths)
                if not scores and (sketch := self._by_position(tensor)) is not None:
                    return [sketch]
        return []

    def first_to_reach(self, other: "Positions", where: Tensor) -> Frame | None:
        """The first call that lets a change reach these samples and positions."""
        return self.first_call(other, lambda mine, theirs: moved(mine, theirs, where))

    def _by_position(self, tensor: Tensor) -> Tensor | None:
        for layout in (self._layout, BATCH_FIRST, TIME_FIRST, CHANNELS_FIRST):
            if is_plain(tensor) and layout.fits(tensor, self._size):
                return thinned(layout.first(tensor), _FEATURES)
        return None

    def _searching(self, running: OperatorRan) -> None:
        ids = running.args[0]
        if is_plain(ids) and not ids.is_floating_point() and ids.shape == self._data.shape:
            self.searches_ids |= bool((ids == self._data.to(ids.device)).all())


class Sequences(NamedTuple):
    data: Tensor  # one of a model's inputs
    layouts: tuple[Layout, ...]  # one of them is right
    used: Tensor | None = None  # the positions that are no padding, or that have a label


def shifted_among(inputs: dict[str, Tensor], targets: Iterable[Tensor]) -> Sequences | None:
    """The token ids whose next tokens are one of these targets."""
    matrices = (t for name, t in inputs.items() if t.dim() == 2 and "mask" not in name)
    all_ids = (tensor for tensor in matrices if tensor.dtype in (torch.int32, torch.int64))
    for ids, target, layout in product(all_ids, targets, (BATCH_FIRST, TIME_FIRST)):
        batch, length = layout.first(ids).shape
        sizes = (batch * length, batch * (length - 1))
        if target.numel() not in sizes or length < 2:
            continue
        rows, shape = layout.first(ids.cpu()), (batch, -1) if layout is BATCH_FIRST else (-1, batch)
        labels = layout.first(target.cpu().reshape(shape))[:, : length - 1]
        counted = labels >= 0
        follows = (labels == rows[:, 1:])[counted]
        repeats = (labels == rows[:, :-1])[counted]
        if len(follows) >= _FEWEST_LABELS and follows.all() and not repeats.all():
            blank = counted.new_zeros(batch, 1)
            used = torch.cat([counted, blank], 1) | torch.cat([blank, counted], 1)
            return Sequences(ids, (layout,), used)
    return None


def moved(before: Tensor, after: Tensor, where: Tensor) -> bool:
    """Whether two sketches differ at these samples and positions."""
    if before.shape != after.shape:
        return False
    where = where.to(before.device)
    return bool(changed(before[where], after[where]).any())
