"""The script's optimizers, and what each of their steps had to work with."""

import re
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from modinspect.facts import Place
from modinspect.facts.training import Outcome
from modinspect.runtime.model.optimizers import instances_of
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.fingerprints import sample
from modinspect.runtime.watching.parameters import Entry, Ledger, with_nonzero_gradient

_ROUNDING = (torch.bfloat16, torch.float16)


class Group(NamedTuple):
    lr: float | None
    weight_decay: float | None
    tensors: list[Tensor]


class Tracked:
    """One optimizer, which is held weakly: its state may be large."""

    def __init__(self, optimizer: Optimizer, place: Place | None) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.type, self.place = type(optimizer).__name__, place
        self.is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        self.groups: list[Group] = []
        self.ids: set[int] = set()  # of their tensors
        self.stands_for: list[list[Tensor]] | None = None  # if its groups hold a wrapper's copies
        self.is_scheduled = False
        self.steps = 0
        self.outcomes: set[Outcome] = set()
        self.rates: list[float] = []  # the highest of the first step, and of the last
        self.stepped_at: Place | None = None
        # The ids of tensors that had a gradient in some step, and of those that had none in one.
        self.with_gradient: set[int] = set()
        self.without_gradient: set[int] = set()
        self.has_copies = False  # whether it steps tensors that backward gives no gradient itself
        # Of weights of 16 bits: some values from before the first step, and which had a gradient.
        self._samples: dict[Entry, Tensor] = {}
        self._had_gradient: dict[Entry, Tensor] = {}
        self.read()

    def read(self) -> None:
        if (optimizer := self.optimizer()) is not None:
            self.groups = [
                Group(_number(g.get("lr")), _number(g.get("weight_decay")), list(g["params"]))
                for g in optimizer.param_groups
            ]
            for number, tensors in enumerate(self.stands_for or ()):
                self.groups[number] = self.groups[number]._replace(tensors=tensors)
            self.ids = set(map(id, self.tensors()))
            # A script may set the rate by hand, which then differs from the one that it gave.
            given = _number(getattr(optimizer, "defaults", {}).get("lr"))
            self.is_scheduled = any("initial_lr" in group for group in optimizer.param_groups)
            self.is_scheduled |= all(group.lr != given for group in self.groups)

    def tensors(self) -> list[Tensor]:
        return [tensor for group in self.groups for tensor in group.tensors]

    @property
    def rate(self) -> float | None:
        """The highest of its groups'."""
        return max((group.lr for group in self.groups if group.lr is not None), default=None)

    def take_gradients(self, ledger: Ledger) -> Outcome:
        """Call when the gradients are as the step will read them."""
        self.read()
        entries = [ledger.entry(tensor) for tensor in self.tensors()]
        live = [e for e in entries if e.tensor.requires_grad or e.tensor.grad is not None]
        outcome: Outcome = "none" if live else "frozen"
        found: set[Outcome] = set()
        without: set[int] = set()
        nonzero = with_nonzero_gradient(live)
        for entry in live:
            entry.look_for_clearing(is_nonzero=entry in nonzero)
            entry.use_gradient()
            entry.steps += 1
            gradient = entry.tensor.grad
            if entry.used or entry in nonzero:
                found.add("gradients")
                self.has_copies |= not entry.in_model and not entry.passes
                if entry in self._samples and gradient is not None and not gradient.is_sparse:
                    self._had_gradient.setdefault(entry, sample(gradient) != 0)
            elif entry.dropped:
                found.add("cleared")
            elif gradient is not None and entry.passes:
                found.add("zeros")
            is_real = gradient is not None and not entry.is_padding
            had = is_real or entry.dropped or entry.used
            entry.steps_with_gradient += had
            (self.with_gradient if had else without).add(id(entry.tensor))
            entry.dropped = False
        ranked: tuple[Outcome, ...] = ("gradients", "cleared", "zeros")
        outcome = next((each for each in ranked if each in found), outcome)
        self.outcomes.add(outcome)
        if found:
            self.without_gradient |= without
        self.rates[1:] = [] if self.rate is None else [self.rate]
        return outcome

    def lines_that_step(self) -> list[Place]:
        """Where the script's source calls `step` on a variable that holds it or its wrapper."""
        names = {
            name.rpartition(".")[2]
            for name, value in stack.variables()
            if issubclass(type(value), Optimizer) and ids_in(value) == self.ids
        }
        name = "|".join(map(re.escape, names))
        call = rf"\b({name})\.step\(|\.step\((\w+\.)*({name})\b"
        return stack.matching_lines(call) if names else []

    def share_moved(self) -> float | None:
        """Of the sampled 16-bit values that had a gradient. None if there are too few to say."""
        moved = total = 0
        for entry, had_gradient in self._had_gradient.items():
            moved += int((had_gradient & (sample(entry.tensor) != self._samples[entry])).sum())
            total += int(had_gradient.sum())
        return moved / total if total >= 16 else None

    def note_samples(self, ledger: Ledger) -> None:
        narrow = [t for t in self.tensors() if t.dtype in _ROUNDING and t.requires_grad]
        self._samples = {ledger.entry(tensor): sample(tensor) for tensor in narrow}


