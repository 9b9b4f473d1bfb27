"""Finding the `--init` under which a model has the shapes that a file stores."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from modinspect.errors import InspectError
from modinspect.report.inventory import Mismatch
from modinspect.settings.assignments import as_options
from modinspect.text import some

_MOST_BUILDS = 40
HEADS = re.compile(r"heads?$")
_LAYER = re.compile(r"(.*?)(?:\.|_ih_l)(\d+)(?:\.|$)")  # or of an LSTM


def mending_note(changes: dict[str, int], heads: dict[str, int], fit: Mismatch) -> str | None:
    """What to say of the result of `mended`."""
    if not changes or fit.missing or fit.misshapen:
        return None
    options = as_options("--init", changes)
    also = f" Set {' and '.join(heads)} too, which shapes do not tell." if heads else ""
    if fit.unexpected:
        return (
            f"With {options} the model is filled, and {some(fit.unexpected, 3)} stay unused.{also}"
        )
    return f"Every tensor fits with {options}.{also}"


def mended(
    mismatch: Mismatch,
    names: list[str],
    init: dict[str, Any],
    fit_with: Callable[[dict[str, Any]], Mismatch],
) -> tuple[dict[str, int], dict[str, int], Mismatch]:
    """The changes that fit best, the numbers of heads that had to go with them, and that fit.

    `names` are the file's, `init` what built the model, and `fit_with` builds it changed.
    """
    sizes = {name: value for name, value in init.items() if isinstance(value, int)}
    changes: dict[str, int] = {}
    # A width must divide by the number of heads, which shapes seldom tell.
    one_head = {name: 1 for name in sizes if HEADS.search(name) and type(sizes[name]) is int}
    untold: dict[str, int] = {}
    builds = 0
    while _faults(mismatch) and builds <= _MOST_BUILDS:
        for name, value in dict.fromkeys(_candidates(mismatch, names, sizes | changes)):
            if (builds := builds + 1) > _MOST_BUILDS:
                break
            fit, helped = _tried(fit_with, untold | changes | {name: value}), untold
            if fit is None and one_head:
                fit, helped = _tried(fit_with, one_head | changes | {name: value}), one_head
            if fit is not None and _faults(fit) < _faults(mismatch):
                mismatch, changes, untold = fit, changes | {name: value}, helped
                break
        else:
            break
    return changes, {name: 1 for name in untold if name not in changes}, mismatch


def _tried(fit_with: Callable[[dict[str, Any]], Mismatch], init: dict[str, int]) -> Mismatch | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return fit_with(init)
    except InspectError:
        return None


def _faults(mismatch: Mismatch) -> int:
    """A tensor of the wrong shape is nearer to fitting than one that is absent."""
    return 5 * len(mismatch.missing + mismatch.unexpected) + len(list(_sizes_at_odds(mismatch)))


def _sizes_at_odds(mismatch: Mismatch) -> Iterator[tuple[int, int]]:
    """Each size in the file with the model's size in its place."""
    for _, stored, built in mismatch.misshapen:
        yield from ((a, b) for a, b in zip(stored, built, strict=False) if a != b)


def _layers_at_odds(mismatch: Mismatch, names: list[str]) -> Iterator[tuple[int, int]]:
    def counts(keys: set[str]) -> Counter[str]:
        layers = {match.groups() for match in map(_LAYER.match, keys) if match}
        return Counter(holder for holder, _ in layers)

    stored = counts(set(names))
    built = counts({*names, *mismatch.missing} - set(mismatch.unexpected))
    return ((stored[holder], built[holder]) for holder in stored if stored[holder] != built[holder])


def _candidates(
    mismatch: Mismatch, names: list[str], sizes: dict[str, int]
) -> Iterator[tuple[str, int]]:
    """Arguments that equal a wrong size, switches, then those of which the size is a multiple."""
    pairs = [*_layers_at_odds(mismatch, names), *dict.fromkeys(_sizes_at_odds(mismatch))]
    switches = {name: value for name, value in sizes.items() if isinstance(value, bool)}
    sizes = {name: value for name, value in sizes.items() if name not in switches}
    for stored, built in pairs:
        yield from ((name, stored) for name, value in sizes.items() if value == built)
    if mismatch.missing or mismatch.unexpected:
        yield from ((name, not value) for name, value in switches.items())
    for stored, built in pairs:
        for name, value in sizes.items():
            if value > 1 and built and built % value == 0 and stored * value % built == 0:
                yield name, stored * value // built
            if 0 < abs(built - value) <= 2 and value + stored - built > 0:
                yield name, value + stored - built
