"""The script's schedulers: when it steps them, and what their copies give for the whole run."""

import ast
import re
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import pairwise
from math import isclose
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from modinspect.facts import Place
from modinspect.facts.schedules import IdleSchedule, Schedule
from modinspect.paths import shown
from modinspect.report.training import Forecast
from modinspect.runtime import private
from modinspect.runtime.events.bus import on
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import BeforeUpdate
from modinspect.runtime.watching.forecasting import Course, rates_at, shape_of, spread
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.optimizers import Tracked, ids_in
from modinspect.runtime.watching.rehearsal.cadence import running
from modinspect.runtime.watching.run_length import (
    is_timed,
    lightning_trainer,
    run_length,
    running_loops,
)
from modinspect.runtime.watching.scheduler_copy import (
    NotCopyable,
    SchedulerCopy,
    parts_of,
    schedulers_of,
    shares_groups,
)
from modinspect.runtime.watching.step_lines import imported_files, step_lines
from modinspect.runtime.watching.wrapped import WrappedRan

_BUILDING = [f"{lr_scheduler.__name__}:{k}.__init__" for k in ("LRScheduler", "ReduceLROnPlateau")]
_HORIZON = 2.5  # times the run's batches, to see the end of a schedule that is too long


class _Built(NamedTuple):
    scheduler: weakref.ref[Any]
    optimizer: weakref.ref[Any]
    type: str
    place: Place | None
    loops: set[ast.AST]  # that were running


class _Moment(NamedTuple):
    """A step of the optimizer, and where its scheduler stood."""

    epoch: int
    calls: int
    given: float | None  # to the last call
    rate: float


class _Followed:
    """A scheduler, from the first step of its optimizer."""

    def __init__(self, scheduler: Any, built: _Built | None) -> None:
        self.scheduler, self.type = weakref.ref(scheduler), type(scheduler).__name__
        self.place = built.place if built else stack.find_line(rf"\b{self.type}\(", None)
        self.method = "step" if getattr(scheduler, "t_in_epochs", True) else "step_update"
        self.patience: int | None = getattr(scheduler, "patience", None)
        self.waits = self.patience is not None or "Plateau" in self.type
        self.moments: list[_Moment] = []
        self.calls, self.depth = 0, 0
        self.given: float | None = None
        self.stepped_at: Place | None = None
        self.conditions: set[ast.AST] = set()  # under which it was stepped
        self.copy: SchedulerCopy | None = None
        with suppress(NotCopyable):
            self.copy = None if self.waits else SchedulerCopy(scheduler, self.method)

    def called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.calls += 1
        given = next(iter((*args, *kwargs.values())), None)
        if not self.waits and given is not None:
            with private.unwatched():
                self.given = float(given.detach() if isinstance(given, Tensor) else given)
        if self.calls <= 2:
            self.stepped_at = stack.user_place()
            self.conditions |= {node for _, node in running(ast.If) if is_timed(node)}


class _Scheduled:
    """An optimizer that has stepped, and has or had a scheduler."""

    def __init__(self, owner: "Schedulers", optimizer: Optimizer, schedulers: list[Any]) -> None:
        built = _built_on(optimizer, owner.built)
        self.followed = [_Followed(each, owner.record_of(each)) for each in schedulers]
        self.dropped = [] if schedulers else built
        self.known = len(owner.built)  # the later ones were built during the training
        self.batches = max(1, owner.loop.steps.passes_since_step)
        outside = built[0].loops if built else owner.outer_loops
        self.length = run_length(owner.loop.passes, outside, self.batches)
        self.conditions = {node for _, node in running(ast.If)}
        self.rates: set[tuple[float | None, ...]] = set()
        trainer = lightning_trainer()
        self.is_lightnings = trainer is not None
        by_itself = trainer is not None and trainer.lightning_module.automatic_optimization
        self.configs = [c.frequency for c in trainer.lr_scheduler_configs] if by_itself else []
        passes: list[Any] = owner.loop.passes.open
        consumers = (each.loop for each in passes if each.role == "training")
        codes = {frame.f_code for frame in stack.user_frames()}
        is_users_loop = all(loop and loop[0] in codes for loop in consumers)
        self.is_librarys = bool(self.configs) or not (is_users_loop or self.is_lightnings)
        self.files = set(map(shown, stack.running_files()))
        self.step_lines = list(step_lines(schedulers, self.files))


