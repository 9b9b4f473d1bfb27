"""Phrases for notes and errors."""

from collections.abc import Sequence


def some(names: Sequence[str], shown: int = 5) -> str:
    """`a, b, c, d, e and 7 more`."""
    text = ", ".join(names[:shown])
    return f"{text} and {len(names) - shown:,} more" if len(names) > shown else text
