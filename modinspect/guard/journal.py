"""The record on disk of each path that a script has touched. It outlives a kill.

All runs in one folder on one host share it, as the ranks of a job share their files.
"""

import hashlib
import os
import socket
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec import Struct, convert, to_builtins
from msgspec.structs import replace

from modinspect.guard.plan import Lines, Notes
from modinspect.launchers import given_rank
from modinspect.paths import WORK_FOLDER

# An inode, a size and a time. It changes with any write, and not with a new link or a reboot.
Signature = tuple[int, int, int]
FOLDER: Signature = (0, 0, 0)


class Original(Struct, frozen=True, kw_only=True):
    """What was at a path before the script touched it."""

    signature: Signature
    mode: int
    owner: tuple[int, int]
    times: tuple[int, int]
    stash: str | None = None  # a link to the file, or a copy of it
    listing: str | None = None  # of a folder: a hash of its names


class Kept(Struct, frozen=True, kw_only=True, tag=True):
    path: str
    member: str
    original: Original | None


class Changing(Struct, frozen=True, kw_only=True, tag=True):
    """A change is about to happen. Until it is `Settled`, the path's state is the script's."""

    path: str
    member: str
    process: int
    thread: int
    before: Signature | None
    opens: bool  # the script goes on to write through a descriptor
    late: bool
    source: str | None = None  # what is renamed to it


class Settled(Struct, frozen=True, kw_only=True, tag=True):
    path: str
    member: str
    signature: Signature | None


class Undone(Struct, frozen=True, kw_only=True, tag=True):
    path: str


Record = Kept | Changing | Settled | Undone


@dataclass(slots=True)
class Entry:
    path: str
    original: Original | None
    members: set[str]
    signature: Signature | None  # as the script left it
    last: Changing | None = None
    pending: dict[str, Changing] = field(default_factory=dict)  # by member
    first_name: str | None = None  # where it was written, before any rename
    superseded: tuple[Original, ...] = ()  # older contents, which another process has replaced


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def signature_of(status: os.stat_result | None) -> Signature | None:
    if status is None:
        return None
    is_folder = stat.S_ISDIR(status.st_mode)
    return FOLDER if is_folder else (status.st_ino, status.st_size, status.st_mtime_ns)


def listing_of(folder: str) -> str | None:
    try:
        names = sorted(name for name in os.listdir(folder) if name != WORK_FOLDER)
    except OSError:
        return None
    return hashlib.sha256(os.fsencode("/".join(names))).hexdigest()[:16]


def original_of(path: str, status: os.stat_result, stash: str | None = None) -> Original:
    return Original(
        signature=signature_of(status) or FOLDER,
        mode=status.st_mode,
        owner=(status.st_uid, status.st_gid),
        times=(status.st_atime_ns, status.st_mtime_ns),
        stash=stash,
        listing=listing_of(path) if stat.S_ISDIR(status.st_mode) else None,
    )


def state_folder(root: str) -> Path:
    """A place for one project, outside it."""
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    digest = hashlib.sha256(os.fsencode(root)).hexdigest()[:8]
    return Path(os.path.realpath(home), "modinspect", f"{os.path.basename(root)[:40]}-{digest}")


def work_folder(root: str) -> Path:
    """Beside the files if it can be, so that it lasts as long as they do, as in a container."""
    return (Path(root) if os.access(root, os.W_OK) else state_folder(root)) / WORK_FOLDER


def own_journal(root: str) -> str:
    return str(work_folder(root) / f"journal-{socket.gethostname()}")


def new_member() -> str:
    """The ranks of one job have names that begin alike."""
    names = "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID"
    is_rank = given_rank() is not None
    job = repr([os.environ.get(name) for name in names]) if is_rank else uuid.uuid4().hex
    return f"{hashlib.sha256(job.encode()).hexdigest()[:8]}-{uuid.uuid4().hex[:8]}"


def job_of(member: str) -> str:
    return member.partition("-")[0]


class Journal:
    """Read and write it only while it is `locked`."""

    def __init__(self, root: str, folder: str) -> None:
        self.root, self.folder = root, folder
        self.entries: dict[str, Entry] = {}
        self.pending: dict[str, Entry] = {}
        self.linked: set[Signature] = set()  # the originals, under whatever name they now have
        self._lines: Lines | None = None
        self._notes: dict[str, Notes] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        # A new object each time, since threads and forked processes must not share one.
        with FileLock(os.path.join(self.folder, "lock")).acquire(poll_interval=0.002):
            self.refresh()
            yield

    def refresh(self) -> None:
        self._lines = self._lines or Lines(os.path.join(self.folder, "records"))
        for record in self._lines.news():
            self._apply(self._with_paths(convert(record, Record), whole=True))

    def add(self, *records: Record, durably: bool = False) -> None:
        assert self._lines is not None
        stored = (to_builtins(self._with_paths(record, whole=False)) for record in records)
        self._lines.add(*stored, durably=durably)
        self.refresh()

    def notes(self, member: str) -> Notes:
        if member not in self._notes:
            self._notes[member] = Notes(self.folder, member)
        return self._notes[member].refreshed()

    def life(self, member: str) -> FileLock:
        """Held while a member runs. The system lets go of it when the process dies."""
        return FileLock(os.path.join(self.folder, f"{member}.alive"), thread_local=False)

    def members(self) -> list[str]:
        return [path.stem for path in Path(self.folder).glob("*.notes")]

    def living(self, but: str | None = None) -> set[str]:
        def is_alive(member: str) -> bool:
            with suppress(Timeout), self.life(member).acquire(timeout=0):
                return False
            return True

        return {member for member in self.members() if member != but and is_alive(member)}

    def close(self) -> None:
        for lines in filter(None, (self._lines, *(notes.lines for notes in self._notes.values()))):
            lines.close()
        self._lines, self._notes = None, {}

    def _with_paths(self, record: Record, *, whole: bool) -> Record:
        """Paths are stored from the root, since a project may move before it is put right."""

        def turned(path: str) -> str:
            if whole:
                return os.path.join(self.root, path)
            return path.removeprefix(os.path.join(self.root, ""))

        if isinstance(record, Kept) and record.original and record.original.stash:
            stash = turned(record.original.stash)
            record = replace(record, original=replace(record.original, stash=stash))
        return replace(record, path=turned(record.path))

    def _apply(self, record: Record) -> None:
        path, entry = record.path, self.entries.get(record.path)
        match record:
            case Kept(original=original) if entry and original and entry.original == original:
                entry.members.add(record.member)
            case Kept(original=original):
                now = original.signature if original else None
                new = self.entries[path] = Entry(path, original, {record.member}, now)
                if entry is not None:
                    older = [entry.original] if entry.original and entry.original.stash else []
                    new.superseded = (*entry.superseded, *older)
                    new.members |= entry.members
                if original and original.stash:
                    self.linked.add(original.signature)
                self.pending.pop(path, None)
            case Changing(source=source) if entry:
                entry.last = entry.pending[record.member] = record
                entry.members.add(record.member)
                if source is not None:
                    moved = self.entries.get(source)
                    entry.first_name = (moved and moved.first_name) or source
                self.pending[path] = entry
            case Settled() if entry:
                entry.signature = record.signature
                entry.pending.pop(record.member, None)
                if not entry.pending:
                    self.pending.pop(path, None)
            case Undone():
                self.entries.pop(path, None)
                self.pending.pop(path, None)
