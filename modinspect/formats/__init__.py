"""Reads model files without torch, and runs nothing from them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from modinspect.errors import InspectError
from modinspect.formats import folders
from modinspect.formats.detect import format_of
from modinspect.formats.limits import BadFile
from modinspect.formats.readers import reader_of, traits_of
from modinspect.formats.source import Source
from modinspect.gc_control import collector_paused
from modinspect.report.inventory import Inventory

__all__ = [
    "components",
    "identify",
    "looks_like_model",
    "read_inventory",
    "traits_of",
    "weights_file",
]


def components(path: Path) -> list[Path]:
    """The models of a pipeline or a sentence-transformers folder. Any other path is its own."""
    with _reading(path):
        return folders.components(path) if path.is_dir() else [path]


def identify(path: Path) -> str:
    """The format's name. A folder with one model file and no config.json has that file's."""
    with _reading(path):
        if _is_hugging_face(path):
            return "huggingface"
        source = Source(weights_file(path))
        with source.blamed():
            return format_of(source)


def looks_like_model(path: Path) -> bool:
    """Whether a file or folder is worth inspecting though nobody named it."""
    try:
        return bool(folders.usual_files(path)) if path.is_dir() else folders.is_model_file(path)
    except OSError:
        return False


def weights_file(path: Path) -> Path:
    """The file itself or, of a folder, the file, index or `.metadata` that stands for it."""
    with _reading(path):
        if path.suffix == ".distcp" and path.is_file():
            raise BadFile("is one shard of a distributed checkpoint. Give its folder.")
        found = folders.weights_in(path) if path.is_dir() else path
        if found is None:
            raise BadFile("has a config.json and no weights. --fake builds the model from it.")
        return found


def read_inventory(path: Path, key: str | None = None) -> Inventory:
    from modinspect.formats.huggingface import with_declared_tie

    with _reading(path):
        source = Source(weights_file(path))
        with source.blamed():
            inventory: Inventory = reader_of(format_of(source)).read(source, key)
            file_bytes = source.unpickler.room
            names = _globals(source, path)
        inventory = with_declared_tie(inventory, source.path.parent)
        notes = inventory.notes
        if shard := folders.SHARD.search(source.path.name):
            notes += (f"This is one shard of {int(shard[1])}. Its folder is the whole model.",)
        return replace(
            inventory,
            format="huggingface" if _is_hugging_face(path) else inventory.format,
            file_bytes=file_bytes,
            pickle_globals=names,
            notes=notes,
        )


def pickle_globals(path: Path) -> tuple[str, ...]:
    """Every `module.name` that loading would import. Raises if that cannot be known."""
    with _reading(path):
        if path.is_dir() and folders.weights_in(path) is None:
            return ()
        source = Source(weights_file(path))
        with source.blamed():
            reader_of(format_of(source)).scan(source)
            return _globals(source, path)


def _globals(source: Source, path: Path) -> tuple[str, ...]:
    """A folder may also hold the same weights in another format, or an unfetched stub of them."""
    for file in folders.usual_files(path)[1:]:
        with suppress(InspectError):
            other = source.other(file)
            reader_of(format_of(other)).scan(other)
    if source.unpickler.embedded:
        reader_of("pickle").scan_embedded(source)
    return tuple(source.unpickler.globals)


def _is_hugging_face(path: Path) -> bool:
    return (path / "config.json").is_file() and not (path / ".metadata").is_file()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with collector_paused():
            yield
    except BadFile as error:
        raise InspectError(f"{path} {error}") from error
    except OSError as error:
        raise InspectError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
