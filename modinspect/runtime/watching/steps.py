"""Counting steps, and knowing when enough of them have been seen."""

from collections.abc import Mapping
from typing import NamedTuple

from modinspect.runtime.watching.fingerprints import checksums
from modinspect.runtime.watching.optimizers import Optimizers, Tracked
from modinspect.runtime.watching.parameters import Entry, Ledger, with_nonzero_gradient

# How many steps of the others an optimizer is waited for. It is also how many gradients may be
# thrown away before a first step: a GradScaler skips some, and an adversarial attack clears some.
_PATIENCE = 50
_PATIENCE_PER_STEP = 8
MOST_PASSES_IN_A_STEP = 512


class Count(NamedTuple):
    """The steps at some moment."""

    taken: int
    each: Mapping[Tracked, int]


_NONE = Count(0, {})


class Steps:
    def __init__(self, wanted: int, optimizers: Optimizers, ledger: Ledger) -> None:
        self.wanted = wanted
        self.passes = 0
        self.passes_since_step = 0
        self.discards = 0  # of gradients, before any optimizer stepped
        self.overflows = 0  # that a GradScaler found
        self.by_hand = 0
        self.patience = max(_PATIENCE, _PATIENCE_PER_STEP * wanted)
        self._optimizers, self._ledger = optimizers, ledger

    @property
    def taken(self) -> int:
        """By the optimizer that is furthest ahead."""
        steps = (tracked.steps for tracked in self._optimizers.all)
        return self.passes if self.are_passes else max(steps)

    @property
    def are_passes(self) -> bool:
        """Whether each backward pass is a step, since no optimizer takes or owes one."""
        return not self._optimizers.stepping() and not self.awaited()

    def awaited(self) -> list[Tracked]:
        """The optimizers that have yet to step, unless the script moves their tensors itself."""
        idle = self._optimizers.idle()
        moved = {key for key, entry in self._ledger.entries.items() if entry.moved} if idle else ()
        return [tracked for tracked in idle if tracked.ids.isdisjoint(moved)]

    def before_pass(self) -> None:
        """Until an optimizer steps, look for updates by hand."""
        if self._optimizers.stepping():
            return
        waiting = [e for e in self._ledger.entries.values() if e.waiting and not e.is_hidden]
        discarded = bool(waiting) and not with_nonzero_gradient(waiting[:1])
        self.discards += discarded
        if discarded or not self.awaited():
            reached = [entry for entry in self._ledger.entries.values() if entry.passes]
            now = checksums(entry.tensor for entry in reached)
            self.by_hand += sum(map(Entry.was_updated_by_hand, reached, now)) > 0

    def count(self) -> Count:
        return Count(self.taken, {tracked: tracked.steps for tracked in self._optimizers.all})

    def are_stuck(self) -> bool:
        """Whether gradients pile up or are thrown away, and no step is to be expected."""
        stepping = self._optimizers.stepping()
        if self.passes_since_step >= MOST_PASSES_IN_A_STEP and (stepping or self.awaited()):
            return True
        return not stepping and self.discards >= self.patience

    def are_enough(self, since: Count = _NONE, *, but_for: int = 0) -> bool:
        """Whether each optimizer in use has taken the wanted steps, or all `but_for` so many."""
        wanted = self.wanted - but_for
        stepping = self._optimizers.stepping()
        if self.are_stuck() or not stepping:
            return self.are_stuck() or self.taken - since.taken >= wanted
        taken = {tracked: tracked.steps - since.each.get(tracked, 0) for tracked in stepping}
        # One that has rested since then belongs to another loop, or to an earlier phase.
        behind = [t for t, steps in taken.items() if 0 < steps < wanted and t.optimizer()]
        waits = behind or (self.awaited() and since.taken < self.patience)
        return max(taken.values()) >= (self.patience - but_for if waits else wanted)