class Optimizers:
    def __init__(self) -> None:
        self.all: list[Tracked] = []
        self._has_searched = False
        self._built: weakref.WeakKeyDictionary[Any, Place | None] = weakref.WeakKeyDictionary()

    def building(self, optimizer: Optimizer) -> None:
        """An optimizer's constructor is running."""
        if optimizer not in self._built:
            self._built[optimizer] = stack.user_place()

    def look_for_older(self, trainable: Iterable[int]) -> None:
        """One that was built before the watch began, and never steps, calls no hook.

        The search takes many small steps' time, so it waits for a tensor that no known one holds.
        """
        if self._has_searched or self.held_now().issuperset(trainable):
            return
        self._has_searched = True
        for found in instances_of(Optimizer):
            self._built.setdefault(found, None)

    def adopt(self, in_use: set[int]) -> None:
        """Track each optimizer that holds one of these tensors."""
        for optimizer in list(self._built):
            if not in_use.isdisjoint(_own_ids(optimizer)):
                tracked = self.of(optimizer)
                if not tracked.steps:  # each step reads it, before a scheduler moves the rate on
                    tracked.read()

    def of(self, optimizer: Optimizer) -> Tracked:
        for tracked in self.all:
            if tracked.optimizer() is optimizer:
                return tracked
        fresh = Tracked(optimizer, self._built.get(optimizer) or _built_at(optimizer))
        for tracked in self.all:
            # A script may build its optimizer anew in every step, or for each copy of a model.
            same = tracked.ids == fresh.ids or (tracked.steps and tracked.place == fresh.place)
            if same and tracked.optimizer() is None:
                tracked.optimizer = fresh.optimizer
                if tracked.ids != fresh.ids:
                    tracked.with_gradient, tracked.without_gradient = set(), set()
                return tracked
        self.all.append(fresh)
        return fresh

    def held(self) -> set[int]:
        return _held_by(self.all)

    def held_now(self) -> set[int]:
        """By any optimizer that is still alive, whether it has stepped or not."""
        alive = [*self._built, *filter(None, (tracked.optimizer() for tracked in self.all))]
        return _held_by(t for t in self.all if t.stands_for).union(*map(_own_ids, alive))

    def stepping(self) -> list[Tracked]:
        return [tracked for tracked in self.all if tracked.steps]

    def distinct(self) -> list[Tracked]:
        """Without one that only wraps, or is wrapped by, another that steps."""
        stepped = _held_by(self.stepping())
        return [tracked for tracked in self.all if tracked.steps or not tracked.ids <= stepped]

    def idle(self) -> list[Tracked]:
        """Those that have not stepped, and have a trainable tensor that no other has stepped."""
        stepped = _held_by(self.stepping())
        return [
            tracked
            for tracked in self.all
            if not tracked.steps
            and tracked.optimizer() is not None
            and any(t.requires_grad and id(t) not in stepped for t in tracked.tensors())
        ]


def tensors_in(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def ids_in(optimizer: Optimizer) -> set[int]:
    return set(map(id, tensors_in(optimizer)))


def _own_ids(optimizer: Optimizer) -> set[int]:
    """A wrapper has no groups of its own."""
    return ids_in(optimizer) if vars(optimizer).get("param_groups") else set()


def _held_by(optimizers: Iterable[Tracked]) -> set[int]:
    return set().union(*(tracked.ids for tracked in optimizers))


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float | Tensor) else None


def _built_at(optimizer: Optimizer) -> Place | None:
    """For one whose constructor was not seen, the source has to tell."""
    here, built = stack.user_place(), rf"\b{type(optimizer).__name__}\("
    name = next((name for name, value in stack.variables() if value is optimizer), "")
    named = name.isidentifier() and stack.find_line(rf"\b{name}\s*=.*{built}", here)
    return named or stack.find_line(built, here) or here
