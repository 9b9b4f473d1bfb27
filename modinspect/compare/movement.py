"""How far values moved between two models, streamed a chunk at a time."""

from collections.abc import Iterator
from math import hypot, isfinite, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modinspect.progress import progress
from modinspect.report.changes import Change, Movement
from modinspect.report.inventory import Entry, Inventory
from modinspect.report.model import ModelReport

Array = NDArray[Any]


class Values:
    """The tensor that each name of a model stands for."""

    def __init__(self, inventory: Inventory, report: ModelReport) -> None:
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


def value_changes(
    before: Values, after: Values, new_name: dict[str, str]
) -> tuple[list[Change], list[str], list[str]]:
    """What moved, the names that did not, and the names that have no values to compare."""
    pairs: dict[tuple[str, str], list[str]] = {}
    changes, unchanged, unreadable = [], [], []
    for old_name, name in new_name.items():
        old, new = before.entries.get(old_name), after.entries.get(name)
        if old is None or new is None:  # it exists only once the model has run
            unreadable.append(name)
        elif old.shape == new.shape or None in (old.shape, new.shape):
            pairs.setdefault((old.name, new.name), []).append(name)

    sizes = [prod(after.entries[name].shape or ()) for _, name in pairs]
    with progress("Comparing values", sum(sizes)) as advance:
        for ((old_name, name), names), size in zip(pairs.items(), sizes, strict=True):
            old, new = before.entries[old_name], after.entries[name]
            if size and not (_in_order(old) and _in_order(new)):
                unreadable += names
            elif (movement := _movement(old, new)).changed:
                message = _describe(movement)
                changes.append(
                    Change(kind="values", names=tuple(names), message=message, movement=movement)
                )
            else:
                unchanged += names
            advance(size)
    return changes, unchanged, unreadable


def _in_order(entry: Entry) -> bool:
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
    changed = elements = 0
    largest = distance = norm = 0.0
    with np.errstate(all="ignore"):
        for was, now in _side_by_side(old, new):
            elements += was.size
            here = int(np.count_nonzero(_changed(was, now)))
            changed += here
            wide = was.astype(np.result_type(was, now, np.float64))
            finite = np.isfinite(was) & np.isfinite(now)
            if not finite.all():
                wide, now = wide[finite], now[finite]
            norm = hypot(norm, np.linalg.norm(wide))
            if here:
                steps = np.abs(np.subtract(wide, now, out=wide))
                largest = max(largest, float(steps.max(initial=0)))
                distance = hypot(distance, np.linalg.norm(steps))
    measured = largest > 0 and isfinite(largest)
    return Movement(
        changed=changed,
        elements=elements,
        max_abs=largest if measured else None,
        relative=_rounded(distance / norm)
        if distance and norm and isfinite(distance + norm)
        else None,
    )


def _rounded(ratio: float) -> float:
    """The last digits of a long sum depend on the machine."""
    return float(f"{ratio:.6g}")


def _describe(movement: Movement) -> str:
    parts = [f"{movement.changed:,} of {movement.elements:,} changed"]
    if movement.max_abs is not None:
        parts.append(f"by up to {movement.max_abs:.3g}")
    if movement.relative is not None:
        parts.append(f"{100 * movement.relative:.3g}% of the norm")
    return ", ".join(parts)
