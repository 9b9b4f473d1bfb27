"""Regenerates the index of timm's and torchvision's architectures from the installed libraries.

python -m tools.index_vision [CACHE_FOLDER]
"""

import gzip
import lzma
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import json

from modinspect.recognition import near, vision
from modinspect.recognition.shapes import Shapes, checksum, comparable
from modinspect.recognition.vision import Line, Size
from tools import architectures

_PROBES = {"num_classes": architectures.CLASSES, "in_chans": architectures.CHANNELS}


def main(cache: Path | None) -> None:
    twins: dict[tuple[Any, ...], dict[str, str]] = defaultdict(dict)
    layouts: dict[str, dict[str, str]] = defaultdict(dict)  # keys -> shapes -> architecture
    for library, name in architectures.names():
        spec = f"{library}:{name}"
        for init, shapes, modules, sizes in _forms(architectures.saved(library, name, cache)):
            line = checksum(shapes), vision.shapes_checksum(shapes, sizes), (*init.items(),), sizes
            twins[line][spec] = checksum(modules)
            if "num_classes" not in init:
                alike = layouts[" ".join(shapes)]
                text = " ".join("x".join(map(str, shape)) for shape in shapes.values())
                alike[text] = min(alike.get(text, spec), spec, key=vision.commonness)
    rows = [
        f"{keys}\t{json.encode(Line(shapes, specs, dict(init), sizes)).decode()}\n"
        for (keys, shapes, init, sizes), specs in twins.items()
    ]
    versions = [
        f"{m.__name__} {m.__version__}" for m in (architectures.timm, architectures.torchvision)
    ]
    header = f"# Written by tools/index_vision.py from {' and '.join(versions)}.\n"
    vision.INDEX.write_bytes(gzip.compress("".join([header, *rows]).encode(), mtime=0))
    by_name = [{spec: text for text, spec in alike.items()} for alike in layouts.values()]
    near.LAYOUTS.write_bytes(lzma.compress(json.encode(near.Layouts(list(layouts), by_name))))


def _forms(
    variants: list[dict[str, Any]],
) -> Iterator[tuple[dict[str, Any], Shapes, list[str], tuple[Size, ...]]]:
    """Each set of keys that the architecture can have, with the arguments that give it."""
    plain, probed, sizes = {}, {}, ()
    for variant in variants:
        init = variant["init"]
        shapes = comparable((key, tuple(shape)) for key, shape in variant["shapes"].items())
        if "num_classes" not in init:
            plain = shapes
            if len(variants) == 1:
                yield init, shapes, variant["modules"], ()
        elif init["num_classes"]:
            probed, sizes = shapes, tuple(_sizes(plain, shapes))
            others = {name: value for name, value in init.items() if name not in _PROBES}
            defaults = {size.argument: size.default or 1000 for size in sizes}
            yield others, vision.resized(probed, sizes, defaults), variant["modules"], sizes
        else:
            channels = tuple(size for size in sizes if size.argument == "in_chans")
            is_default = shapes == plain
            yield ({} if is_default else init), shapes, variant["modules"], channels


def _sizes(plain: Shapes, probed: Shapes) -> Iterator[Size]:
    """The dimensions that followed each argument. A headless default has no classes."""
    places, defaults = defaultdict(list), {"num_classes": 0}
    for key, shape in probed.items():
        for axis, length in enumerate(shape):
            before = plain[key][axis] if key in plain else None
            if length == before or (before is None and length % architectures.CLASSES):
                continue
            argument = "in_chans" if length % architectures.CLASSES else "num_classes"
            factor, rest = divmod(length, _PROBES[argument])
            assert not rest, f"{key} follows {argument}, and is no multiple of it"
            places[argument].append((key, axis, factor))
            if before:
                defaults[argument] = before // factor
    for argument in _PROBES:
        if places[argument]:
            yield Size(argument, defaults[argument], tuple(places[argument]))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
