"""Numbers and shapes as people read them. What is not known is `?`."""

from collections.abc import Sequence

from modinspect.report.tensors import Stats

STATS = ("min", "max", "mean", "std", "zeros", "NaN", "inf")

_EIGHTHS = " ▏▎▍▌▋▊▉"


def count(number: int | None) -> str:
    return "?" if number is None else f"{number:,}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: int | None) -> str:
    return "?" if nbytes is None else _scaled(nbytes, (" B", " kB", " MB", " GB", " TB", " PB"))


def size_range(sizes: Sequence[int]) -> str:
    least, most = size(min(sizes, default=None)), size(max(sizes, default=None))
    return least if least == most else f"{least} to {most}"


def flops(number: int) -> str:
    return _scaled(number, ("", " k", " M", " G", " T", " P", " E"))


def seconds(duration: float) -> str:
    return _scaled(round(duration * 1e6), (" µs", " ms", " s"))


def shape(sizes: Sequence[int | None] | None) -> str:
    if sizes is None:
        return "?"
    return "×".join(["?" if size is None else str(size) for size in sizes]) or "scalar"


def stats(of: Stats | None) -> list[str]:
    """One cell for each title in `STATS`."""
    if of is None:
        return [""] * len(STATS)
    spread = ["–" if x is None else f"{x:.4g}" for x in (of.min, of.max, of.mean, of.std)]
    return spread + [f"{number:,}" for number in (of.zeros, of.nan, of.inf)]


def share(part: float, whole: float) -> str:
    if not whole:
        return ""
    return "<0.1%" if 0 < part / whole < 0.001 else f"{part / whole:.1%}"


def bar(part: float, whole: float, width: int = 8) -> str:
    full, rest = divmod(round(min(part / whole, 1) * width * 8) if whole else 0, 8)
    return ("█" * full + _EIGHTHS[rest]).rstrip()


def _scaled(number: int, units: Sequence[str]) -> str:
    """Three significant digits, in steps of a thousand."""
    if number < 1000:
        return f"{number}{units[0]}"
    value, step = number / 1000, 1
    while value >= 999.5 and step < len(units) - 1:
        value, step = value / 1000, step + 1
    return f"{value:,.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}{units[step]}"
