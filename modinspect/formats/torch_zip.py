"""What `torch.save` writes: a zip of one pickle and a record for each storage."""

from collections.abc import Callable

from modinspect.formats.archive import Archive
from modinspect.formats.limits import damaged
from modinspect.formats.rebuild import Rebuilder, Reference
from modinspect.formats.sections import inventory_of
from modinspect.formats.source import Source
from modinspect.formats.storages import Storage
from modinspect.formats.walk import Walker
from modinspect.report.inventory import Inventory


def read(source: Source, key: str | None) -> Inventory:
    root = source.unpickler.read(source.archive.span("data.pkl"))
    walker = Walker(Rebuilder(storages_in(source.archive, "data/")).entry)
    return inventory_of("torch-zip", root, walker, key)


def scan(source: Source) -> None:
    source.unpickler.read(source.archive.span("data.pkl"))


def storages_in(archive: Archive, folder: str) -> Callable[[Reference], Storage]:
    order = archive.span("byteorder").plain().head(3) if "byteorder" in archive else b""
    locate, big_endian = archive.span, order == b"big"

    def find(reference: Reference) -> Storage:
        name = folder + reference.key
        size = archive.size(name)
        if size is None:
            raise damaged(f"the storage {name} is missing from it")
        return Storage(name, size, locate, big_endian)

    return find
