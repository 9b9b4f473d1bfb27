"""A whole model that gets gradients and never moves: was it meant to train, and by whom?"""

import re

from modinspect.names import common_start, grouped
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import Events
from modinspect.runtime.watching.models import Model, is_criterion
from modinspect.runtime.watching.optimizers import Tracked

# The name of a network that is not meant to train.
FIXED = re.compile(r"targ|teacher|frozen|fixed|(^|[._])(ema|ref|old)($|[._\d])", re.IGNORECASE)


def meant_for(model: Model, events: Events) -> tuple[str, Tracked] | None:
    """The cause, and the optimizer at fault. None for a teacher or a perceptual loss."""
    if not model.root.training or FIXED.search(model.variable or ""):
        return None
    stepping = events.optimizers.stepping()
    for alike in grouped(stepping, lambda tracked: frozenset(map(id, tracked.tensors()))):
        if alike[1:]:
            return "twice", _named_after(model, alike)
    holders = {
        other: tracked
        for other in events.models.all
        for tracked in stepping
        if not set(map(id, other.parameters().values())).isdisjoint(map(id, tracked.tensors()))
    }
    twins = [m for m in holders if _shapes(m) == _shapes(model) and m.type == model.type]
    if any(_first_values(twin, events) == _first_values(model, events) for twin in twins):
        return None  # it began as a copy, as a target network does
    partners = [*twins, *(other for other in holders if other in model.feeds)]
    if is_criterion(model.root):  # with weights of its own, as a centre loss has
        partners += [other for other in holders if model in other.feeds]
    return ("left-out", holders[partners[0]]) if partners else None


def _shapes(model: Model) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in model.parameters().values()]


def _first_values(model: Model, events: Events) -> list[int | None]:
    entries = (events.ledger.entry(tensor) for tensor in model.parameters().values())
    return [entry.first_checksum for entry in entries]


def _named_after(model: Model, alike: list[Tracked]) -> Tracked:
    """`optimizer_G` for `netG` or for `generator`. Otherwise the one that was built last."""
    variables = {id(value): name.lower() for name, value in reversed([*stack.variables()])}
    names = [variables.get(id(tracked.optimizer()), "") for tracked in alike]
    start = len(common_start(names))
    end = len(common_start(name[::-1] for name in names))
    own = (model.variable or model.type).lower()
    for tracked, name in zip(alike, names, strict=True):
        mark = name[start : len(name) - end]
        if mark and (own.startswith(mark) or own.endswith(mark)):
            return tracked
    return alike[-1]
