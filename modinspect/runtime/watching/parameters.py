"""What happens to each parameter: the gradients that it gets, their clearing, and its moving."""

import weakref
from collections.abc import Collection, Iterable
from itertools import compress

from torch import Tensor, nn

from modinspect.facts import Place
from modinspect.runtime.model.parallel import stand_ins
from modinspect.runtime.private.wrappers import flattened
from modinspect.runtime.watching.backward import Pass
from modinspect.runtime.watching.fingerprints import are_nonzero, checksums, has_changed, largest
from modinspect.runtime.watching.models import Model

_FAINT = 1e-4
NOWHERE: Place = ("", 0)  # stands for a line where none of the running code is the user's


class Entry:
    """The record of one tensor. It holds the tensor, so that its id stays its own."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.in_model = False
        self.is_hidden = False  # a wrapper takes its gradients, so only their arrival is seen
        self.is_a_view = False  # of a flat parameter: its gradient is a new object in each call
        self.is_retired = False  # its model was a copy, whose place another has taken
        self.passes = 0  # that gave it a gradient
        self.reached_at: Place | None = None  # the last of them
        self.twice = False  # whether one of them gave it two
        self.nonzero = False  # whether any of those gradients was
        self.faint = True  # whether all were so small that an update may be lost in rounding
        self.first_checksum: int | None = None
        self._last_checksum: int | None = None
        self.moved = False
        self.norm: float | None = None  # of its first gradient, with --stats
        self.steps = 0  # taken by an optimizer that holds it, while it was trainable
        self.steps_with_gradient = 0
        self.stale: Place | None = None  # the backward pass that added to a used gradient

        # Of the gradient that it has now.
        self.is_padding = False  # it is the zeros that DataParallel gives an unread weight
        self.waiting = False  # it is not zero, and no step has used it
        self.dropped = False  # one that was waiting was cleared, since the last step
        self.used = False
        self.added: Place | None = None  # where it was added to, after it was used
        self._gradient: weakref.ref[Tensor] | None = None

    def look_for_clearing(self, *, is_nonzero: bool) -> None:
        """By value: `p.grad.data.zero_()` raises no version."""
        if self.is_hidden:
            self.used = False
            return
        gradient = self.tensor.grad
        if not is_nonzero:
            self.dropped |= self.waiting
            self.waiting, self.used, self.added = False, False, None
        elif self._gradient is not None and self._gradient() is not gradient:
            self.used, self.added = False, None  # the script has assigned another

    def got_gradient(self, place: Place | None, *, is_nonzero: bool) -> None:
        gradient = self.tensor.grad
        self.passes += 1
        self.reached_at = place
        self.waiting = self.is_hidden or is_nonzero
        self.nonzero |= self.waiting
        self._gradient = None if gradient is None or self.is_a_view else weakref.ref(gradient)
        if self.used:
            self.added = place or NOWHERE

    def use_gradient(self) -> None:
        """A step reads the gradient as it is now."""
        self.stale = self.stale or self.added
        self.used |= self.waiting
        self.moved |= self.is_hidden and self.used
        self.waiting, self.added = False, None

    def was_updated_by_hand(self, checksum: int) -> bool:
        """Whether it has moved since this was last asked, which is then a step."""
        before, self._last_checksum = self._last_checksum or self.first_checksum, checksum
        if before in (None, checksum):
            return False
        self.moved = True
        self.use_gradient()
        return True

    def has_moved(self) -> bool:
        """Once it has, its values are not read again."""
        # A wrapper steps on flat buffers, where weight decay also moves what had no gradient.
        if not (self.moved or self.is_hidden) and self.first_checksum is not None:
            self.moved = has_changed(self.tensor, self.first_checksum)
        return self.moved


def gradients_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for tensor in tensors if (gradient := tensor.grad) is not None]


def with_nonzero_gradient(entries: Collection[Entry]) -> set[Entry]:
    return set(compress(entries, are_nonzero(entry.tensor.grad for entry in entries)))


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.saw_passing_parameter = False
        self._without_gradient: set[int] = set()

    def entry(self, tensor: Tensor) -> Entry:
        if id(tensor) not in self.entries:
            self.entries[id(tensor)] = Entry(tensor)
        return self.entries[id(tensor)]

    def any_waiting(self) -> bool:
        """Whether there are gradients that no step has used yet."""
        return any(entry.waiting for entry in self.entries.values())

    def note_values(self, tensors: Iterable[Tensor]) -> None:
        """Of those that were not seen before."""
        fresh = [entry for entry in map(self.entry, tensors) if entry.first_checksum is None]
        for entry, checksum in zip(fresh, checksums(e.tensor for e in fresh), strict=True):
            entry.first_checksum = checksum

    def add_model(self, model: Model) -> None:
        tensors = model.parameters().values()
        for entry in map(self.entry, tensors):
            entry.in_model, entry.is_retired = True, False
            entry.is_hidden = "gradients" in model.hidden
        self.note_values(tensor for tensor in tensors if tensor.requires_grad)

    def forget_model(self, model: Model) -> None:
        for tensor in model.parameters().values():
            if entry := self.entries.get(id(tensor)):
                entry.is_retired = True

    def untrained_strangers(self, held: set[int]) -> set[int]:
        """The ids of tensors of no model that get gradients, and that nothing updates."""
        strangers = {k: e for k, e in self.entries.items() if not e.in_model and k not in held}
        return {key for key, entry in strangers.items() if entry.passes and not entry.has_moved()}

    def before(self, backward: Pass, models: Iterable[Model]) -> None:
        gathered = {key for model in models for key in stand_ins(model.tree)}
        leaves = (leaf for key, leaf in backward.leaves.items() if key not in gathered)
        self.note_values(leaf for leaf in leaves if isinstance(leaf, nn.Parameter))
        filled = [entry for entry in self.entries.values() if entry.waiting or entry.used]
        nonzero = with_nonzero_gradient(filled)
        for entry in filled:
            entry.look_for_clearing(is_nonzero=entry in nonzero)
        self._without_gradient = {k for k, e in self.entries.items() if not (e.waiting or e.used)}

    def after(self, backward: Pass, models: Iterable[Model]) -> list[Entry]:
        """Return the entries that got a gradient."""
        arrivals = backward.arrivals
        for model in models:
            for key, shard in stand_ins(model.tree).items():
                arrivals[id(shard)] += arrivals.pop(key, 0)
            for part in flattened(model.wrappers):
                if part.own is not None and part.own.requires_grad:
                    arrivals[id(part.own)] = arrivals[id(part.flat)]
                    self.entry(part.own).is_a_view = True
        if not backward.accumulates:
            for key, entry in self.entries.items():
                entry.passes += bool(arrivals[key])
            return []
        # Some leaves are in no graph that we saw, such as inside a reentrant checkpoint.
        padded = backward.padded
        unseen = self._without_gradient - (backward.leaves.keys() - padded)
        possible = [entry for key, entry in self.entries.items() if arrivals[key] or key in unseen]
        nonzero = with_nonzero_gradient(possible)
        reached = [entry for entry in possible if arrivals[id(entry.tensor)] or entry in nonzero]
        for entry in possible:
            entry.is_padding = id(entry.tensor) in padded and entry not in nonzero
        for entry in reached:
            entry.got_gradient(backward.place, is_nonzero=entry in nonzero)
            entry.twice |= arrivals[id(entry.tensor)] > 1
        _look_for_faint([e for e in reached if e.faint and e in nonzero and not e.moved])
        return reached

    def forget_passing(self, backward: Pass, held: set[int]) -> None:
        """Such as a Parameter that forward makes anew each time."""
        for key, entry in list(self.entries.items()):
            passing = entry.passes <= 1 and key not in backward.leaves
            if passing and not entry.in_model and key not in held:
                self.saw_passing_parameter |= isinstance(entry.tensor, nn.Parameter)
                del self.entries[key]
            elif entry.is_retired and key not in held:
                del self.entries[key]


def _look_for_faint(entries: list[Entry]) -> None:
    sizes = largest(t for e in entries for t in (e.tensor.grad, e.tensor) if t is not None)
    for entry, gradient, weight in zip(entries, sizes[::2], sizes[1::2], strict=True):
        entry.faint = gradient < _FAINT * weight
