"""How far values moved between two models, streamed a chunk at a time."""

from collections.abc import Iterator
from math import hypot, isfinite
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from modinspect.compare.extra_state import contents
from modinspect.formats.derived import Sparse
from modinspect.progress import progress
from modinspect.report.changes import Change, Movement
from modinspect.report.inventory import Entry, Inventory
from modinspect.report.model import ModelReport

Array = NDArray[Any]

_UNRELATED = 0.5  # values that moved by more of their norm have little in common


class Values:
    """The tensor that each name of a model stands for."""

    def __init__(self, inventory: Inventory, report: ModelReport) -> None:
        self.inventory = inventory
        entries = {entry.name: entry for entry in inventory.entries}
        self.entries = {
            name: entries[row.name] for row in report.tensors for name in (row.name, *row.aliases)
        }

    def differ(self, first: str, second: str) -> bool:
        one, other = self.entries[first], self.entries[second]
        if one.shape != other.shape:
            return True
        if one.dtype != other.dtype:  # one may be a rounded copy of the other
            return False
        return any(_changed(*chunks).any() for chunks in _side_by_side(one, other))


class ValueChanges(NamedTuple):
    moved: list[Change]
    unchanged: list[str]
    unreadable: list[str]  # they have no values to compare
    hidden: list[str]  # those of them that do have values, which cannot be read
    transposed: list[str]  # they were compared with the other's transpose


def value_changes(before: Values, after: Values, new_name: dict[str, str]) -> ValueChanges:
    pairs: dict[tuple[str, str], list[str]] = {}
    found = ValueChanges([], [], [], [], [])
    for old_name, name in new_name.items():
        old, new = before.entries.get(old_name), after.entries.get(name)
        if old is None or new is None:  # it exists only once the model has run
            found.unreadable.append(name)
        elif _lines_up(old, new) or _may_be_transposed(old, new):
            pairs.setdefault((old.name, new.name), []).append(name)

    sizes = [after.entries[name].elements for _, name in pairs]
    with progress("Comparing values", sum(sizes)) as advance:
        for ((old_name, name), names), size in zip(pairs.items(), sizes, strict=True):
            old, new = before.entries[old_name], after.entries[name]
            if not size or (is_dense(old) and is_dense(new)):
                _compare(old, new, names, found)
            elif not (isinstance(old.read, Sparse) and isinstance(new.read, Sparse)):
                found.unreadable.extend(names)
                if not {old.layout, new.layout} & {"meta", "lazy"}:
                    found.hidden.extend(names)
            elif contents(old) == contents(new):
                found.unchanged.extend(names)
            else:
                message = "sparse, with other values or places"
                found.moved.append(Change(kind="values", names=(*names,), message=message))
            advance(size)
    return found


def measure(old: Entry, new: Entry) -> tuple[Movement, bool] | None:
    """Also whether it took a transpose to line them up. None for shapes that cannot be."""
    movement = _movement(old, new) if _lines_up(old, new) else None
    if _may_be_transposed(old, new) and (movement is None or (movement.relative or 0) > _UNRELATED):
        turned = _movement(old, _transposed(new))
        if movement is None or (turned.relative or 0) < _UNRELATED / 2:
            return turned, True
    return None if movement is None else (movement, False)


def _compare(old: Entry, new: Entry, names: list[str], found: ValueChanges) -> None:
    movement, turned = measure(old, new) or (_movement(old, new), False)
    if turned and (old.name, old.shape) == (new.name, new.shape):
        # The same code would read it the wrong way round.
        movement = replace(_movement(old, new), transposed=True)
    elif turned:
        found.transposed.extend(names)
    if movement.changed:
        message = _describe(movement)
        found.moved.append(
            Change(kind="values", names=(*names,), message=message, movement=movement)
        )
    else:
        found.unchanged.extend(names)


def _lines_up(old: Entry, new: Entry) -> bool:
    """An axis of size 1 changes no element's place."""
    if old.shape is None or new.shape is None:
        return True
    return [size for size in old.shape if size != 1] == [size for size in new.shape if size != 1]


def _may_be_transposed(old: Entry, new: Entry) -> bool:
    return (
        len(old.shape or ()) == 2 and all(old.shape or ()) and old.shape == (new.shape or ())[::-1]
    )


def _transposed(entry: Entry) -> Entry:
    return replace(entry, read=lambda: iter([whole(entry).T.ravel()]))


def whole(entry: Entry) -> Array:
    assert entry.read is not None
    return np.concatenate(list(entry.read())).reshape(entry.shape or ())


def is_dense(entry: Entry) -> bool:
    """A sparse tensor's values are read without their places."""
    return entry.read is not None and "sparse" not in (entry.layout or "")


def _side_by_side(one: Entry, other: Entry) -> Iterator[tuple[Array, Array]]:
    """Chunks of equal length, though each format cuts its own at other places."""
    if not (one.read and other.read):
        return
    others, right = other.read(), np.empty(0)
    for left in one.read():
        while left.size:
            while not right.size:
                right = next(others)
            length = min(left.size, right.size)
            yield left[:length], right[:length]
            left, right = left[length:], right[length:]


def _changed(old: Array, new: Array) -> Array:
    changed: Array = old != new
    if changed.any():
        changed &= ~(np.isnan(old) & np.isnan(new))
    return changed


def _movement(old: Entry, new: Entry) -> Movement:
    changed = elements = non_finite = 0
    largest = distance = norm = 0.0
    with np.errstate(all="ignore"):
        for was, now in _side_by_side(old, new):
            elements += was.size
            here = int(np.count_nonzero(_changed(was, now)))
            changed += here
            wide = was.astype(np.result_type(was, now, np.float64))
            finite = np.isfinite(was) & np.isfinite(now)
            if not finite.all():
                non_finite += int(np.count_nonzero(np.isfinite(was) != np.isfinite(now)))
                wide, now = wide[finite], now[finite]
            norm = hypot(norm, np.linalg.norm(wide))
            if here:
                steps = np.abs(np.subtract(wide, now, out=wide))
                largest = max(largest, float(steps.max(initial=0)))
                distance = hypot(distance, np.linalg.norm(steps))
    has_ratio = distance and norm and isfinite(distance + norm)
    return Movement(
        changed=changed,
        elements=elements,
        non_finite=non_finite,
        max_abs=largest if largest > 0 and isfinite(largest) else None,
        # The last digits of a long sum depend on the machine.
        relative=float(f"{distance / norm:.6g}") if has_ratio else None,
    )


def _describe(movement: Movement) -> str:
    parts = [f"{movement.changed:,} of {movement.elements:,} changed"]
    if movement.max_abs is not None:
        parts.append(f"by up to {movement.max_abs:.3g}")
    if movement.relative is not None:
        parts.append(f"{100 * movement.relative:.3g}% of the norm")
    if movement.non_finite:
        parts.append(f"{movement.non_finite:,} finite on one side only")
    return ", ".join(parts) + "; it is the other's transpose" * movement.transposed
