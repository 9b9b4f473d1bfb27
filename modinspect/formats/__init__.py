"""Reads model files without torch, and runs nothing from them.

A format is a module with `read(source, key) -> Inventory` and, if it holds pickles,
`scan(source)`, which passes every one of them to `source.unpickler`.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

from msgspec.structs import replace

from modinspect.errors import InspectError
from modinspect.formats.detect import format_of
from modinspect.formats.limits import BadFile
from modinspect.formats.source import Source
from modinspect.report.inventory import Inventory

_READERS = {"torch-zip": "torch_zip"}


def identify(path: Path) -> str:
    with _reading(path):
        return format_of(Source(path))


def looks_like_model(path: Path) -> bool:
    try:
        return identify(path) not in ("pickle", "sharded")
    except InspectError:
        return False


def read_inventory(path: Path, key: str | None = None) -> Inventory:
    with _reading(path):
        source = Source(path)
        inventory = _reader(source).read(source, key)
        return replace(
            inventory, file_bytes=source.span.size, pickle_globals=tuple(source.unpickler.globals)
        )


def pickle_globals(path: Path) -> tuple[str, ...]:
    """Every `module.name` that loading would import. Raises if that cannot be known."""
    with _reading(path):
        source = Source(path)
        _reader(source).scan(source)
        return tuple(source.unpickler.globals)


def _reader(source: Source) -> ModuleType:
    return import_module(f"{__name__}.{_READERS[format_of(source)]}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    except BadFile as error:
        raise InspectError(f"{path} {error}") from error
    except OSError as error:
        raise InspectError(f"Cannot read {path}: {error.strerror}.") from error
    finally:
        if collecting:
            gc.enable()
