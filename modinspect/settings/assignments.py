"""`NAME=LITERAL`, as `--init` and `--value` take it."""

import ast
from collections.abc import Iterable
from typing import Any

from modinspect.errors import InspectError

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_assignments(option: str, texts: Iterable[str]) -> dict[str, Any]:
    values = {}
    for text in texts:
        name, equals, literal = (part.strip() for part in text.partition("="))
        if not equals or not name.isidentifier():
            raise InspectError(f"{option} takes NAME=VALUE, such as size=8, but got {text!r}.")
        values[name] = _parse_literal(literal)
    return values


def _parse_literal(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        # The shell has eaten the quotes of act="relu".
        return text
