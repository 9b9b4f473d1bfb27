"""Numbers as people read them. What is not known is `?`."""

import re
from collections.abc import Sequence
from math import inf

from modinspect.report.tensors import Stats
from modinspect.text import scaled, size_text

STATS = ("min", "max", "mean", "std", "zeros", "NaN", "inf")

_EIGHTHS = " ▏▎▍▌▋▊▉"


def count(number: int | None) -> str:
    return "?" if number is None else f"{number:,}"


def size_range(sizes: Sequence[int]) -> str:
    least, most = size_text(min(sizes, default=None)), size_text(max(sizes, default=None))
    return least if least == most else f"{least} to {most}"


def rough(number: int) -> str:
    return scaled(number, ("", " k", " M", " G", " T", " P", " E"))


def seconds(duration: float) -> str:
    return scaled(round(duration * 1e6), (" µs", " ms", " s"))


def precise(number: float) -> str:
    return f"{number:.4g}"


def stats(of: Stats | None) -> list[str]:
    """One cell for each title in `STATS`."""
    if of is None:
        return [""] * len(STATS)
    spread = ["–" if x is None else precise(x) for x in (of.min, of.max, of.mean, of.std)]
    return spread + [f"{number:,}" for number in (of.zeros, of.nan, of.inf)]


def brief(number: float | None) -> str:
    """Two significant digits where six characters hold them, and otherwise one."""
    if number is None:
        return "–"
    if not number or 9.95 <= abs(number) < 99_999:
        return f"{number + 0:.0f}"
    if 0.00995 <= abs(number) < 9.95:
        return f"{number:#.2g}"
    long, short = (re.sub(r"e\+?(-?)0*", r"e\1", f"{number:.{digits}e}") for digits in (1, 0))
    return long if len(long) <= 6 else short


def percent(part: float) -> str:
    """A share of 1, which never rounds to 0% or to 100%."""
    return "<1%" if 0 < part < 0.01 else ">99%" if 0.99 < part < 1 else f"{part:.0%}"


def factor(ratio: float) -> str:
    """`×3.4`, or `÷120` for less than one."""
    size = max(ratio, 1 / ratio) if ratio else inf
    text = f"{size:.0e}".replace("e+0", "e").replace("+", "") if size >= 999.5 else brief(size)
    return ("×" if ratio >= 0.95 else "÷") + text


def share(part: float, whole: float) -> str:
    if not whole:
        return ""
    return "<0.1%" if 0 < part / whole < 0.001 else f"{part / whole:.1%}"


def bar(part: float, whole: float, width: int = 8) -> str:
    full, rest = divmod(round(min(part / whole, 1) * width * 8) if whole else 0, 8)
    return ("█" * full + _EIGHTHS[rest]).rstrip()
