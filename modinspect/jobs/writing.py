"""Writing a file whole or not at all, and never over what someone would miss."""

import os
import re
import signal
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from modinspect.errors import InspectError

_HEAD_BYTES = 1 << 20
_KEPT_NAMES = {
    "a model": r".*\.(pt2?|pth|ckpt|safetensors|bin|distcp|onnx|gguf)",
    "source code": r".*\.(pyi?|pyx|ipynb|sh|bash|sbatch|slurm|bat|ps1|c|cc|cpp|cu|h|hpp|js|ts|rs)"
    r"|makefile|dockerfile|(readme|license|changelog|contributing)(\.\w+)?",
    "a config": r".*\.(toml|ya?ml|cfg|ini|conf|gin|jsonnet|env|lock)|\.git\w+"
    r"|(.*[-_.])?config\.json|(requirements.*|constraints|vocab|merges|cmakelists)\.txt",
}
_SNAPSHOT = rb'"modinspect"\s*:\s*"snapshot"'
_OUR_JSON = (
    rb'(?s)\A(?=.*"schema"\s*:\s*\d).*"(models|changes)"\s*:|"name"\s*:\s*"modinspect"'
    rb'|\A\{"traceEvents":\[(\]|\{"ph":"M","name":"process_name","tid":0,)'
)
_OUR_SOURCE = b"# The graph of "
# These are matched with each run of blanks as one space, since text wraps to any width.
_OUR_MARKUP = (
    r"## modinspect (lint|run|diff) [*`]|## `.*\| Named \| Unique \| Buffers \| Bytes \|"
    r"|<!doctype html>.* · modinspect \w+</title>|<\?xml[^>]*> <testsuites name=\"modinspect\""
    r"|target,name,aliases,kind,|(//|digraph) .* newrank=true; graph \[fontname=\"Helvetica\""
)
# Text has no header, so it is known by a phrase that each command's report has.
_OUR_PHRASES = (
    r"parameters, counted under every name|`modinspect params` lists them\.",
    r" Forward type (params )?input → output ",
    r"(No findings|\d (error|warning|note)s?) in ([\d,]+ of )?[\d,]+ models?\.",
    r"\d models? (could not be checked|not checked at all)\.|: (error|warning|note)\[[a-z-]+\] ",
    r"^(Reached|Not reached) (training|validation|checkpoint)",
    r"(No differences|\d changes?) in structure[.,]| mode · \S+ · [ar]tol |Loss of A [▁-█✗]",
    r"\w: \S+ = (input|aten\.)|nodes? hidden by --filter",
    r"^[a-z-]+ \((error|warning|note)\) [A-Z`]|\bunused-parameter (error|warning) [A-Z]",
)
# What `timeout`, `docker stop`, a closed terminal and Slurm send. Ctrl-C raises by itself.
_ENDING_SIGNALS = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")


def refuse_to_destroy(path: Path, *, by_snapshot: bool = False) -> None:
    """A report may replace only an earlier report, and a snapshot also an earlier snapshot."""
    if _is_stream(path) or not path.is_file():
        return
    with _writing(path), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        file.seek(max(file.tell(), path.stat().st_size - _HEAD_BYTES))
        ends = head + file.read()  # a long report has its totals last
    if ends.strip() and (what := _worth_keeping(path, ends, by_snapshot)):
        raise InspectError(
            f"-o would overwrite {path}, which is {what}. Remove it, or choose another file."
        )


def _worth_keeping(path: Path, head: bytes, by_snapshot: bool) -> str | None:
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):  # as PowerShell's `>` writes
        head = head.decode("utf-16", "replace").encode()
    if head.startswith(_OUR_SOURCE):
        return None
    for what, names in _KEPT_NAMES.items():
        if any(re.fullmatch(names, each.name.lower()) for each in (path, path.resolve())):
            return what
    if b"\0" in head or head.startswith((b"\x80", b"version https://git-lfs")):
        return "a model or other data"
    if head.startswith(b"#!"):
        return "source code"
    if re.search(_SNAPSHOT, head):
        return None if by_snapshot else "a snapshot"
    if re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', head):
        return None if re.search(_OUR_JSON, head) else "JSON that is no report"
    return None if _is_report(head.decode("utf-8-sig", "replace")) else "no report of ours"


def _is_report(text: str) -> bool:
    """Notes that quote a report are none: they have a heading above it, or a fence around it."""
    words = " ".join(text.split())
    if re.match(_OUR_MARKUP, words):
        return True
    is_notes = words.startswith(("#", "<")) or re.search("(?m)^```", text)
    return not is_notes and any(re.search(phrase, words) for phrase in _OUR_PHRASES)


def write_atomically(path: Path, text: str) -> None:
    """Leave either the old file or the whole new one, whatever interrupts."""
    data = text.encode(errors="backslashreplace")
    if _is_stream(path):
        with _writing(path), path.open("ab") as stream:
            stream.write(data)
        return
    with draft_for(path) as draft, whole_file(path, draft) as file:
        file.write(data)


def _is_stream(path: Path) -> bool:
    """A pipe or a device cannot be replaced, and /dev/stderr may lead to somebody's log."""
    is_descriptor = str(path).startswith(("/dev/fd/", "/dev/std", "/proc/self/fd/"))
    return is_descriptor or (os.path.exists(path) and not path.is_file())


@contextmanager
def draft_for(path: Path) -> Iterator[Path]:
    """A hidden name beside `path`. What has it is removed when the block or the process ends."""
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".{final.name[:100]}.{os.getpid()}.tmp")

    def remove() -> None:
        with suppress(OSError):
            draft.unlink()

    def end(number: int, frame: object) -> None:
        remove()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    known = (getattr(signal, name) for name in _ENDING_SIGNALS if hasattr(signal, name))
    fatal = [number for number in known if is_main and signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, end)
        yield draft
    finally:
        remove()
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def whole_file(path: Path, draft: Path) -> Iterator[BinaryIO]:
    """What is written takes the place of `path` at the end, with the old file's mode."""
    final = Path(os.path.realpath(path))
    with _writing(path):
        old = final.stat() if final.exists() else None
        if old and not os.access(final, os.W_OK):
            raise InspectError(f"Cannot write {path}: it is read-only.")
        mode = stat.S_IMODE(old.st_mode) if old else 0o666
        unnamed = _unnamed_file(final.parent, mode)
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)
        with open(os.open(draft, flags, mode) if unnamed is None else unnamed, "wb") as file:
            yield file
            file.flush()
            if old:  # a crash of the machine must not cost both the old file and the new one
                os.fsync(file.fileno())
            if unnamed is not None:
                os.link(f"/proc/self/fd/{unnamed}", draft, src_dir_fd=unnamed)
        if old:
            with suppress(OSError, AttributeError):  # only root may give a file away
                os.chown(draft, old.st_uid, old.st_gid)
            draft.chmod(mode)
        draft.replace(final)


def _unnamed_file(folder: Path, mode: int) -> int | None:
    """On Linux's local disks, a file that not even SIGKILL can leave behind."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
    return None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InspectError(f"Cannot write {path}: {error.strerror}.") from error
