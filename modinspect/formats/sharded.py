"""An index, and the safetensors or `torch.save` shards that it names."""

from collections.abc import Hashable
from types import ModuleType

from msgspec import Struct

from modinspect.formats.detect import format_of
from modinspect.formats.documents import decode, read_text
from modinspect.formats.limits import MAX_TENSORS, BadFile, damaged, too_large
from modinspect.formats.readers import reader_of
from modinspect.formats.safetensors import in_natural_order
from modinspect.formats.sections import no_sections
from modinspect.formats.source import Source
from modinspect.formats.storages import relocated
from modinspect.report.inventory import Entry, Extras, Inventory
from modinspect.text import some


class _Index(Struct):
    weight_map: dict[str, str]


def read(source: Source, key: str | None) -> Inventory:
    if key is not None:
        raise no_sections(key)
    homes = weight_map(source)
    entries: dict[str, Entry] = {}
    sizes: dict[Hashable, int] = {}
    ties: list[tuple[str, ...]] = []
    formats, extras = set(), []
    for file, shard in _shards(source, homes).items():
        with shard.blamed():
            inventory = _reader(shard).read(shard, None)
        for entry in inventory.entries:
            if homes.get(entry.name, file) == file:
                entries[entry.name] = relocated(entry, file)
        sizes |= {(file, storage): size for storage, size in inventory.storage_bytes.items()}
        ties += inventory.declared_ties
        formats.add(inventory.format)
        extras.append(inventory.extras or Extras)
    if absent := [name for name in homes if name not in entries]:
        raise damaged(f"it says that {some(absent, 3)} is in {homes[absent[0]]}, where it is not")
    order = in_natural_order(entries) if formats == {"safetensors"} else entries
    return Inventory(
        format="sharded",
        entries=tuple(entries[name] for name in order),
        storage_bytes=sizes,
        declared_ties=tuple(ties),
        extras=lambda: _merged([each() for each in extras]),
    )


def _merged(shards: list[Extras]) -> Extras:
    return Extras(
        values={name: value for shard in shards for name, value in shard.values.items()},
        versions={fqn: version for shard in shards for fqn, version in shard.versions.items()},
        metadata={name: text for shard in shards for name, text in shard.metadata.items()},
    )


def weight_map(source: Source) -> dict[str, str]:
    """Each tensor's name, and its shard's."""
    text = read_text(source.span, "index")
    if text.count(b",") > MAX_TENSORS:
        raise too_large("tensors", MAX_TENSORS)
    return decode(text, _Index, "index").weight_map


def _shards(source: Source, homes: dict[str, str]) -> dict[str, Source]:
    return {file: source.member(file) for file in sorted(set(homes.values()))}


def _reader(shard: Source) -> ModuleType:
    format = format_of(shard)
    if format not in ("safetensors", "torch-zip", "torch-legacy"):
        raise BadFile(f"is named as a shard, but is a {format} file.")
    return reader_of(format)
