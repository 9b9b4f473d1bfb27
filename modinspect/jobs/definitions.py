"""Whether a code target exists, as far as can be told without running anything."""

import os
import re
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from modinspect.errors import InspectError
from modinspect.settings.targets import Code, Stock

_DEFINITION = re.compile(r"^(class|def) ", re.MULTILINE)
# With these, a module has names that its text does not show.
_DYNAMIC = re.compile(r"import\s+\*|__getattr__|globals\(\)|vars\(\)|setattr\(|exec\(|sys\.modules")


def require_defined(code: Code) -> None:
    if isinstance(code, Stock):
        return
    path = Path(code.source) if code.source.endswith(".py") else _file_of(code.source)
    if path is None:
        return
    if not path.is_file():
        raise InspectError(f"{code.source}: no such file.")
    text, name = path.read_text("utf-8", "replace"), code.name.partition(".")[0]
    # Only a typo among a file's own definitions is certain. In a package it could be a module.
    is_plain = _DEFINITION.search(text) and not _DYNAMIC.search(text) and path.stem != "__init__"
    if is_plain and name not in re.findall(r"\w+", text):
        raise InspectError(f"{code.source} does not define {name}.")


def _file_of(module: str) -> Path | None:
    """The module's source file, or None if that cannot be told without importing it."""
    top, *inner = module.split(".")
    spec = PathFinder.find_spec(top, [os.getcwd(), *sys.path]) or find_spec(top)
    if spec is None and (find_spec("torch") is None or Path("src", top).exists()):
        return None  # an environment for --static alone need not have the project installed
    if spec is None:
        raise InspectError(f"There is no module named {top}.")
    for part in inner:
        places = list(spec.submodule_search_locations or ())
        if not places or (spec.origin and _is_dynamic(Path(spec.origin))):
            return None
        if (spec := PathFinder.find_spec(part, places)) is None:
            raise InspectError(f"There is no module named {module}.")
    return Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None


def _is_dynamic(package: Path) -> bool:
    return not package.is_file() or "sys.modules" in package.read_text("utf-8", "replace")
