"""From a scheduler's rate at each of its own steps to its shape, and to the rate over a run."""

import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from math import isfinite

from modinspect.facts.schedules import Shape

# The rate after so many steps of the scheduler. None if it cannot be had, and it may raise.
Course = Callable[[int], float | None]

_POINTS = 300
_EXACT = 1000  # so far, every position is looked at
_UNDERFLOW = 1e-30


def spread(last: int, count: int = _POINTS) -> set[int]:
    return {round(last * n / count) for n in range(count + 1)}


def rates_at(course: Course, positions: set[int]) -> tuple[dict[int, float], int | None]:
    """As far as there are any, and the position at which the scheduler raises, if it does."""
    rates: dict[int, float] = {}
    # A copy warns and prints as its scheduler would.
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        for position in sorted(positions):
            try:
                rate = course(position)
            except Exception:
                return rates, position
            if rate is None or not isfinite(rate):
                break
            rates[position] = rate
    return rates, None


def shape_of(course: Course, horizon: int, *, is_cyclic: bool) -> Shape | None:
    positions = {*range(min(horizon, _EXACT)), *spread(horizon, _EXACT)}
    rates, raises_at = rates_at(course, positions)
    if not rates:
        return None
    rates, raises_at = _refined(course, rates, raises_at)
    peak = max(rates.values())
    peak_at = next(at for at, rate in rates.items() if rate >= peak * (1 - 1e-9) or rate == peak)
    later = [(at, max(rate, 0.0)) for at, rate in rates.items() if at >= peak_at]
    ends_at = _bottom(later)
    if ends_at is not None and raises_at is None and ends_at > 0.6 * max(rates):
        ends_at = None  # one more stair may follow
    after = [(at, rate) for at, rate in later if ends_at and at > ends_at]
    low = min(rate for _, rate in later)
    high = next((at for at, rate in after if rate > (peak + low) / 2), None)
    jumps = high is not None and ends_at is not None and high <= 1.15 * ends_at + 1 and ends_at > 3
    restarts = is_cyclic or jumps
    return Shape(
        peak=peak,
        peak_at=peak_at,
        ends_at=ends_at,
        rebounds=high is not None and not restarts,
        restarts=restarts,
        raises_at=raises_at,
    )


def _refined(
    course: Course, rates: dict[int, float], raises_at: int | None
) -> tuple[dict[int, float], int | None]:
    """With every position just before the one that raises, and more of them around the peak."""
    positions, peak_at = list(rates), max(rates, key=rates.__getitem__)
    gap = positions[-1] - positions[max(0, len(positions) - 2)]
    near = {max(0, peak_at - gap + at) for at in spread(2 * gap)}
    more, _ = rates_at(course, {at for at in near if at < positions[-1]})
    if raises_at is not None:
        last, first = rates_at(course, {positions[-1] + at for at in spread(gap + 1)})
        more, raises_at = more | last, first or raises_at
    return dict(sorted((rates | more).items())), raises_at


def _bottom(rates: list[tuple[int, float]]) -> int | None:
    """The first position that is about as low as any, and from which the rate falls no further."""
    peak, low = rates[0][1], min(rate for _, rate in rates)
    if low > 0.6 * peak or any(0 < rate < _UNDERFLOW * peak for _, rate in rates[:-1]):
        return None
    found = None
    for at, rate in rates:
        if found and rate > found[1]:
            break
        if rate <= low + 1e-3 * (peak - low) and (not found or rate < found[1]):
            found = at, rate
    return found and found[0]