class Schedulers(LoopCollector):
    def start(self) -> None:
        self.built: list[_Built] = []
        self.outer_loops: set[ast.AST] = {loop for _, loop in running_loops()}
        self.scheduled: dict[Tracked, _Scheduled | None] = {}
        self.described = cache(self._described)
        self._patched: set[type] = set()
        self._by_id: dict[int, _Followed] = {}

    @on(WrappedRan, *_BUILDING)
    def building(self, ran: WrappedRan) -> None:
        if ran.raised:
            return
        scheduler, kind = ran.args[0], type(ran.args[0])
        loops: set[ast.AST] = {loop for _, loop in running_loops()}
        # A subclass's constructor is not where it is built.
        own = f"{kind.__qualname__}.__init__"
        frame = next((f for f in stack.user_frames() if f.f_code.co_qualname != own), None)
        held = weakref.ref(scheduler), weakref.ref(scheduler.optimizer)
        self.built.append(_Built(*held, kind.__name__, stack.user_place(frame), loops))

    def record_of(self, scheduler: Any) -> _Built | None:
        own = [scheduler, *parts_of(scheduler)]
        return next((b for each in own for b in self.built if b.scheduler() is each), None)

    @on(BeforeUpdate)
    def updating(self, event: BeforeUpdate) -> None:
        tracked = event.tracked
        if tracked not in self.scheduled:
            self.scheduled[tracked] = self._meet(event.optimizer, tracked)
        if scheduled := self.scheduled[tracked]:
            scheduled.rates.add(tuple(group.lr for group in tracked.groups))
            rate, epoch = tracked.rate or 0.0, self.loop.passes.epoch
            for each in scheduled.followed:
                each.moments.append(_Moment(epoch, each.calls, each.given, rate))

    def old_ones(self, tracked: Tracked) -> list[_Built]:
        """The schedulers of an optimizer that holds the same weights, and never steps."""
        stepping = self.loop.optimizers.stepping()
        return [
            each
            for each in self.built
            if each.scheduler() is not None and (old := each.optimizer()) is not None
            if not any(shares_groups(old, t.optimizer()) for t in (tracked, *stepping))
            if tracked.ids & ids_in(old)
        ]

    def _meet(self, optimizer: Optimizer, tracked: Tracked) -> _Scheduled | None:
        is_marked = any("initial_lr" in group for group in optimizer.param_groups)
        if not (is_marked or _built_on(optimizer, self.built)):
            return _Scheduled(self, optimizer, []) if self.old_ones(tracked) else None
        own = schedulers_of(optimizer)
        parts = {id(part) for each in own for part in parts_of(each)}
        schedulers = [each for each in own if id(each) not in parts]
        scheduled = _Scheduled(self, optimizer, schedulers)
        for scheduler, followed in zip(schedulers, scheduled.followed, strict=True):
            self._by_id[id(scheduler)] = followed
            self._follow(type(scheduler), followed.method)
        return scheduled

    def _follow(self, kind: type, method: str) -> None:
        by_id, guarded = self._by_id, self.guarded

        def step(original: Callable[..., Any], scheduler: Any, *args: Any, **named: Any) -> Any:
            followed = by_id.get(id(scheduler))
            if followed is None or followed.scheduler() is not scheduler or followed.depth:
                return original(scheduler, *args, **named)
            guarded(followed.called)(args, named)
            followed.depth += 1  # a subclass may call its base's
            try:
                return original(scheduler, *args, **named)
            finally:
                followed.depth -= 1

        if kind not in self._patched:
            self._patched.add(kind)
            self.loop.patches.around(kind, method, step)

    def _described(self) -> tuple[Schedule, ...]:
        found = []
        for number, tracked in enumerate(self.loop.optimizers.distinct()):
            scheduled = self.scheduled.get(tracked)
            if not scheduled or len(scheduled.followed) != 1 or self.later_ones(tracked):
                continue
            # The length of the run is known in steps of the optimizer that takes most.
            if tracked.steps >= self.loop.steps.taken - 1 and set(scheduled.configs) <= {1}:
                found.append(_schedule(scheduled, scheduled.followed[0], number))
        return tuple(filter(None, found))

    def later_ones(self, tracked: Tracked) -> list[_Built]:
        scheduled, optimizer = self.scheduled[tracked], tracked.optimizer()
        later = self.built[scheduled.known :] if scheduled else []
        first = scheduled.followed[0].scheduler() if scheduled and scheduled.followed else None
        return _built_on(first.optimizer if first else optimizer, later)


