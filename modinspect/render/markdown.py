"""GitHub-flavoured Markdown in which a model's text stays text."""

import re
from collections.abc import Iterable, Sequence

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
