"""`torch.jit.save` and C++ `torch::save`: pickled modules, and source that declares their state."""

import re
from typing import Any

from msgspec.structs import replace

from modinspect.formats import operators, packed
from modinspect.formats.archive import Archive
from modinspect.formats.inert import Object
from modinspect.formats.limits import damaged
from modinspect.formats.rebuild import Rebuilder, is_tensor
from modinspect.formats.sections import no_sections, own_storages
from modinspect.formats.source import Source
from modinspect.formats.torch_zip import storages_in
from modinspect.formats.walk import Members, Walker, children
from modinspect.report.inventory import Entry, Inventory
from modinspect.report.tensors import Kind

_MODULE = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]$)?",
    re.MULTILINE,
)

# What each name is, and what the other tensors are: old archives do not list buffers.
_Declaration = tuple[dict[str, Kind], Kind | None]


def read(source: Source, key: str | None) -> Inventory:
    if key is not None:
        raise no_sections(key)
    archive, pickles = source.archive, _pickles(source)
    state = Walker(Rebuilder(storages_in(archive, "data/")), _Classes(archive).members)
    contents = state.contents(pickles["data.pkl"], "tensor")
    if not contents.modules:
        raise damaged("it is a TorchScript archive with no module in it")

    folded = Walker(Rebuilder(storages_in(archive, "constants/")))
    numbered = {f"c{n}": value for n, value in children(pickles["constants.pkl"])}
    constants = [
        replace(entry, kind="constant", trainable=False)
        for entry in folded.contents({"CONSTANTS": numbered}, "").entries
        if entry.shape != ()  # the numbers in traced code
    ]
    entries = contents.entries + constants
    return Inventory(
        format="torchscript",
        entries=tuple(entries),
        modules=contents.modules,
        storage_bytes=own_storages(state.rebuilder.sizes | folded.rebuilder.sizes, entries, []),
        outside_operators=_outside_operators(archive),
        notes=_notes(contents.entries, constants),
    )


def _pickles(source: Source) -> dict[str, Any]:
    names = [name for name in source.archive.names() if name.lower().endswith(".pkl")]
    loaded = [name for name in names if "/" not in name]
    pickles = {name: source.unpickler.read(source.archive.metadata(name)) for name in loaded}
    # These are the archive's own classes, which TorchScript compiles. Python imports nothing.
    for name in [name for name in source.unpickler.globals if name.startswith("__torch__.")]:
        del source.unpickler.globals[name]
    return pickles


def _outside_operators(archive: Archive) -> tuple[str, ...]:
    records = [name for name in archive.names() if name.lower().endswith(".py")]
    sources = (archive.metadata(name).read().decode(errors="replace") for name in records)
    return tuple(sorted({name for code in sources for name in operators.in_script(code)}))


class _Classes:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._files: dict[str, dict[str, _Declaration]] = {}

    def members(self, node: Object) -> Members | None:
        """Other tensor attributes are left out: an LSTM's `_flat_weights` repeat its weights."""
        declaration = self._declaration(node)
        if declaration is None:
            return None
        if type(node.state) is not dict:  # it has a __getstate__
            named = (packed.convolution(node) or {}).items() or children(node)
            return Members(node.class_name, [(key, value, None) for key, value in named])
        kinds, other = declaration
        held: list[tuple[Any, Any, Kind | None]] = []
        for name, value in node.state.items():
            if is_tensor(value):
                if kind := kinds.get(name, other):
                    held.append((name, value, kind))
            elif packed.is_packed(value) or (type(value) is Object and self._declaration(value)):
                held.append((name, value, None))
        held.sort(key=lambda member: ("parameter", "buffer", None).index(member[2]))
        return Members(node.class_name, held)

    def _declaration(self, node: Object) -> _Declaration | None:
        package, _, name = node.maker.rpartition(".")
        if package not in self._files:
            self._files[package] = self._parse(f"code/{package.replace('.', '/')}.py")
        return self._files[package].get(name)

    def _parse(self, record: str) -> dict[str, _Declaration]:
        if record not in self._archive:
            return {}
        code = self._archive.metadata(record).read().decode(errors="replace")
        declared: dict[str, _Declaration] = {}
        for match in _MODULE.finditer(code):
            kinds: dict[str, Kind] = dict.fromkeys(_names(match[2]), "parameter")
            kinds |= dict.fromkeys(_names(match[3] or ""), "buffer")
            declared[match[1]] = kinds, "buffer" if match[3] is None else None
        return declared


def _names(listed: str) -> list[str]:
    return [name.removeprefix('"') for name in listed.split('", ')[:-1]]


def _notes(entries: list[Entry], constants: list[Entry]) -> tuple[str, ...]:
    if constants and not entries:
        return (
            "It has constants and no parameters, as a frozen model does. "
            "Constants count in bytes, and not in named or unique.",
        )
    return ()
