"""Names the architecture that bare weights belong to. It imports no torch, and runs nothing."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from modinspect.formats import traits_of
from modinspect.names import grouped
from modinspect.recognition import configs, vision
from modinspect.recognition.shapes import Match, modules_under, readings, shapes_of
from modinspect.recognition.wording import described
from modinspect.report.inventory import Inventory
from modinspect.report.recognition import Recognised

__all__ = ["Match", "matches", "recognise"]


def recognise(target: str, stored: Inventory, key: str | None = None) -> Recognised | None:
    """By keys and shapes alone, so nothing is built. `key` is the --key that chose the section."""
    found = matches(stored)
    return described(found, target, stored, key, built=False) if found else None


def matches(stored: Inventory, given: Mapping[str, Any] | None = None) -> list[Match]:
    """Every architecture with just these keys and shapes. The likeliest comes first.

    `given` holds the user's own --init, which settles what shapes leave open.
    """
    found: list[Match] = []
    for prefix, shapes in readings(shapes_of(stored)):
        found += vision.matches(shapes, partial(modules_under, stored, prefix)) or configs.matches(
            shapes, partial(_is_apart, stored), given or {}
        )
    if traits_of(stored.format).keeps_ties:
        # Such a file would have named a tied head, so the model probably had none.
        found.sort(key=lambda match: match.lacks_aliases)
    return [alike[0] for alike in grouped(found, lambda match: match.spec)]


def _is_apart(stored: Inventory, name: str) -> bool:
    """Whether a tensor is stored under this name, and under no other."""
    entry = next((e for e in stored.entries if f".{e.name}".endswith(f".{name}")), None)
    return entry is not None and sum(other.view == entry.view for other in stored.entries) == 1
