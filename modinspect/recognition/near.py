"""The architecture that stored shapes come closest to, where none fits them.

vision.xz holds the keys and shapes of timm's and torchvision's architectures. It takes a moment to
search, so only a command that wants to run the weights opens it.
"""

import lzma
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct, json
from msgspec.structs import replace

from modinspect.compare.mismatch import mismatch_between
from modinspect.names import ancestors
from modinspect.recognition import configs, vision
from modinspect.recognition.shapes import Match, Shapes, readings, under, without_wrappers
from modinspect.recognition.templates import modernised, templates_for
from modinspect.report.inventory import Mismatch

LAYOUTS = Path(__file__).with_name("vision.xz")
_NEAR = 0.75  # the least likeness, in which names and shapes count equally
_NEAR_TEMPLATE = 0.95
_TELLING = 40  # so many equal names are no chance, whatever the shapes
_MOST_PARTS = 4


class Layouts(Struct):
    """Keys and shapes are kept apart, which halves their compressed size."""

    keys: list[str]  # each is an architecture's keys, joined by spaces
    shapes: list[dict[str, str]]  # for each of those, `library:name` -> shapes such as `8x3 8`


class NearMiss(Struct, frozen=True):
    match: Match
    prefix: str  # under which the file has it
    mismatch: Mismatch
    likeness: float
    part: Match | None = None  # an architecture that takes all but the unexpected tensors


def nearest(stored: Shapes) -> NearMiss | None:
    if not stored:
        return None
    layouts = json.decode(lzma.decompress(LAYOUTS.read_bytes()), type=Layouts)
    stored = without_wrappers(stored)
    misses = [
        replace(miss, likeness=miss.likeness * len(shapes) / len(stored))
        for prefix, shapes in _parts(stored)
        for miss in (_nearest_vision(prefix, shapes, layouts), *_near_templates(prefix, shapes))
        if miss is not None
    ]
    best = max(misses, key=lambda miss: (miss.likeness, "ema" not in miss.prefix), default=None)
    if best is None:
        return None
    outside = tuple(key for key in stored if not key.startswith(best.prefix))
    spare = tuple(best.prefix + key for key in best.mismatch.unexpected) + outside
    part: Match | None = best.match
    if best.mismatch.missing or best.mismatch.misshapen:
        # Most often the head was replaced, and the rest is the architecture without one.
        rest = under({key: stored[key] for key in stored.keys() - spare}, best.prefix)
        part = next(iter(vision.matches(rest, list)), None)
    return replace(best, mismatch=replace(best.mismatch, unexpected=spare), part=part)


def _parts(stored: Shapes) -> Iterator[tuple[str, Shapes]]:
    """The whole, and each submodule large enough to be a stock model inside someone's own."""
    whole = dict(readings(stored))
    yield from whole.items()
    sizes = Counter(f"{owner}." for key in stored for owner in ancestors(key))
    parts = [prefix for prefix, size in sizes.most_common() if size >= len(stored) / 3]
    for prefix in [prefix for prefix in parts if prefix not in whole][:_MOST_PARTS]:
        yield prefix, under(stored, prefix)


def _nearest_vision(prefix: str, stored: Shapes, layouts: Layouts) -> NearMiss | None:
    found = []
    texts = {(key, "x".join(map(str, shape))) for key, shape in stored.items()}
    for joined, architectures in zip(layouts.keys, layouts.shapes, strict=True):
        if not len(stored) / 2 <= joined.count(" ") + 1 <= 2 * len(stored):
            continue
        keys = joined.split(" ")
        named, most = len(stored.keys() & keys), max(len(keys), len(stored))
        if named < most / 2:
            continue
        for spec, shapes in architectures.items():
            same = len(texts.intersection(zip(keys, shapes.split(" "), strict=True)))
            if _is_near(named, same, most):
                found.append(((named + same) / (2 * most), spec, keys, shapes))
    if not found:
        return None
    likeness, spec, keys, shapes = min(found, key=lambda it: (-it[0], vision.commonness(it[1])))
    sizes = (tuple(int(n) for n in shape.split("x") if n) for shape in shapes.split(" "))
    expected = dict(zip(keys, sizes, strict=True))
    line = next(line for line in vision.lines_with(expected) if spec in line.twins)
    init = dict(line.init)
    for size in line.sizes:
        values = vision.sizes_in(stored, (size,))
        if values and values[size.argument] != size.default:
            init, expected = init | values, vision.resized(expected, (size,), values)
    library, name = spec.split(":")
    match = Match(library=library, name=name, init=init)
    return NearMiss(match, prefix, mismatch_between(stored, expected), likeness)


def _near_templates(prefix: str, shapes: Shapes) -> Iterator[NearMiss]:
    stored = modernised(shapes)
    fitted = [(template, template.sizes_in(stored)) for template in templates_for(shapes)]
    for template, sizes in sorted(fitted, key=lambda pair: configs.unlikeliness(*pair)):
        expected = template.expected(sizes, stored)
        named, most = len(stored.keys() & expected), max(len(stored), len(expected))
        same = len(stored.items() & expected.items())
        # Sizes adapt to the file, so unrelated families look alike unless the whole class is there.
        is_close = same == len(expected) or same >= _NEAR_TEMPLATE * most
        if all(sizes.values()) and is_close and _is_near(named, same, most):
            match = configs.match(template, sizes, stored.__contains__, {})
            likeness = (named + same) / (2 * most)
            yield NearMiss(match, prefix, mismatch_between(stored, expected), likeness)


def _is_near(named: int, same: int, most: int) -> bool:
    return named + same >= 2 * _NEAR * most or named == most >= _TELLING
