"""A table as the terminal, Markdown and the page all get it: filled in, but not laid out.

Its text is raw. Each format escapes it where it draws it.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Struct

from modinspect.render import numbers

# Each is a CSS class. Only what was checked, and found in order, is "clean".
Tone = Literal["error", "warning", "note", "clean", ""]


class Number(Struct, frozen=True, omit_defaults=True, gc=False):
    """It stands flush right, and the page sorts by its `value`."""

    text: str
    value: float | None
    share: str = ""


class Names(Struct, frozen=True, omit_defaults=True, gc=False):
    names: Sequence[str]
    in_tree: bool = False  # on the page, each leads to its place
    sign: str = "="  # in a terminal, it stands before all but the first


class Tag(Struct, frozen=True, gc=False):
    text: str
    tone: Tone = ""


Cell = str | Number | Names | Tag | None
Row = dict[str, Cell]  # by the titles of the columns
Caption = dict[str, Literal["bold", "dim"] | None]  # sentences, and the weight of each


class Table(Struct, frozen=True):
    """Where there is no room for a title above the table, it heads the first column."""

    title: str
    rows: Sequence[Row]
    caption: Caption = {}

    def numeric(self, column: str) -> bool:
        return any(isinstance(row[column], Number) for row in self.rows)


def number(value: float | None, spell: Callable[[Any], str] = numbers.count) -> Number | None:
    return None if value is None else Number(spell(value), value)
