"""Runs a model on two inputs that differ at some positions, and sees which others change."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from modinspect.facts import CannotCheck
from modinspect.runtime import private
from modinspect.runtime.inputs.signature import signature_of
from modinspect.runtime.model.equality import changed, differ
from modinspect.runtime.model.nested import named_tensors
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.model.tree import unwrap
from modinspect.runtime.probes.experiment import Experiment
from modinspect.runtime.probes.variation import is_plain, swapped
from modinspect.runtime.recording.operators import OperatorRan, OperatorWatch, operator_name
from modinspect.runtime.recording.recorder import Frame
from modinspect.runtime.step import Step

_FEATURES = 64  # kept of each position, so that no activation is kept whole
_FEWEST_LABELS = 3
_SEARCHES = ("aten.eq", "aten.ne", "aten.argmax")


class Layout(NamedTuple):
    """Which axes of a tensor are its samples and its positions."""

    batch: int
    time: int

    def first(self, tensor: Tensor) -> Tensor:
        """A view with the samples first and the positions second."""
        return tensor.movedim((self.batch, self.time), (0, 1))


BATCH_FIRST, TIME_FIRST, CHANNELS_FIRST = Layout(0, 1), Layout(1, 0), Layout(0, 2)


def named_inputs(experiment: Experiment) -> dict[str, Tensor]:
    """The plain tensors among the inputs, each by its argument's name or its key."""
    signature = signature_of(unwrap(experiment.loaded.module), experiment.options.method)
    found: dict[str, Tensor] = {}
    for name, tensor in named_tensors(signature.name_all(experiment.inputs)):
        if is_plain(tensor):
            # The members of a tuple all have its name.
            found[f"{name}[{len(found)}]" if name in found else str(name)] = tensor
    return found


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


class Positions:
    """One forward pass in eval mode, with a few features of every position of every call.

    `changes` has the tensors to use in place of inputs, by the id of each input.
    """

    def __init__(
        self, experiment: Experiment, data: Tensor, layout: Layout, changes: dict[int, Tensor]
    ) -> None:
        self._layout, self._size = layout, tuple(layout.first(data).shape[:2])
        self._data = changes.get(id(data), data)
        self.again: Callable[[], Positions] = lambda: Positions(experiment, data, layout, changes)
        self.calls: list[tuple[Frame, Tensor]] = []  # with the call that is answerable for each
        self.outputs: list[Tensor] = []  # with positions
        self.pooled: list[Tensor] = []  # with samples, and no positions
        self.searches_ids = False  # whether the model looks for a token, such as that for padding
        experiment.require_operators()
        mode = None if experiment.loaded.fixed_mode else "eval"
        options = replace(experiment.options, mode=mode, backward=False)
        with Step(experiment.loaded, options) as step:
            self._widths = {
                tensor.shape[-1] for tensor in step.tree.parameters().values() if tensor.dim()
            }
            if experiment.warms_up:
                step.forward(experiment.inputs)
            prepared = step.prepare(swapped(experiment.inputs, changes))
            step.recorder.listeners.append(self)
            with OperatorWatch(step.recorder, before=[self._searching], only=_is_search):
                output = step.call(prepared)
            step.recorder.listeners.remove(self)
            self._returned(output)
        if on_any_rank(step.error is not None):
            raise CannotCheck("the model failed when some positions of its input were changed")

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if frame.parent is not None:
            self._note(frame.parent, (args, kwargs))

    def exited(self, frame: Frame, output: Any) -> None:
        self._note(frame, output)

    def first_call(self, other: "Positions", where: Tensor) -> Frame | None:
        """The first call that lets a change reach these samples and positions."""
        for (frame, mine), (_, theirs) in zip(self.calls, other.calls, strict=False):
            if moved(mine, theirs, where):
                return frame
        return None

    def require_repeatable(self) -> None:
        again = self.again()
        pairs = zip(self.outputs + self.pooled, again.outputs + again.pooled, strict=False)
        if on_any_rank(any(differ(mine, theirs) for mine, theirs in pairs)):
            raise CannotCheck("the output differs from run to run, even with one seed")

    def _note(self, frame: Frame, value: Any) -> None:
        with private.unwatched():
            for _, tensor in named_tensors(value):
                if tensor.is_floating_point() and tensor.dim() > 2:
                    # Attention scores hold the later positions too, until they are masked.
                    length = self._size[1]
                    square = tensor.shape[1:].count(length) > 1
                    scores = square and (tensor.dim() > 3 or length not in self._widths)
                    if not scores and (sketch := self._by_position(tensor)) is not None:
                        self.calls.append((frame, sketch))
                        return

    def _returned(self, output: Any) -> None:
        batch = self._size[0]
        for name, tensor in named_tensors(output):
            is_aside = any(word in (name or "") for word in ("loss", "past", "cache", "attention"))
            if is_aside or not (is_plain(tensor) and tensor.is_floating_point() and tensor.dim()):
                continue
            if (sketch := self._by_position(tensor)) is not None:
                self.outputs.append(sketch)
            elif len(tensor) == batch and tensor.dim() <= 2:
                self.pooled.append(_thinned(tensor.detach().reshape(batch, 1, -1)))

    def _by_position(self, tensor: Tensor) -> Tensor | None:
        for layout in (self._layout, BATCH_FIRST, TIME_FIRST, CHANNELS_FIRST):
            if not is_plain(tensor) or tensor.dim() <= max(layout):
                continue
            if (tensor.shape[layout.batch], tensor.shape[layout.time]) == self._size:
                return _thinned(layout.first(tensor.detach()).reshape(*self._size, -1))
        return None

    def _searching(self, running: OperatorRan) -> None:
        ids = running.args[0]
        if is_plain(ids) and not ids.is_floating_point() and ids.shape == self._data.shape:
            self.searches_ids |= bool((ids == self._data.to(ids.device)).all())


def shifted(ids: Tensor, targets: Tensor) -> tuple[Layout, Tensor] | None:
    """If the targets are the next ids: the layout, and the positions that take part."""
    for layout in (BATCH_FIRST, TIME_FIRST):
        rows = layout.first(ids)
        batch, length = rows.shape
        if targets.numel() not in (batch * length, batch * (length - 1)) or length < 2:
            continue
        shape = (batch, -1) if layout is BATCH_FIRST else (-1, batch)
        labels = layout.first(targets.reshape(shape))[:, : length - 1]
        counted = labels >= 0
        follows = (labels == rows[:, 1:])[counted]
        repeats = (labels == rows[:, :-1])[counted]
        if len(follows) >= _FEWEST_LABELS and follows.all() and not repeats.all():
            blank = counted.new_zeros(batch, 1)
            return layout, torch.cat([counted, blank], 1) | torch.cat([blank, counted], 1)
    return None


def moved(before: Tensor, after: Tensor, where: Tensor) -> bool:
    """Whether two sketches differ at these samples and positions."""
    if before.shape != after.shape:
        return False
    where = where.to(before.device)
    return bool(changed(before[where], after[where]).any())


def _thinned(values: Tensor) -> Tensor:
    return values[:, :, :: -(-values.shape[2] // _FEATURES)].clone()


def _is_search(operator: Any) -> bool:
    return operator_name(operator) in _SEARCHES
