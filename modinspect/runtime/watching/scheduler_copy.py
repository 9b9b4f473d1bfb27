"""A scheduler's copy, on a stand-in for its optimizer, and the rates that it gives."""

import dis
import sys
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from math import isnan, nan
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.optim import lr_scheduler

from modinspect.runtime.model.optimizers import instances_of
from modinspect.runtime.model.source import is_installed, is_users_file

_MOST_STEPS = 100_000  # of one that can only be taken step by step
_BASES = {lr_scheduler.LRScheduler, vars(lr_scheduler)["_LRScheduler"], lr_scheduler.LambdaLR}
_STORING = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR")
_CHANGING = {"next", "append", "pop", "random", "uniform", "rand", "randn", "choice"}


class NotCopyable(Exception):
    """To step the copy might change something of the script's."""


def scheduler_bases() -> tuple[type, ...]:
    timm = getattr(sys.modules.get("timm.scheduler.scheduler"), "Scheduler", None)
    return (lr_scheduler.LRScheduler, *([timm] if timm else []))


def schedulers_of(optimizer: Any) -> list[Any]:
    """Lightning and the Trainer keep theirs where no variable leads."""
    found = instances_of(*scheduler_bases())
    return [each for each in found if shares_groups(vars(each).get("optimizer"), optimizer)]


def shares_groups(one: Any, other: Any) -> bool:
    """A wrapper, such as Lookahead or Accelerate's, has the groups of the optimizer inside it."""
    groups = [getattr(each, "param_groups", None) for each in (one, other)]
    return bool(groups[0] and groups[1]) and groups[0][0] is groups[1][0]  # type: ignore[index]


def parts_of(scheduler: Any) -> Iterator[Any]:
    """The schedulers that this one steps itself."""
    for value in vars(scheduler).values():
        for part in value if type(value) in (list, tuple) else [value]:
            if issubclass(type(part), scheduler_bases()):
                yield part


class _StandIn:
    """As much of an optimizer as a scheduler needs."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.param_groups, self.defaults, self.step = groups, dict[str, Any](), None

    @property
    def rate(self) -> float:
        return max(float(group["lr"]) for group in self.param_groups)


class SchedulerCopy:
    """A position is the scheduler's own count, such as `last_epoch`."""

    def __init__(self, scheduler: Any, method: str) -> None:
        groups = [
            {key: _copied(value, {}) for key, value in group.items() if key != "params"}
            for group in scheduler.optimizer.param_groups
        ]
        self._optimizer = _StandIn(groups)
        known = {id(each.optimizer): self._optimizer for each in (scheduler, *parts_of(scheduler))}
        self._scheduler, self._method = _copied(scheduler, known), method
        self.start: int = getattr(scheduler, "last_epoch", 0)
        self._rates = [self._optimizer.rate]

    def rate_at(self, position: float, *, is_given: bool) -> float | None:
        """With `is_given`, the script tells `step` the position. None if that is too far ahead.

        It raises what the scheduler would.
        """
        if is_given:
            getattr(self._scheduler, self._method)(position)
            return self._optimizer.rate
        if len(self._rates) == 1 and (rate := _in_one_go(self._scheduler, position)) is not None:
            return rate
        steps = max(0, int(position - self.start))
        while len(self._rates) <= steps <= _MOST_STEPS:
            self._scheduler.step()
            self._rates.append(self._optimizer.rate)
        return self._rates[steps] if steps < len(self._rates) else None


def _in_one_go(scheduler: Any, position: float) -> float | None:
    """None, and no change, unless the rate follows from the position alone."""
    kind, parts = type(scheduler), list(parts_of(scheduler))
    if kind is lr_scheduler.SequentialLR and all(map(_has_formula, parts)):
        starts = [0, *vars(scheduler)["_milestones"]]
        at = bisect_right(starts, position) - 1
        return _in_one_go(parts[at], position - starts[at])
    if not _has_formula(scheduler):
        return None
    twin = _copied(scheduler, {id(scheduler.optimizer): scheduler.optimizer}, deep=False)
    twin.optimizer = _StandIn([group | {"lr": nan} for group in scheduler.optimizer.param_groups])
    twin.step(position)
    return None if isnan(rate := twin.optimizer.rate) else rate


def _has_formula(scheduler: Any) -> bool:
    """A subclass may count for itself in `step`, or inherit a formula that is no longer its own."""
    kind = type(scheduler)
    is_torchs = kind.__module__ == lr_scheduler.__name__
    is_plain = set(kind.__bases__) <= _BASES and "step" not in vars(kind)
    is_product = kind is lr_scheduler.MultiplicativeLR
    return (is_torchs or is_plain) and not is_product and next(parts_of(scheduler), None) is None


def _copied(value: Any, known: dict[int, Any], *, deep: bool = True) -> Any:
    """`deepcopy` would take the whole model along, through a method that gives the rate."""
    kind = type(value)
    if id(value) in known:
        return known[id(value)]
    if issubclass(kind, Tensor):
        return value.tolist() if value.numel() == 1 and not value.dim() else value.detach().clone()
    if kind in (list, tuple):
        return kind(_copied(each, known) for each in value)
    if kind is dict:
        return {key: _copied(each, known) for key, each in value.items()}
    if issubclass(kind, scheduler_bases()):
        twin = known[id(value)] = object.__new__(kind)
        state = vars(value)
        vars(twin).update(_copied(state, known) if deep else state)
        return twin
    if kind is MethodType and issubclass(type(value.__self__), scheduler_bases()):
        return MethodType(value.__func__, _copied(value.__self__, known))
    if callable(value) or isinstance(value, Iterator):
        _require_pure(value)
    return value


def _require_pure(function: Any) -> None:
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    if isinstance(function, Iterator):
        raise NotCopyable
    if not isinstance(function, FunctionType) and not is_installed(type(function)):
        function = type(function).__call__
    if isinstance(function, FunctionType) and is_users_file(function.__code__.co_filename):
        stores = any(each.opname in _STORING for each in dis.get_instructions(function))
        if stores or not _CHANGING.isdisjoint(function.__code__.co_names):
            raise NotCopyable