def _built_on(optimizer: Any, built: list[_Built]) -> list[_Built]:
    return [each for each in built if shares_groups(each.optimizer(), optimizer)]


def _pace(moments: list[_Moment]) -> tuple[int, int] | None:
    """The calls for each step, and the further ones for each epoch. None if they are uneven."""
    gaps = [(b.epoch > a.epoch, b.calls - a.calls) for a, b in pairwise(moments)]
    within, across = ({calls for is_new, calls in gaps if is_new == new} for new in (False, True))
    if len(within) > 1 or len(across) > 1 or not (within or across):
        return None
    per_step = min(within, default=0)
    # The last step of an epoch may have had fewer batches.
    per_epoch = max(0, min(across, default=per_step) - per_step)
    return (per_step, per_epoch) if per_step or per_epoch else None


def _schedule(scheduled: _Scheduled, followed: _Followed, optimizer: int) -> Schedule | None:
    pace, length = _pace(followed.moments), scheduled.length
    if pace is None or followed.conditions - scheduled.conditions:
        return None
    given = followed.given
    is_metric = not pace[0] and given is not None and not given.is_integer()
    schedule = Schedule(
        type=followed.type,
        place=followed.place if scheduled.is_librarys else followed.stepped_at,
        per_step=pace[0],
        per_epoch=pace[1],
        batches_per_step=scheduled.batches,
        **length._asdict(),
        is_lightnings=bool(scheduled.configs),
        patience=followed.patience,
        optimizer=optimizer,
        given=given if is_metric else None,
    )
    if is_metric or not length.total_steps or (pace[1] and not length.steps_in_epoch):
        return schedule
    return _with_forecast(schedule, followed, length.total_steps)


def _course(followed: _Followed, copy: SchedulerCopy) -> tuple[Course, tuple[int, int]] | None:
    """With the pace at which the script goes through it."""
    moments, pace = followed.moments, _pace(followed.moments) or (0, 0)
    if followed.given is None:
        return (lambda at: copy.rate_at(copy.start + at, is_given=False)), pace
    told = [(n, each.epoch, each.given) for n, each in enumerate(moments) if each.given is not None]
    units = [b[2] - a[2] for a, b in pairwise(told) if b[1] == told[0][1]]
    if not told or any(not isclose(unit, units[0]) for unit in units):
        return None
    (step, epoch, given), unit = told[0], units[0] if units else 0
    if not unit and (pace[0] and not units):
        return None
    start = given - (step * unit if unit else epoch - moments[0].epoch)

    def course(at: int) -> float | None:
        position = max(0, round(start + at * (unit or 1), 9))
        return copy.rate_at(int(position) if position % 1 == 0 else position, is_given=True)

    return course, (1, 0) if unit else (0, 1)


