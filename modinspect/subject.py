"""A target, opened once: what it names, its options, what it stores, and whether it can run."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from modinspect import formats
from modinspect.formats.hub_folder import describes_model
from modinspect.report.inventory import Inventory
from modinspect.settings.options import Options, Typed, checked_options
from modinspect.settings.targets import Code, Hub, parse_target

# Where the code that runs a subject comes from.
CodeSource = Literal[
    "live",  # a module or program that a Python caller holds
    "named",  # the target is code
    "model",  # --model names the code for the stored weights
    "file",  # TorchScript, an exported program or a pickled module
    "folder",  # a library builds it from the config in a folder or on the hub
    "config",  # a file of weights, with such a config beside it
]


class Subject:
    """Making one reads nothing, so a bad target raises only when its turn comes."""

    def __init__(
        self, target: Any, typed: Typed | None = None, settings: Mapping[str, Any] | None = None
    ) -> None:
        """`settings` are the baseline, ties and budgets of the target's table in the config."""
        self.target = os.fspath(target) if isinstance(target, os.PathLike) else target
        self.typed = dict(typed or {})
        self.settings = dict(settings or {})
        self.options: Options = checked_options(self.typed)
        self.is_live = not isinstance(self.target, str)
        self.name: str = type(self.target).__name__ if self.is_live else self.target

    def with_options(self, **typed: Any) -> Self:
        return type(self)(self.target, self.typed | typed, self.settings)

    def at(self, path: Path) -> Self:
        """The same subject, once its files are in `path`, as after a download."""
        moved = self.with_options()
        moved.parsed = path
        return moved

    @cached_property
    def parsed(self) -> Path | Code | Hub | None:
        """The file, code or hub model that the target names. None for a live model."""
        return None if self.is_live else parse_target(self.target)

    @property
    def path(self) -> Path | None:
        """The file or folder, if the target is one."""
        return self.parsed if isinstance(self.parsed, Path) else None

    @cached_property
    def stored(self) -> Inventory | None:
        """What the file or folder holds, read without torch."""
        return formats.read_inventory(self.path, self.options.key) if self.path else None

    @cached_property
    def listed(self) -> Inventory | None:
        """Like `stored`. Of a model on the hub it reads only the headers, so it has no values."""
        if isinstance(self.parsed, Hub):
            from modinspect import hub

            return hub.read_inventory(self.parsed, self.options.key)
        return self.stored

    @cached_property
    def code_source(self) -> CodeSource | None:
        """Where the code that runs it comes from. None if it is weights only."""
        path = self.path
        if self.is_live or isinstance(self.parsed, Code):
            return "live" if self.is_live else "named"
        if self.options.model:
            return "model"
        if path is None or (path.is_dir() and describes_model(path)):
            return "folder"
        if self.stored and self.stored.holds_code:
            return "file"
        return "config" if path.is_file() and describes_model(path.parent) else None
