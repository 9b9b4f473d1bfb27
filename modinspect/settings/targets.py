"""What a TARGET names: a file or folder, code, or a model on the Hugging Face Hub."""

import re
from pathlib import Path

from msgspec import Struct

from modinspect.errors import InspectError

_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.\w+)*")


class Code(Struct, frozen=True):
    """`path/to/file.py:name` or `package.module:name`."""

    source: str
    name: str


class Hub(Struct, frozen=True):
    """`hf:org/name`."""

    repo: str


def parse_target(text: str) -> Path | Code | Hub:
    path = Path(text).expanduser()
    if path.suffix == ".py" and path.is_file():
        raise InspectError(
            f"{text} is Python source. Say which module, class or function in it: {text}:NAME"
        )
    if text and path.exists():
        return path
    if text.startswith("hf:"):
        return Hub(text.removeprefix("hf:").strip("/"))
    source, colon, name = text.rpartition(":")
    source = source.removesuffix(":")  # pytest's file.py::name
    name = name.removesuffix("()")
    if colon and _DOTTED_NAME.fullmatch(name):
        if source.endswith(".py"):
            return Code(str(Path(source).expanduser()), name)
        if _DOTTED_NAME.fullmatch(source):
            return Code(source, name)
    if colon:
        raise InspectError(
            f"{text} is not a file, and not code in the form file.py:name or package.module:name."
        )
    raise InspectError(f"{text}: no such file or folder.")
