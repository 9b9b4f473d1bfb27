"""The unpickler's operands: reading those that follow an opcode, and moving those on the stack."""

from typing import Any

from modinspect.formats import limits
from modinspect.formats.inert import Blob, Key, Object
from modinspect.formats.limits import truncated
from modinspect.formats.spans import Bytes

LONG_STRING = 1 << 16
ESCAPED = "backslashreplace"  # no output could hold a lone surrogate
_MAX_LINE = 50 * limits.MB

# opcode -> (bytes that give the length, what follows)
COUNTED = {
    0x8C: (1, "text"), 0x58: (4, "text"), 0x8D: (8, "text"),
    0x55: (1, "old text"), 0x54: (4, "old text"),
    0x43: (1, "bytes"), 0x42: (4, "bytes"), 0x8E: (8, "bytes"), 0x96: (8, "bytes"),
    0x8A: (1, "int"), 0x8B: (4, "int"),
}  # fmt: skip


def push_counted(op: int, data: Bytes, at: int, stack: list[Any]) -> int:
    width, kind = COUNTED[op]
    start = at + width
    end = start + int.from_bytes(data[at:start], "little")
    if end > len(data):
        raise truncated("a string in its pickle runs past the end")
    if end - start >= LONG_STRING:
        stack.append(Blob(data, start, end, kind == "text"))
    elif kind == "text":
        stack.append(data[start:end].decode("utf-8", ESCAPED))
    elif kind == "int":
        stack.append(int.from_bytes(data[start:end], "little", signed=True))
    else:
        stack.append(data[start:end] if kind == "bytes" else old_text(data[start:end]))
    return end


def old_text(data: bytes) -> str | bytes:
    """Python 2 had one type for text and bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def read_line(data: Bytes, at: int) -> tuple[bytes, int]:
    end = data.find(b"\n", at, at + _MAX_LINE)
    if end < 0:
        raise ValueError
    return data[at:end], end + 1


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
