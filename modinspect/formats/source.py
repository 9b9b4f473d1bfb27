"""A file being read, with what is worked out about it only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PureWindowsPath

from modinspect.errors import InspectError
from modinspect.formats.archive import Archive
from modinspect.formats.limits import BadFile
from modinspect.formats.spans import Span
from modinspect.formats.unpickler import Unpickler


class Source:
    """All the files of a model share one `unpickler`, and so one budget and one list of globals."""

    def __init__(
        self, path: Path, span: Span | None = None, unpickler: Unpickler | None = None
    ) -> None:
        if span is None and path.exists() and not path.is_file():
            raise BadFile("is a pipe or a device. Save it as a file first.")
        if span is None and path.is_symlink() and not path.exists():
            raise InspectError(f"{path} is a link to {path.readlink()}, which is missing.")
        self.path = path
        self.place: object = path  # as errors name it
        self.span = span or Span.of(path)
        self.unpickler = unpickler or Unpickler()
        if span is None:
            self.unpickler.room += self.span.size
            self.unpickler.files.append(path)

    def inner(self, span: Span) -> "Source":
        return Source(self.path, span.plain(), self.unpickler)

    def other(self, path: Path) -> "Source":
        """Another file of the same model."""
        return Source(path, None, self.unpickler)

    def member(self, name: str) -> "Source":
        """A file that this one names. Symbolic links may lead anywhere, as in a hub's cache."""
        relative = PureWindowsPath(name)  # takes either slash
        if relative.anchor or ".." in relative.parts or "\0" in name:
            raise BadFile(f"names the shard {name}, which is outside its folder.")
        path = self.path.parent / name
        if not path.is_file():
            raise BadFile(f"needs the shard {name}, which is missing from {self.path.parent}.")
        return self.other(path)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put this file's name on what goes wrong inside."""
        try:
            yield
        except BadFile as error:
            raise InspectError(f"{self.place} {error}") from error

    @cached_property
    def archive(self) -> Archive:
        return Archive(self.span)
