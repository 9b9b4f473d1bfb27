"""Where a rehearsal cuts a loader, and when it has seen enough."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from modinspect.report.loop import Stage
from modinspect.runtime.watching.rehearsal.cadence import Every, size_of
from modinspect.runtime.watching.rehearsal.consumers import has_other_ranks
from modinspect.runtime.watching.rehearsal.passes import Followed, Passes

EPOCHS = 2
_VALIDATED = 4  # batches, unless there are at most twice as many
# Before there is anything to validate, a model may be computing features that the training needs.
_BEFORE_TRAINING = 256
# How far it goes on beyond its epochs, to a validation or a checkpoint that it knows to be coming.
_MOST_STEPS, _MOST_SECONDS = 128, 15.0


class Cut(NamedTuple):
    """A pass that was cut, with the counts that an error might mention."""

    batches: int
    samples: int
    all_batches: int  # 0 for a stream
    all_samples: int  # of its data set, or 0
    lost_steps: int


class Director:
    """Without `epochs`, it takes two, and more if a validation or a checkpoint is near."""

    def __init__(
        self,
        passes: Passes,
        epochs: int | None,
        on_first_cut: Callable[[], None],
        on_enough: Callable[[], None],
    ) -> None:
        self.cuts: list[Cut] = []
        self.expects_training = False
        passes.director = self
        self._passes, self._steps = passes, passes.steps
        self._epochs, self._may_go_on = epochs or EPOCHS, epochs is None
        self._on_first_cut, self._on_enough = on_first_cut, on_enough
        self._rounds = 0  # of validating and saving, within a trainer's last epoch
        self._outside_since = 0  # the steps that were taken when a loader last gave any
        self._began: float | None = None
        self._waited_for: set[Stage] = set()

    def asked(self, followed: Followed) -> None:
        is_over = False
        with self._passes.guarded():
            if not followed.batches:
                is_over = self._passes.repeats_epoch(followed) and self._is_done()
            elif followed.batches != followed.length and self._ends(followed):
                self._cut(followed)
        if is_over:
            self._on_enough()

    def used(self, followed: Followed) -> None:
        switch = followed.switch
        if switch is None or not switch.decides_ahead:
            return
        switch.go_on()
        completes = followed.batches - followed.updated_at >= followed.period
        is_due = completes and self._steps.are_enough(followed.since, but_for=1)
        if self._is_last(followed) or (is_due and switch.can_end_here()):
            self._end_round(followed)

    def is_past_the_end(self) -> bool:
        """Call before a backward pass, which first shows what a newly built loader is for."""
        return self._passes.starts_epoch() and self._is_done()

    def are_enough(self) -> bool:
        """Call after each backward pass and each update."""
        passes, steps = self._passes, self._steps
        self._began = self._began or time.monotonic()
        if steps.are_stuck() or not passes.could_cut:
            return steps.are_enough()
        for followed in passes.open:
            if followed.role != "training" or followed.was_cut:
                continue
            switch = followed.switch
            if not followed.is_over and (switch or followed.can_end):
                self._outside_since = steps.taken
            has_updated = not steps.passes_since_step and followed.updated_at == followed.batches
            decides = switch and not switch.decides_ahead and has_updated
            if decides and (followed.is_over or steps.are_enough(followed.since)):
                self._end_round(followed)
        return steps.taken - self._outside_since >= steps.patience

    def _ends(self, followed: Followed) -> bool:
        if followed.switch.trains if followed.switch else not followed.can_end:
            return False
        if followed.role == "training":
            return self._has_trained_enough(followed)
        if followed.role != "validation":
            return False
        batches = max(_VALIDATED, self._steps.wanted)
        # A loop may sum the losses of many batches before its first backward pass.
        may_train = followed.may_train and (not self._passes.epoch or self._passes.starts_epoch())
        self.expects_training |= followed.scores_trainee or followed.is_trainers
        if may_train or not (self._steps.passes or followed.scores_trainee or followed.is_trainers):
            batches = max(batches, _BEFORE_TRAINING)
        return followed.batches >= batches and (followed.length or 3 * batches) > 2 * batches

    def _has_trained_enough(self, followed: Followed) -> bool:
        """It ends after an update, counting the batches that a prefetcher holds."""
        if self._awaits("step"):
            followed.since = self._steps.count()
            return False
        owed = followed.batches + followed.ahead - followed.updated_at
        if followed.ahead and followed.period and owed >= followed.period:
            return self._steps.are_enough(followed.since, but_for=1)
        return not owed and self._steps.are_enough(followed.since)

    def _end_round(self, followed: Followed) -> None:
        """Where a trainer has only one epoch left, the rounds still owed fall within it."""
        switch = followed.switch
        assert switch is not None
        switch.validate_and_save()
        self._rounds += 1
        if self._is_last(followed):
            return
        if switch.has_next_epoch() or self._rounds >= self._epochs:
            switch.end_epoch()
            self._cut(followed)
            followed.is_over = True
        else:
            followed.since = self._steps.count()

    def _is_last(self, followed: Followed) -> bool:
        switch = followed.switch
        return switch.is_at_last_batch() if switch and switch.decides_ahead else followed.is_over

    def _cut(self, followed: Followed) -> None:
        followed.was_cut = True
        samples = size_of(getattr(followed.loader, "dataset", None)) or 0
        batches, length, period = followed.batches, followed.length or 0, followed.period
        lost = math.ceil(length / period) - batches // period if length and period else 0
        self.cuts.append(Cut(batches, followed.samples, length, samples, lost))
        if len(self.cuts) == 1:
            self._on_first_cut()

    def _is_done(self) -> bool:
        passes, steps = self._passes, self._steps
        if not passes.could_cut or passes.epoch < self._epochs or passes.is_in_epoch():
            return False
        is_short = self._may_go_on and steps.taken < steps.wanted <= _MOST_STEPS - passes.epoch
        return not is_short and not self._awaits("step", "epoch")

    def _awaits(self, *units: str) -> bool:
        # One rank alone validates or saves as a rule, and all have to stop at the same step.
        if not self._may_go_on or has_other_ranks():
            return False
        every = self._passes.cadence.every if self._passes.cadence else {}
        return any(self._is_near(*each) for each in every.items() if each[1].unit in units)

    def _is_near(self, stage: Stage, every: Every) -> bool:
        """Whether it is worth going on: to this stage, and for an update after it."""
        passes, taken = self._passes, self._steps.taken
        seen = list(passes.seen.get(stage, {}).values())
        if every.unit == "step":
            rounds, steps = 1, every.number + 1
        else:  # a second validation shows what was kept from the first
            rounds = 1 + (stage == "validation")
            steps = (every.number * rounds + 1) * max(taken, 1) // max(passes.epoch, 1)
        if len(seen) >= rounds:
            return taken == seen[0]
        elapsed = time.monotonic() - (self._began or 0.0)
        if stage not in self._waited_for and taken >= self._steps.wanted:
            if elapsed * steps / taken > _MOST_SECONDS:
                return False
            self._waited_for.add(stage)
        return taken < steps <= _MOST_STEPS
