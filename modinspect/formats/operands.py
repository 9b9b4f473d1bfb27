"""The unpickler's operands: reading those that follow an opcode, and moving those on the stack."""

from typing import Any

from modinspect.formats import limits
from modinspect.formats.inert import Blob, Key, Object
from modinspect.formats.limits import damaged, truncated
from modinspect.formats.spans import Span

LONG_STRING = 1 << 16
ESCAPED = "backslashreplace"  # no output could hold a lone surrogate
UNFRAMED = (1 << 62) - 1
_MAX_LINE = 50 * limits.MB
_MARGIN = LONG_STRING + 1024  # more than any opcode but a long string or a line
_FIRST_WINDOW, _LARGEST_WINDOW = 1 << 18, 1 << 22

# opcode -> (bytes that give the length, what follows)
COUNTED = {
    0x8C: (1, "text"), 0x58: (4, "text"), 0x8D: (8, "text"),
    0x55: (1, "old text"), 0x54: (4, "old text"),
    0x43: (1, "bytes"), 0x42: (4, "bytes"), 0x8E: (8, "bytes"), 0x96: (8, "bytes"),
    0x8A: (1, "int"), 0x8B: (4, "int"),
}  # fmt: skip


class Window:
    """The part of a pickle that is in memory. Positions count from the start of `data`.

    A memory map would be simpler, but kills the process if the file shrinks while it is read.
    """

    def __init__(self, span: Span, start: int) -> None:
        self.span, self.start = span, start
        self.data = b""
        self.frame_end = UNFRAMED  # in the span
        self._size = _FIRST_WINDOW

    def advance(self, at: int) -> tuple[int, int]:
        """The position `at`, with a whole opcode in memory after it; and when to call again."""
        self.leave_frame(at)
        if at + _MARGIN >= len(self.data) and self.start + len(self.data) < self.span.size:
            kept, self.start, at = self.data[at:], self.start + at, 0
            self.data = kept + self._read(len(kept), self._size)
            self._size = min(2 * self._size, _LARGEST_WINDOW)
        more = self.start + len(self.data) < self.span.size
        return at, min(self.frame_end - self.start, len(self.data) - _MARGIN if more else UNFRAMED)

    def enter_frame(self, at: int) -> int:
        size = int.from_bytes(self.data[at : at + 8], "little")
        self.frame_end = self.start + at + 8 + size
        if self.frame_end > self.span.size:
            raise truncated("a frame of its pickle runs past the end")
        return at + 8

    def leave_frame(self, at: int) -> None:
        """Python skips what is left of a frame, so it would go on to other opcodes than these."""
        if self.start + at > self.frame_end:
            raise damaged("an opcode of its pickle crosses the end of a frame")
        if self.start + at == self.frame_end:
            self.frame_end = UNFRAMED

    def counted(self, op: int, at: int) -> tuple[Any, int]:
        """A value that follows its length, and where it ends."""
        data, (width, kind) = self.data, COUNTED[op]
        start = at + width
        end = start + int.from_bytes(data[at:start], "little")
        if self.start + end > self.span.size:
            raise truncated("a string in its pickle runs past the end")
        if end - start >= LONG_STRING:
            return Blob(self.span.part(self.start + start, end - start), kind == "text"), end
        if kind == "text":
            return data[start:end].decode("utf-8", ESCAPED), end
        if kind == "int":
            return int.from_bytes(data[start:end], "little", signed=True), end
        return data[start:end] if kind == "bytes" else old_text(data[start:end]), end

    def line(self, at: int) -> tuple[bytes, int]:
        if (end := self.data.find(b"\n", at)) >= 0:
            return self.data[at:end], end + 1
        size = 256
        while (end := (text := self._read(at, size)).find(b"\n")) < 0:
            if len(text) < size or size == _MAX_LINE:
                raise ValueError
            size = min(4 * size, _MAX_LINE)
        return text[:end], at + end + 1

    def _read(self, at: int, size: int) -> bytes:
        start = self.start + at
        return self.span.part(start, min(size, self.span.size - start)).read()


def old_text(data: bytes) -> str | bytes:
    """Python 2 had one type for text and bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def pop_to_mark(stack: list[Any], marks: list[int]) -> list[Any]:
    mark = marks.pop()
    items = stack[mark:]
    del stack[mark:]
    return items


def safe_key(key: Any) -> Any:
    plain = type(key) is str or (type(key) is int and -(1 << 60) < key < 1 << 60)
    return key if plain else Key(key)


def set_items(target: Any, items: list[Any]) -> None:
    if type(target) is Object:
        target.items = target.items or {}
        target = target.items
    keys = [key if type(key) is str else safe_key(key) for key in items[::2]]
    target.update(zip(keys, items[1::2], strict=True))


def extend(target: Any, items: list[Any]) -> None:
    if type(target) is Object:
        target.elements = target.elements or []
        target = target.elements
    target.extend(items)
