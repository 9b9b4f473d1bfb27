"""Phrases for notes and errors, and text from a model made unable to steer a terminal."""

import re
from collections.abc import Sequence
from itertools import pairwise, starmap


def some(names: Sequence[str], shown: int = 5) -> str:
    """`a, b, c, d, e and 7 more`."""
    text = ", ".join(names[:shown])
    return f"{text} and {len(names) - shown:,} more" if len(names) > shown else text


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {some([str(rank) for rank in ranks])}"


def at_place(place: tuple[str, int] | None) -> str:
    """` at train.py:12`, or nothing."""
    return " at {}:{}".format(*place) if place else ""


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shape_text(sizes: Sequence[int | None] | None) -> str:
    """`2×3`, or `scalar`. What is not known is `?`."""
    if sizes is None:
        return "?"
    return "×".join(["?" if size is None else str(size) for size in sizes]) or "scalar"


def size_text(nbytes: int | None) -> str:
    return "?" if nbytes is None else scaled(nbytes, (" B", " kB", " MB", " GB", " TB", " PB"))


def scaled(number: int, units: Sequence[str]) -> str:
    """Three significant digits, in steps of a thousand."""
    if number < 1000:
        return f"{number}{units[0]}"
    value, step = number / 1000, 1
    while value >= 999.5 and step < len(units) - 1:
        value, step = value / 1000, step + 1
    return f"{value:,.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}{units[step]}"


def figure(number: float) -> str:
    """Three significant digits: `2.31`, `3e-4`, `5.12e6`."""
    if number != number:
        return "NaN"
    if 0 < abs(number) < 0.001:
        return re.sub(r"\.?0*e-0*", "e-", f"{number:.2e}")
    return (
        f"{number:,.0f}" if 999.5 <= abs(number) < 1e5 else re.sub(r"e\+0*", "e", f"{number:.3g}")
    )


def printable(text: str) -> str:
    """One line, with control and invisible characters spelled out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(starmap(_visible, pairwise(f" {text}")))


def _visible(before: str, character: str) -> str:
    # Persian, Indic scripts and emoji need their joiners. After an ASCII letter, one only hides.
    joins = character in "\u200c\u200d" and not before.isascii() and before.isprintable()
    return character if joins or character.isprintable() else ascii(character)[1:-1]


def printable_lines(text: str) -> list[str]:
    return [printable(line) for line in text.split("\n")]
