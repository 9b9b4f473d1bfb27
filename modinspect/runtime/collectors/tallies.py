"""What a script's running totals and metrics hold as each validation begins."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor, nn

from modinspect.facts import Place
from modinspect.facts.data import Tally
from modinspect.paths import shown
from modinspect.runtime import private
from modinspect.runtime.collectors.feeds import Feeds
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.source import is_installed
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import ModelCalled
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.readings import Reading, has_values
from modinspect.source import parsed, text_of

_VALIDATIONS, _BATCHES, _MOST_OBJECTS = 3, 3, 2_000
_AVERAGING = ("mean", "average", "cat", "concatenate", "stack", "vstack", "hstack")
_KEEPS_HISTORY = ("MetricTracker", "Running")


class _Key(NamedTuple):
    function: str  # whose variable it is
    name: str
    place: Place
    is_metric: bool


class _Names(NamedTuple):
    """Each with the lines that add to it, or that compute it."""

    totals: dict[str, list[int]]
    metrics: dict[str, list[int]]


class _Validation(NamedTuple):
    round: int
    module: int  # its calls mark the batches
    looks: list[dict[_Key, Reading]]


class _Tallies(LoopCollector):
    def start(self) -> None:
        self.feeds = self.using(Feeds)
        # By the line that calls the model, and by the steps taken.
        self.all: defaultdict[Place | None, dict[int, _Validation]] = defaultdict(dict)

    @on(ModelCalled)
    def called(self, event: ModelCalled) -> None:
        use, step = event.use, self.loop.steps.taken
        if (use.with_grad and use.training) or not (supply := self.feeds.supply_of.get(use)):
            return
        earlier = self.all[use.place]
        if step not in earlier and len(earlier) < _VALIDATIONS:
            earlier[step] = _Validation(supply.number, use.frame.source, [])
        this = earlier.get(step)
        if this and this[:2] == (supply.number, use.frame.source) and len(this.looks) < _BATCHES:
            with private.unwatched():
                amounts = _amounts(use.place[1] if use.place else 0)
                this.looks.append({key: Reading(each) for key, each in amounts})


@from_loop
def tallies(seen: _Tallies) -> tuple[Tally, ...]:
    rounds, found = seen.feeds.rounds(), []
    for by_step in seen.all.values():
        looks = [each.looks for each in by_step.values() if rounds[each.round].role == "validation"]
        for key in dict.fromkeys(key for each in looks for look in each for key in look):
            values = (tuple(look[key].value or 0 for look in each if key in look) for each in looks)
            found.append(
                Tally(name=key.name, place=key.place, is_metric=key.is_metric, values=tuple(values))
            )
    return tuple(found)


def _amounts(near: int) -> Iterator[tuple[_Key, float | Tensor]]:
    """Of the variables of the running functions, and of what those hold."""
    frames = list(stack.user_frames())
    running = list(dict.fromkeys(frame.f_code.co_filename for frame in frames))
    pending = [
        (frame.f_code.co_name, name, value, running)
        for frame in frames
        for name, value in (frame.f_globals | stack.local_variables(frame)).items()
        if not name.startswith("__")
    ]
    entered, known = set(), lru_cache(None)(lambda file: _names(text_of(file)))
    for function, name, value, files in islice(pending, _MOST_OBJECTS):
        is_metric = _is_metric(value)
        last = name.replace("[", ".").rpartition(".")[2].strip("']")
        for file in files:
            lines = known(file)[is_metric].get(last)
            if lines and (amount := _amount(value)) is not None:
                line = min(lines, key=lambda line: abs(line - near))
                yield _Key(function, name, (shown(file), line), is_metric), amount
                break
        if id(value) not in entered and not is_metric and name.count(".") + name.count("[") < 3:
            entered.add(id(value))
            own = None if is_installed(type(value)) else sys.modules.get(type(value).__module__)
            inside = [*filter(None, [getattr(own, "__file__", None)]), *files]
            pending += [(function, name + step, inner, inside) for step, inner in _members(value)]


def _members(value: Any) -> list[tuple[str, Any]]:
    if not issubclass(type(value), nn.Module):
        return stack.members(value)
    if not private.is_initialised(value):
        return []
    own = [each for each in stack.members(value) if not each[0].startswith("._")]
    return own + [(f".{name}", child) for name, child in value.named_children()]


def _is_metric(value: Any) -> bool:
    bases = type(value).__mro__
    return issubclass(type(value), nn.Module) and any(
        base.__module__.startswith("torchmetrics.") for base in bases
    )


def _amount(value: Any) -> float | Tensor | None:
    if _is_metric(value):
        counts = (getattr(each, "update_count", 0) for each in value.modules())
        return None if type(value).__name__ in _KEEPS_HISTORY else sum(counts)
    if issubclass(type(value), Tensor):
        return value.detach().sum() if has_values(value) else None
    if type(value) is list:
        return len(value)
    is_numpys = type(value).__module__ == "numpy" and getattr(value, "dtype", None) is not None
    if is_numpys and value.dtype.kind in "iuf":
        return float(value.sum())
    return float(value) if type(value) in (int, float) else None


@lru_cache(maxsize=64)
def _names(source: str) -> _Names:
    """A total is added to, and also divided or averaged: a step's number or a history is not."""
    added, computed, averaged = defaultdict(list), defaultdict(list), set()
    for node in ast.walk(parsed(source)):
        match node:
            case ast.AugAssign(target, ast.Add(), amount) if not _is_count_or_time(amount):
                added[_name(target)].append(node.lineno)
            case ast.Assign([target], ast.BinOp(left, ast.Add(), amount)):
                if _name(left) == _name(target) and not _is_count_or_time(amount):
                    added[_name(target)].append(node.lineno)
            case ast.Call(ast.Attribute(owner, "append" | "extend"), [amount]):
                if not _is_count_or_time(amount):
                    added[_name(owner)].append(node.lineno)
            case ast.Call(ast.Attribute(owner, "compute"), []):
                computed[_name(owner)].append(node.lineno)
            case ast.BinOp(left, ast.Div(), right):
                averaged |= {*_factors(left), *_factors(right)}
            case ast.Call(ast.Attribute(owner, "mean"), []):
                averaged.update(_factors(owner))
            case ast.Call(called, args) if _name(called) in _AVERAGING or "_score" in _name(called):
                averaged.update(name for each in args for name in _factors(each))
    totals = {name: lines for name, lines in added.items() if name and name in averaged}
    return _Names(totals, {name: lines for name, lines in computed.items() if name})


def _name(node: ast.AST) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return ""


def _factors(node: ast.AST) -> Iterator[str]:
    """The names whose whole value goes into an expression, unlike that of `losses[-10:]`."""
    if name := _name(node):
        yield name
    elif isinstance(node, ast.BinOp):
        yield from (*_factors(node.left), *_factors(node.right))
    elif isinstance(node, ast.Call):
        owner = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        yield from (name for each in (*owner, *node.args) for name in _factors(each))


def _is_count_or_time(amount: ast.AST) -> bool:
    names = (_name(node) for node in ast.walk(amount))
    return isinstance(amount, ast.Constant) or any(n in ("time", "perf_counter") for n in names)
