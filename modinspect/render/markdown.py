"""GitHub-flavoured Markdown in which a model's text stays text."""

import re
from collections.abc import Iterable, Sequence

from modinspect.render.view import Cell, Names, Table
from modinspect.text import printable

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&#$@!:]")


def text(words: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(words))


def code(name: str) -> str:
    """A name in a code span, or where a span in a table cannot hold it, as escaped text."""
    name = printable(name)
    return text(name) if not name.strip() or "`" in name or "|" in name else f"`{name}`"


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], left: int) -> str:
    """The first `left` columns are text, and the others numbers."""
    rule = ["---"] * left + ["---:"] * (len(titles) - left)
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, rule, *rows))


def drawn(view: Table, *titles: str) -> str:
    """The view's first column, and those with these titles."""
    if not view.rows:
        return ""
    columns = [next(iter(view.rows[0])), *titles]
    rows = ([_cell(row[column]) for column in columns] for row in view.rows)
    return table([view.title, *titles], rows, len(columns) - sum(map(view.numeric, titles)))


def _cell(cell: Cell) -> str:
    if cell is None or isinstance(cell, str):
        return text(cell or "")
    return ", ".join(map(code, cell.names)) if isinstance(cell, Names) else text(cell.text)


def joined(blocks: Iterable[str]) -> str:
    return "\n".join(block + "\n" for block in blocks if block)
