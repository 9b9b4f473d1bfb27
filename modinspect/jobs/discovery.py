"""Which models a command works on: those named, else those configured, else those found here."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modinspect import formats
from modinspect.errors import InspectError
from modinspect.paths import matching
from modinspect.settings.options import Typed, overriding
from modinspect.subject import Subject

if TYPE_CHECKING:
    from modinspect.settings.config import Config


def open_subjects(targets: Sequence[str], typed: Typed) -> list[Subject]:
    """A target that is named gets only the options that were typed."""
    if targets:
        return in_components(Subject(target, typed) for target in _expanded(targets))
    from modinspect.settings.config import load_config

    return configured_subjects(targets, typed, load_config())


def configured_subjects(targets: Sequence[str], typed: Typed, config: "Config") -> list[Subject]:
    """A target that is named gets its table's options and settings too."""
    if targets:
        subjects = [s for target in _expanded(targets) for s in with_tables(target, typed, config)]
    elif config.models:
        subjects = [
            Subject(m.target, overriding(m.typed, typed), m.settings) for m in config.models
        ]
    else:
        from modinspect.formats.finding import models_here

        subjects = [Subject(target, typed) for target in models_here()]
    if not subjects:
        raise InspectError(
            "No target was given, and there is no model file in this folder.\n"
            "Name one, such as model.pt or model.py:Net, or list them as `models` "
            "under [tool.modinspect] in pyproject.toml."
        )
    return in_components(subjects)


def with_tables(target: Any, typed: Typed, config: "Config") -> list[Subject]:
    """One factory may have several tables. Those that agree with what was typed are meant."""
    tables = config.tables_of(target) if isinstance(target, str) else []
    meant = [t for t in tables if overriding(t.typed, typed) == overriding(typed, t.typed)]
    subjects = [
        Subject(target, overriding(t.typed, typed), t.settings) for t in meant or tables[:1]
    ]
    return subjects or [Subject(target, typed)]


def with_table(target: Any, typed: Typed, config: "Config") -> Subject:
    return with_tables(target, typed, config)[0]


def in_components(subjects: Iterable[Subject]) -> list[Subject]:
    """A pipeline's folder stands for each of the models in it."""
    return [component for subject in subjects for component in _components(subject)]


def _components(subject: Subject) -> list[Subject]:
    if subject.is_live or subject.options.model or not os.path.isdir(subject.name):
        return [subject]
    try:
        folders = formats.components(Path(subject.name))
    except InspectError:
        return [subject]  # it is read again in its turn, and fails without hiding the others
    if folders == [Path(subject.name)]:
        return [subject]
    return [Subject(folder.as_posix(), subject.typed, subject.settings) for folder in folders]


def _expanded(targets: Sequence[str]) -> Iterable[str]:
    """Windows shells leave `*.pt` to the program."""
    return dict.fromkeys(match for target in targets for match in matching(target))
