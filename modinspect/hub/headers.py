"""The inventory of a model on the hub, from the headers of its files."""

import posixpath
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub
from msgspec.structs import replace

from modinspect import formats
from modinspect.errors import InspectError
from modinspect.formats.detect import format_of
from modinspect.formats.hub_folder import ADAPTER_CONFIG, CONFIG
from modinspect.formats.limits import BadFile
from modinspect.formats.readers import reader_of
from modinspect.formats.sharded import weight_map
from modinspect.formats.source import Source
from modinspect.formats.spans import Span
from modinspect.formats.unpickler import Unpickler
from modinspect.hub.choice import main_file
from modinspect.hub.repository import RemoteFile, Repository, Unreachable
from modinspect.report.inventory import Inventory
from modinspect.settings.targets import Hub

_CONNECTIONS = 16


class _HubSource(Source):
    """`path` is where the file would lie, beside the configs that were downloaded."""

    def __init__(
        self, path: Path, file: RemoteFile, shards: dict[str, RemoteFile], unpickler: Unpickler
    ) -> None:
        super().__init__(path, Span.of(file), unpickler)
        self.place, self.shards = file.place, shards
        unpickler.room += file.size

    def member(self, name: str) -> Source:
        if name not in self.shards:
            raise BadFile(f"needs the shard {name}, which the repository does not have.")
        return _HubSource(self.path.parent / name, self.shards[name], {}, self.unpickler)


def read_headers(hub: Hub, key: str | None) -> Inventory:
    try:
        return _from_hub(hub, key)
    except Unreachable:
        with suppress(InspectError, OSError):
            return _from_cache(hub, key)
        raise


def _from_hub(hub: Hub, key: str | None) -> Inventory:
    repository = Repository(hub)
    name = main_file(hub, repository.names)
    folder, file_name = posixpath.split(name)
    configs = {posixpath.join(folder, each) for each in (CONFIG, ADAPTER_CONFIG)} & repository.names
    with TemporaryDirectory(prefix="modinspect-") as local:
        for config in configs:
            repository.download(config, local)
        file = RemoteFile(repository, name)
        source = _HubSource(Path(local, file_name), file, {}, Unpickler())
        with source.blamed():
            if format_of(source) == "sharded":
                source.shards = _shards(repository, folder, set(weight_map(source).values()))
        inventory = formats.read_source(source.path, source, key)
    is_folder = hub.path != name and posixpath.join(folder, CONFIG) in configs
    return replace(
        inventory,
        format="huggingface" if is_folder else inventory.format,
        entries=tuple(replace(entry, read=None) for entry in inventory.entries),
        companions=tuple(
            replace(other, entries=tuple(replace(entry, read=None) for entry in other.entries))
            for other in inventory.companions
        ),
        notes=(*inventory.notes, f"From the header of {name}. --load downloads and builds it."),
    )


def _shards(repository: Repository, folder: str, names: set[str]) -> dict[str, RemoteFile]:
    """Those that the repository has, with their headers fetched side by side."""

    def fetched(name: str) -> RemoteFile:
        file = RemoteFile(repository, posixpath.join(folder, name))
        source = _HubSource(Path(name), file, {}, Unpickler())
        with suppress(BadFile):  # it is reported when the model is read
            reader_of(format_of(source)).read(source, None)
        return file

    there = sorted(name for name in names if posixpath.join(folder, name) in repository.names)
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        return dict(zip(there, pool.map(fetched, there), strict=True))


def _from_cache(hub: Hub, key: str | None) -> Inventory:
    root = huggingface_hub.snapshot_download(
        hub.repo, revision=hub.revision, local_files_only=True, allow_patterns=CONFIG
    )
    inventory = formats.read_inventory(Path(root, hub.path), key)
    note = "The hub did not answer or refused, so this is the copy in the cache."
    return replace(inventory, notes=(*inventory.notes, note))
