"""A file being read, with what is worked out about it only once."""

from functools import cached_property
from pathlib import Path

from modinspect.formats.archive import Archive
from modinspect.formats.spans import Span
from modinspect.formats.unpickler import Unpickler


class Source:
    """`span` is for a file inside another, which shares that one's `unpickler`."""

    def __init__(
        self, path: Path, span: Span | None = None, unpickler: Unpickler | None = None
    ) -> None:
        self.path = path
        self.span = span or Span.of(path)
        self.unpickler = unpickler or Unpickler()

    @cached_property
    def archive(self) -> Archive:
        return Archive(self.span)
