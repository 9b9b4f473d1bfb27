"""Writing results, and naming files in them."""

import os
from pathlib import Path

from modinspect.errors import InspectError


def write_atomically(path: Path, text: str) -> None:
    """Leave either the old file or the whole new one, whatever interrupts."""
    try:
        # A pipe or a device cannot be replaced, and /dev/stderr may lead to somebody's log.
        is_descriptor = str(path).startswith(("/dev/fd/", "/dev/std", "/proc/self/fd/"))
        if is_descriptor or (path.exists() and not path.is_file()):
            with path.open("a", encoding="utf-8", errors="backslashreplace") as stream:
                stream.write(text)
            return
        final = path.resolve()
        draft = final.with_name(f".{final.name}.{os.getpid()}.tmp")
        try:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InspectError(f"Cannot write {path}: {error.strerror}.") from error