def _with_forecast(schedule: Schedule, followed: _Followed, total: int) -> Schedule:
    if followed.copy is None or (found := _course(followed, followed.copy)) is None:
        return schedule
    course, (per_step, per_epoch) = found
    in_epoch = schedule.steps_in_epoch or total
    if per_epoch and not schedule.steps_in_epoch:
        return schedule
    # The copy must give the rates that were seen, which it does not if the script sets them too.
    first = followed.moments[0]
    for step, seen in enumerate(followed.moments):
        at = per_step * step + per_epoch * (seen.epoch - first.epoch)
        if followed.given is None:
            at = seen.calls - first.calls
        elif seen.given is None or (per_step and seen.epoch > first.epoch):
            continue
        rate = rates_at(course, {at})[0].get(at)
        if rate is None or not isclose(rate, seen.rate, rel_tol=1e-4, abs_tol=1e-300):
            return schedule

    def position(step: int) -> int:
        return per_step * step + per_epoch * (step // in_epoch)

    batches = total * max(schedule.batches_per_step, per_step + per_epoch)
    is_cyclic = bool(re.search("Cyclic|Restart", schedule.type))
    # It may have been stepped a few times before the optimizer first was.
    start = followed.copy.start if followed.given is None else 0
    early = start if start <= per_step + per_epoch else 0
    shape = shape_of(
        lambda at: course(at - early), int(_HORIZON * batches) + 4, is_cyclic=is_cyclic
    )
    steps = spread(total - 1) | set(range(min(total, 8)))
    if shape and position(total - 1) >= shape.peak_at:
        at_peak = max(0, shape.peak_at - early) / (per_step + per_epoch / in_epoch)
        steps |= {min(total - 1, int(at_peak) + more) for more in (0, 1)}
    rates, raises_at = rates_at(course, set(map(position, steps)))
    reached = [step for step in sorted(steps) if position(step) in rates]
    if not reached or (len(reached) < len(steps) and raises_at is None):
        return schedule
    forecast = {step + 1: rates[position(step)] for step in reached}
    return replace(schedule, per_step=per_step, per_epoch=per_epoch, rates=forecast, shape=shape)


@from_loop
def schedules(schedulers: Schedulers) -> tuple[Schedule, ...]:
    schedulers.loop.require_backward()
    return schedulers.described()


@from_loop
def forecasts(schedulers: Schedulers) -> tuple[Forecast, ...]:
    return tuple(
        Forecast(
            scheduler=each.type,
            total_steps=max(each.rates),
            steps=tuple(each.rates),
            lr=tuple(each.rates.values()),
            epochs=each.epochs,
            optimizer=each.optimizer,
        )
        for each in schedulers.described()
        if each.rates
    )


@from_loop
def idle_schedules(schedulers: Schedulers) -> tuple[IdleSchedule, ...]:
    schedulers.loop.require_backward()
    found = (_idle(schedulers, *pair) for pair in schedulers.scheduled.items())
    return tuple(filter(None, found))


def _idle(owner: Schedulers, tracked: Tracked, scheduled: _Scheduled | None) -> IdleSchedule | None:
    if scheduled is None or len(scheduled.rates) > 1 or tracked.steps < 2:
        return None
    followed, later, epoch = scheduled.followed, owner.later_ones(tracked), owner.loop.passes.epoch
    old = [] if followed or scheduled.dropped else owner.old_ones(tracked)
    known: list[_Followed | _Built] = [*followed, *scheduled.dropped, *old]
    first = next(iter(known), None)
    if first is None or (followed and all(map(_is_flat, followed))):
        return None
    idle = IdleSchedule(
        type=first.type,
        place=first.place,
        rate=max(filter(None, next(iter(scheduled.rates))), default=0.0),
        steps=tracked.steps,
        is_lightnings=scheduled.is_lightnings,
    )
    if old:
        return replace(idle, has_old_optimizer=True)
    if later:
        is_again = later[0].place == first.place and all(each.calls <= 1 for each in followed)
        return replace(idle, is_rebuilt=True) if is_again and epoch > 1 else None
    if any(each.calls for each in followed):
        return None
    lines = [*scheduled.step_lines, *step_lines([], set(imported_files()) - scheduled.files)]
    return replace(
        idle,
        stepped_after_loop_at=lines[0].place if lines else None,
        may_step_later=scheduled.is_librarys or any(line.is_repeated for line in lines),
    )


def _is_flat(followed: _Followed) -> bool:
    """Such as transformers' constant schedule, which needs no step."""
    if (copy := followed.copy) is None or followed.method != "step" or followed.calls:
        return False
    positions = {0, *(2**power for power in range(24))}
    rates, raises_at = rates_at(lambda at: copy.rate_at(at, is_given=True), positions)
    return raises_at is None and len(set(rates.values())) == 1
