"""`NAME=LITERAL`, as `--init` and `--value` take it. A dotted name is a field of an argument."""

import ast
import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from modinspect.errors import InspectError

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_assignments(option: str, texts: Iterable[str]) -> dict[str, Any]:
    values = {}
    for text in texts:
        name, equals, literal = (part.strip() for part in text.partition("="))
        if not equals or not all(part.isidentifier() for part in name.split(".")):
            raise InspectError(f"{option} takes NAME=VALUE, such as size=8, but got {text!r}.")
        values[name] = _parse_literal(literal)
    return values


def as_options(option: str, values: Mapping[str, Any]) -> str:
    """The command-line text that gives these values back."""
    import shlex

    def literal(value: Any) -> str:
        return value if isinstance(value, str) and _parse_literal(value) == value else repr(value)

    return " ".join(f"{option} {shlex.quote(f'{n}={literal(v)}')}" for n, v in values.items())


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a": {"b": 1}}` for `{"a.b": 1}`. A field goes into a dict that is given too."""
    tree = {name: value for name, value in values.items() if "." not in name}
    for outer in dict.fromkeys(name.partition(".")[0] for name in values if "." in name):
        whole, start = tree.get(outer, {}), f"{outer}."
        if not isinstance(whole, dict):
            raise InspectError(f"{outer} is given both as a whole and field by field.")
        fields = {n.removeprefix(start): v for n, v in values.items() if n.startswith(start)}
        tree[outer] = nested(whole | fields)
    return tree


def check_names(names: Iterable[str], known: Collection[str], owner: str) -> None:
    for name in names:
        if name not in known:
            raise InspectError(f"--init: {owner} has no setting {name}.{suggestion(name, known)}")


def suggestion(typed: str, known: Iterable[str], most: int = 1) -> str:
    """A sentence to add to an error, if a known name is close."""
    close = difflib.get_close_matches(typed, list(known), n=most)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def assign_fields(settings: Any, values: Mapping[str, Any]) -> None:
    """Set attributes that exist, by their dotted names."""
    for name, value in nested(values).items():
        if not hasattr(settings, name):
            check_names([name], dir(settings), type(settings).__name__)
        held = getattr(settings, name)
        if isinstance(value, dict) and isinstance(held, dict):
            held.update(value)
        elif isinstance(value, dict) and hasattr(held, "__dict__"):
            assign_fields(held, value)
        else:
            setattr(settings, name, value)


def _parse_literal(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        # The shell has eaten the quotes of act="relu".
        return text
