"""The optimizers that a model steps by itself, in forward or from a hook in backward."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from threading import get_ident
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class SteppedOptimizers:
    """`before_step` is a global hook. `note` gets each optimizer and its schedulers, once."""

    def __init__(self, note: Callable[[list[Any]], None]) -> None:
        self._note = note
        self._thread = get_ident()
        self._seen: dict[int, Optimizer] = {}
        self._hidden: dict[Tensor, Tensor] | None = None

    def before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if get_ident() != self._thread:
            return  # someone else's training
        if self._hidden is not None:
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                if (gradient := parameter.grad) is not None:
                    earlier = self._hidden.get(parameter)
                    self._hidden[parameter] = gradient if earlier is None else earlier + gradient
                    parameter.grad = None
        if id(optimizer) not in self._seen:
            self._seen[id(optimizer)] = optimizer
            self._note([optimizer, *self._schedulers[id(optimizer)]])

    @contextmanager
    def idle(self) -> Iterator[None]:
        """A step inside finds no gradient, so it moves no weight and clears nothing."""
        self._hidden = hidden = dict[Tensor, Tensor]()
        try:
            yield
        finally:
            self._hidden = None
            for parameter, gradient in hidden.items():
                parameter.grad = gradient

    @cached_property
    def _schedulers(self) -> dict[int, list[Any]]:
        """By id(optimizer). A scheduler has no hook, and its optimizer does not know of it."""
        found = defaultdict(list)
        for each in instances_of(LRScheduler):
            found[id(getattr(each, "optimizer", None))].append(each)
        return found


def instances_of(*bases: type) -> list[Any]:
    """All that are alive in this process. It takes as long as a garbage collection."""
    family = list(bases)
    for kind in family:
        family += kind.__subclasses__()
    kinds = set(family)
    return [each for each in gc.get_objects() if type(each) in kinds]
