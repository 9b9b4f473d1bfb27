"""Stored names and shapes, in the form in which they are compared with an architecture's."""

import re
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from modinspect.names import common_start
from modinspect.report.inventory import Inventory

Shapes = dict[str, tuple[int, ...]]

LIGHTNING_SECTION = "hyper_parameters"
_COUNTER = "num_batches_tracked"  # older files lack it, and BatchNorm accepts that
_WRAPPER = re.compile(
    r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)


class Match(Struct, frozen=True, kw_only=True):
    """An architecture, and the arguments that give it the stored shapes."""

    library: str
    name: str
    init: dict[str, Any] = {}
    assumed: dict[str, Any] = {}  # arguments that shapes cannot tell, with the value that is taken
    lacks_aliases: bool = False  # the file leaves out names that are tied to one that it has

    @property
    def spec(self) -> str:
        """The architecture's name, as --model takes it."""
        return f"{self.library}:{self.name}"


def shapes_of(inventory: Inventory) -> Shapes:
    return comparable((entry.name, entry.shape or ()) for entry in inventory.entries)


def stores_layers(inventory: Inventory) -> bool:
    """Whether Lightning has pickled the layers that a constructor was given."""
    has_layers = any(name.startswith("torch.nn.") for name in inventory.pickle_globals)
    return has_layers and any(section.key == LIGHTNING_SECTION for section in inventory.sections)


def modules_under(inventory: Inventory, prefix: str) -> list[str]:
    """The modules that the state dict's metadata names, weightless ones too."""
    names = (f"{name}." for name in inventory.saved_modules)
    return [name[len(prefix) : -1] for name in names if name.startswith(prefix)]


def comparable(tensors: Iterable[tuple[str, tuple[int, ...]]]) -> Shapes:
    return {name: shape for name, shape in tensors if not name.endswith(_COUNTER)}


def readings(shapes: Shapes) -> Iterator[tuple[str, Shapes]]:
    """The names as stored, then without each prefix that they all have, with that prefix."""
    yield from _under_common_prefixes(shapes)
    if (plain := without_wrappers(shapes)) is not shapes:
        yield from _under_common_prefixes(plain)


def without_wrappers(shapes: Shapes) -> Shapes:
    """The same object if no name has a part that DataParallel, torch.compile or FSDP adds."""
    names = "\n".join(shapes)
    if "module." not in names and "_orig_mod." not in names:
        return shapes
    plain = {_WRAPPER.sub("", name): shape for name, shape in shapes.items()}
    return plain if len(plain) == len(shapes) else shapes


def under(shapes: Shapes, prefix: str) -> Shapes:
    return {name[len(prefix) :]: shape for name, shape in shapes.items() if name.startswith(prefix)}


def checksum(lines: Iterable[str]) -> str:
    """Of a set of lines: a safetensors file keeps no order."""
    text = "\n".join(sorted(lines))
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


@cache
def unzipped(index: Path) -> bytes:
    """With zlib, which is loaded already. Importing gzip would take longer than this does."""
    return zlib.decompress(index.read_bytes(), wbits=16 + zlib.MAX_WBITS)


def _under_common_prefixes(shapes: Shapes) -> Iterator[tuple[str, Shapes]]:
    yield "", shapes
    prefix = ""
    # What the first and the last name in sorted order share, all names share.
    ends = (min(shapes, default=""), max(shapes, default=""))
    for part in common_start(name.split(".")[:-1] for name in ends):
        prefix += f"{part}."
        yield prefix, under(shapes, prefix)
