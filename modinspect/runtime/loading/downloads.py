"""A model on the Hugging Face Hub, fetched into its cache with only the files that are needed."""

import posixpath
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from modinspect.errors import InspectError
from modinspect.formats.hub_folder import ADAPTER_CONFIG, CONFIG, describes_model, read_config
from modinspect.hub.choice import main_file
from modinspect.runtime import libraries
from modinspect.runtime.libraries.library import failing_as
from modinspect.settings.options import Options
from modinspect.settings.targets import Hub

_CONFIGS = (CONFIG, ADAPTER_CONFIG)


def download(hub: Hub, options: Options, check_room: Callable[[Path], None]) -> Path:
    """The model's folder or, where the target is a file or has no config, its file of weights.

    `check_room` gets the folder with its config, before any weights are fetched.
    """
    with _client() as client, failing_as(f"Cannot download {hub}"):
        copy = _Copy(client, hub)
        names = copy.names
        inner = posixpath.dirname(hub.path) if hub.path in names else hub.path
        here = [name for name in names if posixpath.dirname(name) == inner]
        code = [name for name in here if name.endswith(".py") and options.trust]
        copy.fetch([*(posixpath.join(inner, name) for name in _CONFIGS), *code])
        folder = copy.root / inner if copy.root and describes_model(copy.root / inner) else None
        if folder and options.fake and hub.path not in names:
            return folder
        main = main_file(hub, names)
        if folder and not options.fake:
            check_room(folder)
        weights = copy.path_of(main)
        for library in libraries.LIBRARIES:
            copy.fetch(library.other_files(names, inner))
        if main.endswith(".json"):
            shards = set(read_config(weights).get("weight_map", {}).values())
            copy.fetch(posixpath.join(inner, shard) for shard in sorted(shards))
    return folder if folder and hub.path not in names else weights


class _Copy:
    """A repository's files in the cache. They come one by one, as some mirrors list no tree."""

    def __init__(self, client: Any, hub: Hub) -> None:
        self._client, self._hub = client, hub
        self.names, self._offline = _listing(client, hub)
        self.root = self._offline

    def fetch(self, names: Iterable[str]) -> None:
        """Those of them that the repository has."""
        for name in filter(self.names.__contains__, names):
            self.path_of(name)

    def path_of(self, name: str) -> Path:
        from modinspect.hub.repository import explained

        if self._offline:
            return self._offline / name
        # The first file is asked for by revision, which the cache then knows without the hub.
        # Its folder is named by its commit, so a push cannot come between two files.
        revision = self.root.name if self.root else self._hub.revision
        with explained(self._hub):
            path = Path(self._client.hf_hub_download(self._hub.repo, name, revision=revision))
        self.root = path.parents[name.count("/")]
        return path


def _listing(client: Any, hub: Hub) -> tuple[set[str], Path | None]:
    """The repository's files. Where the hub gives none, those in the cache, and its folder."""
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
