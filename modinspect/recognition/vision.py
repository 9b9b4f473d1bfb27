"""Looks stored shapes up in the index of timm's and torchvision's architectures.

tools/index_vision.py writes the index. Each of its lines is a checksum of an architecture's keys, a
tab, and a `Line` as JSON, so a look-up decodes only the lines with the right keys.
"""

import re
from collections.abc import Callable, Collection, Iterator
from math import isqrt
from pathlib import Path
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from modinspect.recognition.shapes import Match, Shapes, checksum, unzipped

INDEX = Path(__file__).with_name("vision.tsv.gz")
# A vision transformer's table of positions, its layer that cuts patches, and the argument for the
# size of image, which the length of that table follows.
_POSITIONS = (
    ("pos_embed", "patch_embed.proj.weight", "img_size"),
    ("encoder.pos_embedding", "conv_proj.weight", "image_size"),
)
_USUAL_SIDES = (224, 256, 384, 448, 336, 518, 512, 240)


class Size(Struct, frozen=True, array_like=True):
    """An argument that sets some dimensions. Each of `places` is a key, an axis and a factor."""

    argument: str
    default: int
    places: tuple[tuple[str, int, int], ...]


class Line(Struct, frozen=True, array_like=True):
    """Architectures with the same keys and shapes."""

    shapes: str  # their checksum, with each of `sizes` at zero
    twins: dict[str, str]  # `library:name` -> the checksum of its modules' names
    init: dict[str, Any]
    sizes: tuple[Size, ...]


def matches(shapes: Shapes, modules: Callable[[], list[str]]) -> list[Match]:
    """The likeliest comes first. `modules` gives those that the state dict's metadata names."""
    return _exact(shapes, modules) or _for_other_images(shapes, modules)


def _for_other_images(shapes: Shapes, modules: Callable[[], list[str]]) -> list[Match]:
    """A vision transformer that was trained on another size of image than its default."""
    for table, layer, argument in _POSITIONS:
        match shapes.get(table), shapes.get(layer):
            case (1, positions, width), (_, _, patch, _) if patch:
                grid = isqrt(positions)
                special = positions - grid**2  # class and register tokens
                for side in _USUAL_SIDES:
                    usual = shapes | {table: (1, (side // patch) ** 2 + special, width)}
                    if found := _exact(usual, modules):
                        return [replace(m, init=m.init | {argument: grid * patch}) for m in found]
    return []


def _exact(shapes: Shapes, modules: Callable[[], list[str]]) -> list[Match]:
    ranked = []
    for line in lines_with(shapes):
        sizes = sizes_in(shapes, line.sizes)
        if sizes is None or shapes_checksum(shapes, line.sizes) != line.shapes:
            continue
        changed = {s.argument: n for s in line.sizes if (n := sizes[s.argument]) != s.default}
        saved = checksum(modules())
        for spec, own_modules in line.twins.items():
            library, name = spec.split(":")
            match = Match(library=library, name=name, init=line.init | changed)
            ranked.append(((own_modules != saved, *commonness(spec), len(match.init)), match))
    return [match for _, match in sorted(ranked, key=lambda pair: pair[0])]


def commonness(spec: str) -> tuple[bool, int]:
    """Lower for the likelier of twins. A variant's name is mostly the original's and more."""
    return spec.startswith("timm:"), len(spec)


def lines_with(keys: Collection[str]) -> Iterator[Line]:
    for found in re.finditer(rb"\n%s\t(.*)" % checksum(keys).encode(), unzipped(INDEX)):
        yield json.decode(found[1], type=Line)


def sizes_in(shapes: Shapes, sizes: tuple[Size, ...]) -> dict[str, int] | None:
    """Each argument's value, or None if the dimensions that follow one disagree."""
    values = {}
    for size in sizes:
        found = {
            shapes[key][axis] / factor if axis < len(shapes.get(key, ())) else 0
            for key, axis, factor in size.places
        }
        value = found.pop()
        if found or not value or value % 1:
            return None
        values[size.argument] = int(value)
    return values


def resized(shapes: Shapes, sizes: tuple[Size, ...], values: dict[str, int]) -> Shapes:
    """With these values for the arguments. One that has none counts as zero."""
    shapes = dict(shapes)
    for size in sizes:
        for key, axis, factor in size.places:
            shape = shapes[key]
            shapes[key] = (*shape[:axis], factor * values.get(size.argument, 0), *shape[axis + 1 :])
    return shapes


def shapes_checksum(shapes: Shapes, sizes: tuple[Size, ...]) -> str:
    return checksum(f"{key}{shape}" for key, shape in resized(shapes, sizes, {}).items())
