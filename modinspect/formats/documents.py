"""The JSON in model files, decoded into records."""

from typing import TypeVar

import msgspec

from modinspect.formats.limits import MAX_HEADER_BYTES, damaged, too_large
from modinspect.formats.spans import Span

T = TypeVar("T")


def read_text(span: Span, what: str) -> bytes:
    if span.size > MAX_HEADER_BYTES:
        raise too_large(f"bytes of {what}", MAX_HEADER_BYTES)
    return span.read().removeprefix(b"\xef\xbb\xbf")


def decode(text: bytes | msgspec.Raw, record: type[T], what: str) -> T:
    """What `record` does not ask for is skipped, and takes no memory."""
    try:
        return msgspec.json.decode(text, type=record)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise damaged(f"its {what} cannot be read ({str(error)[:200]})") from error
