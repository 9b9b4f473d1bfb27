"""Which models a command works on: those named, else those configured, else those found here."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from modinspect.errors import InspectError
from modinspect.settings.options import Typed, overriding
from modinspect.subject import Subject

if TYPE_CHECKING:
    from modinspect.settings.config import Config


def open_subjects(targets: Sequence[str], typed: Typed) -> list[Subject]:
    """A target that is named gets only the options that were typed."""
    if targets:
        return [Subject(target, typed) for target in dict.fromkeys(targets)]
    from modinspect.settings.config import load_config

    return configured_subjects(targets, typed, load_config())


def configured_subjects(targets: Sequence[str], typed: Typed, config: "Config") -> list[Subject]:
    """A target that is named gets its table's options and settings too."""
    if targets:
        return [with_table(target, typed, config) for target in dict.fromkeys(targets)]
    if config.models:
        return [Subject(m.target, overriding(m.typed, typed), m.settings) for m in config.models]
    from modinspect.formats.finding import models_here

    if found := models_here():
        return [Subject(target, typed) for target in found]
    raise InspectError(
        "No target was given, and there is no model file in this folder.\n"
        "Name one, such as model.pt or model.py:Net, or list them as `models` "
        "under [tool.modinspect] in pyproject.toml."
    )


def with_table(target: Any, typed: Typed, config: "Config") -> Subject:
    tables = config.tables_of(target) if isinstance(target, str) else []
    if len(tables) == 1:
        return Subject(target, overriding(tables[0].typed, typed), tables[0].settings)
    # One factory may be listed several times. What was typed then says which is meant.
    tables.sort(key=lambda table: overriding(table.typed, typed) != overriding(typed, table.typed))
    return Subject(target, typed, tables[0].settings if tables else None)
