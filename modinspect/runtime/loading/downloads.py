"""A model on the Hugging Face Hub, fetched into its cache with only the files that are needed."""

import glob
import posixpath
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from modinspect.errors import InspectError
from modinspect.formats.hub_folder import describes_model, read_config
from modinspect.hub.choice import main_file
from modinspect.runtime import libraries
from modinspect.runtime.libraries.library import failing_as
from modinspect.settings.options import Options
from modinspect.settings.targets import Hub

_CONFIGS = ("config.json", "adapter_config.json")


def download(hub: Hub, options: Options, check_room: Callable[[Path], None]) -> Path:
    """The model's folder or, where the target is a file or has no config, its file of weights.

    `check_room` gets the folder with its config, before any weights are fetched.
    """
    with _client() as client, failing_as(f"Cannot download {hub}"):
        names, cached = _listing(client, hub)

        def fetch(files: list[str]) -> Path:
            patterns = [glob.escape(name) for name in files]
            return cached or Path(
                client.snapshot_download(hub.repo, revision=hub.revision, allow_patterns=patterns)
            )

        inner = posixpath.dirname(hub.path) if hub.path in names else hub.path
        here = [name for name in names if posixpath.dirname(name) == inner]
        code = [name for name in here if name.endswith(".py") and options.trust]
        root = fetch([*(posixpath.join(inner, name) for name in _CONFIGS), *code])
        is_described = describes_model(root / inner)
        if is_described and options.fake and hub.path not in names:
            return root / inner
        main = main_file(hub, names)
        if is_described and not options.fake:
            check_room(root / inner)
        others = (each.other_files(names, inner) for each in libraries.LIBRARIES)
        fetch([main, *(name for files in others for name in files)])
        if main.endswith(".json"):
            shards = set(read_config(root / main).get("weight_map", {}).values())
            fetch([posixpath.join(inner, shard) for shard in shards])
    return root / inner if is_described and hub.path not in names else root / main


def _listing(client: Any, hub: Hub) -> tuple[set[str], Path | None]:
    """The repository's files. Where the hub does not answer, those in the cache, and its folder."""
    from modinspect.hub.repository import Repository, Unreachable

    try:
        return Repository(hub).names, None
    except Unreachable as unreachable:
        try:
            found = client.snapshot_download(
                hub.repo, revision=hub.revision, local_files_only=True, allow_patterns=_CONFIGS
            )
        except OSError:
            raise unreachable from None
    return {file.relative_to(found).as_posix() for file in Path(found).rglob("*.*")}, Path(found)


@contextmanager
def _client() -> Iterator[Any]:
    """The library, with its progress bars only on a terminal."""
    try:
        client, utilities = import_module("huggingface_hub"), import_module("huggingface_hub.utils")
    except ImportError as error:
        raise InspectError("The hub needs `pip install huggingface_hub`.") from error
    hidden = not sys.stderr.isatty() and not utilities.are_progress_bars_disabled()
    if hidden:
        utilities.disable_progress_bars()
    try:
        yield client
    finally:
        if hidden:
            utilities.enable_progress_bars()
