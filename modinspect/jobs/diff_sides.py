"""Which options go to which side of a diff."""

from collections.abc import Sequence

from modinspect.compare import is_snapshot
from modinspect.errors import InspectError
from modinspect.jobs.discovery import with_table
from modinspect.settings.options import Typed, overriding
from modinspect.settings.targets import Code
from modinspect.subject import Subject


def open_sides(
    targets: Sequence[str], shared: Typed, own: Sequence[Typed]
) -> tuple[list[Subject], list[str]]:
    """The two subjects, and notes. `own` has the options that were given for each side alone."""
    bare = [Subject(target) for target in targets]
    typed = [dict(shared), dict(shared)]
    for option, takes in (("key", _has_sections), ("model", _is_weights)):
        # An option that fits one side only is for that side. One that fits neither is an error.
        if option in shared and any(fitting := [takes(subject) for subject in bare]):
            for options, fits in zip(typed, fitting, strict=True):
                if not fits:
                    del options[option]
    subjects, notes = [], []
    for subject, other, common, alone in zip(bare, bare[::-1], typed, own, strict=True):
        options = overriding(common, alone)
        made = Subject(subject.target, options)
        if _is_snapshot(other) and not _is_snapshot(subject):
            from modinspect.settings.config import load_config

            try:
                made = with_table(subject.target, options, load_config())  # as `snapshot` did
            except InspectError as error:
                if subject.path is None:
                    raise
                notes.append(f"The config was not applied: {error}")
        subjects.append(made)
    return subjects, notes


def _is_snapshot(subject: Subject) -> bool:
    return subject.path is not None and is_snapshot(subject.path)


def _has_sections(subject: Subject) -> bool:
    stored = subject.stored if subject.path and not _is_snapshot(subject) else None
    return bool(stored and stored.sections)


def _is_weights(subject: Subject) -> bool:
    if isinstance(subject.parsed, Code) or _is_snapshot(subject):
        return False
    return subject.path is not None and subject.code_source in (None, "config")
