"""The optional libraries, imported only when a target needs them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

from modinspect.errors import InspectError, describe

_EXTRAS = {"transformers": "hf", "huggingface_hub": "hf", "peft": "hf", "timm": "timm"}


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise InspectError(
            f"This model needs {name}, which cannot be imported ({error}).\n"
            f"Install it with `pip install {name}`, or with modinspect's [{_EXTRAS[name]}] extra."
        ) from error


def fetch(repo: str, patterns: list[str], without: list[str] | None = None) -> Path:
    hub = library("huggingface_hub")
    bars = nullcontext() if sys.stderr.isatty() else _without_progress_bars()
    with failing_as(f"Cannot download hf:{repo}"), bars:
        return Path(hub.snapshot_download(repo, allow_patterns=patterns, ignore_patterns=without))


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The library, without its own progress bar and report on loading: ours cover both."""
    transformers = library("transformers")
    log = transformers.utils.logging
    verbosity, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield transformers
    finally:
        log.set_verbosity(verbosity)
        if had_bars:
            log.enable_progress_bar()


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except InspectError:
        raise
    except Exception as error:
        raise InspectError(f"{what}: {describe(error)}") from error


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    utilities = import_module("huggingface_hub.utils")
    had_bars = not utilities.are_progress_bars_disabled()
    utilities.disable_progress_bars()
    try:
        yield
    finally:
        if had_bars:
            utilities.enable_progress_bars()
