"""One run's part in the journal: from putting right an unfinished run, to undoing its own."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from msgspec.structs import replace

from modinspect import paths
from modinspect.errors import InspectError
from modinspect.guard.journal import Journal, Undone, job_of, original_of, work_folder
from modinspect.guard.keeping import Keeper, ignored_by_git
from modinspect.guard.plan import Plan
from modinspect.guard.settling import Settler
from modinspect.guard.undoing import Undoing, retime_folder
from modinspect.launchers import given_rank
from modinspect.report.effects import Files

_SECONDS_FOR_RANKS = 60.0


class Session:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._undoing = plan, Undoing(plan.root)
        try:
            self.recovered = recover(plan.root, self._undoing)
            self._root = original_of(plan.root, os.stat(plan.root))
            self.keeper = Keeper(plan)
            self._journal = self.keeper.journal
            with _locked_afresh(self._journal):
                self._life = self._journal.life(plan.member)
                self._life.acquire()
                self.notes = self._journal.notes(plan.member)
        except OSError as error:
            raise InspectError(
                f"Cannot keep a journal in {paths.shown_short(work_folder(plan.root))}: "
                f"{error.strerror}. Without one, the script is not started."
            ) from error
        self.settler = Settler(self._journal, plan.member)

    def leave(self) -> tuple[Files, tuple[str, ...]]:
        """Call once the script's processes have ended. It also gives what was not sent."""
        journal, member = self._journal, self._plan.member

        def of_job(members: set[str] | list[str]) -> list[str]:
            return [other for other in members if job_of(other) == job_of(member)]

        deadline = time.monotonic() + (0 if given_rank() else _SECONDS_FOR_RANKS)  # rank 0 reports
        with journal.locked():
            self.settler.finish()
        while True:
            with journal.locked():
                if not of_job(journal.living(but=member)) or time.monotonic() > deadline:
                    notes = [journal.notes(other) for other in of_job(journal.members())]
                    self._life.release()
                    if not of_job(living := journal.living(but=member)):
                        _undo_all_but(living, journal, self._undoing)
                    break
            time.sleep(0.05)
        journal.close()
        tidy(work_folder(self._plan.root))
        retime_folder(self._plan.root, self._root)
        refused = {paths.shown_short(p): why for each in notes for p, why in each.refused.items()}
        unwatched = tuple(sorted({program for each in notes for program in each.unwatched}))
        files = replace(self._undoing.outcome(), refused=refused, unwatched=unwatched)
        return files, tuple(dict.fromkeys(what for each in notes for what in each.unsent))


def recover(root: str, undoing: Undoing) -> Files:
    """Undo what killed runs have left in this folder."""
    for records in work_folder(root).glob("journal-*/records"):
        journal = Journal(root, str(records.parent))
        with suppress(FileNotFoundError), journal.locked():  # its last run may just have ended
            _undo_all_but(journal.living(), journal, undoing)
        journal.close()
    for capture in work_folder(root).glob("capture-*"):
        if not psutil.pid_exists(int(capture.name.split("-")[1])):
            shutil.rmtree(capture, ignore_errors=True)
    tidy(work_folder(root))
    return undoing.outcome()


@contextmanager
def _locked_afresh(journal: Journal) -> Iterator[None]:
    """Another run that ends removes the folder, perhaps just as we make it."""
    for attempts_left in reversed(range(20)):
        with ExitStack() as held:
            try:
                ignored_by_git(Path(journal.folder).parent)
                os.makedirs(journal.folder, exist_ok=True)
                held.enter_context(journal.locked())
            except (FileNotFoundError, FileExistsError):
                if not attempts_left:
                    raise
                continue
            yield
            return


def _undo_all_but(living: set[str], journal: Journal, undoing: Undoing) -> None:
    """A file that a living job has touched is that job's to undo."""
    jobs = set(map(job_of, living))
    entries = [e for e in journal.entries.values() if jobs.isdisjoint(map(job_of, e.members))]
    undoing.undo(journal, entries)
    originals = (old for entry in entries for old in (entry.original, *entry.superseded))
    stashes = {Path(old.stash) for old in originals if old and old.stash}
    done = [entry for entry in entries if entry.path not in undoing.failed]
    if living or len(done) < len(entries):
        with suppress(OSError):
            journal.add(*(Undone(path=entry.path) for entry in done))
        return
    journal.close()
    folder = Path(journal.folder)
    (folder / "records").unlink()
    for leftover in folder.iterdir():
        # A power cut can lose the record of an old file, which then has no other name.
        if leftover.name != "lock" and not (
            leftover.name.startswith("old-") and leftover.lstat().st_nlink == 1
        ):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
    with suppress(OSError):  # Windows deletes no open file, and `tidy` tries again
        (folder / "lock").unlink()
    for other_disk in {stash.parent for stash in stashes} - {folder}:
        tidy(other_disk)


def tidy(work: Path) -> None:
    """Remove what is empty."""
    for journal in work.glob("journal-*"):
        with suppress(OSError):
            if os.name == "nt" and os.listdir(journal) == ["lock"]:
                (journal / "lock").unlink()
            journal.rmdir()
    with suppress(OSError):
        if os.listdir(work) in ([], [".gitignore"]):
            (work / ".gitignore").unlink(missing_ok=True)
            work.rmdir()
