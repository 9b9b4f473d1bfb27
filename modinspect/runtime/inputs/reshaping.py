"""From the error that a guessed input caused, other shapes and types for that input."""

import re
from collections.abc import Iterable, Iterator, Sequence
from math import gcd, prod

from msgspec.structs import replace

from modinspect.runtime.inputs.layouts import FRAMES, other_layouts, with_tokens
from modinspect.runtime.model.specs import BATCH, Spec

# Pooling rounds down, so several sizes may fit. People mean one of these.
_USUAL_SIDES = (8, 16, 28, 32, 48, 64, 84, 96, 112, 128, 160, 192, 224, 256, 299, 384, 512)
_LARGEST_INPUT, _SMALLEST_SIDE, _LARGEST_SIDE = 1 << 24, 4, 1024

_CHANNELS = r"to have (?P<wanted>\d+) (channels|features), but got (?P<got>\d+)"
_WIDTHS = (
    _CHANNELS,
    r"cannot be multiplied \(\d+x(?P<got>\d+) and (?P<wanted>\d+)x",
    r"same reduction dim, but got \[\d+, (?P<got>\d+)\] X \[(?P<wanted>\d+)",
    r"size of tensor a \((?P<got>\d+)\) must match the size of tensor b \((?P<wanted>\d+)\)",
    r"size of the tensor \((?P<got>\d+)\) must match the existing size \((?P<wanted>\d+)\)",
    r"broadcast a dimension of length (?P<wanted>\d+).*shape.*?(?P<got>\d+), \d+\]",
    r"size (?P<wanted>\d+) for operand \d+ which does not broadcast with .* size (?P<got>\d+)",
    r"normalized_shape=\[(?P<wanted>\d+)\].* size ?\[[\d, ]*?(?P<got>\d+)\]",
    r"should contain (?P<got>\d+) elements not (?P<wanted>\d+)",
)
_TWO_SHAPES = r"output with shape \[(.*?)\] doesn't match the broadcast shape \[(.*?)\]"
_BAD_VIEW = r"shape '\[(.*?)\]' is invalid for input of size (\d+)"
_TOO_SMALL = (
    r"too small|too short|Kernel size can't be greater|more than 1 (value|spatial)|[Pp]adding size"
    r"|smaller than|at least \d|k out of range|greater than 0|expected 0 < n_fft|maximum size"
)
_UNEVEN = r"Sizes of tensors must match|divisible|size of tensor a"
_MULTIPLE = r"(?:divisible by|multiple of|chunks of)\D{0,30}(\d+)"
_CHUNKS = r"axis of length (\d+) in chunks of (\d+)"
_PAST_A_TABLE = r"index out of range|out of bounds"
_WANTS_IDS = r"Long|\bInt\b|int64|indices|integer|index tensor"
_WANTS_BOOL = r"^(?!.*indices).*\b[Bb]ool(ean)?\b"
_WANTS_FLOAT = r"Float|Half|Double|float|[Cc]omplex|same dtype|mixed dtype"
_WRONG_RANK = (
    r"values to unpack|elements in a list|(tuple|list) index|too many indices"
    r"|\d-?[dD]\b|dim|number of elements"
)
_WANTED_RANK = (
    r"values to unpack \(expected (\d)|len\(dims\) = (\d)|(\d)D \(batched\)"
    r"|(?:[Ee]xpect(?:ed|s)?|be|have) (?:an? )?(\d)[- ]?(?:[dD]\b|dim)"
)


def other_dtypes(spec: Spec, error: str, other_floats: Sequence[str]) -> Iterator[Spec]:
    """`other_floats` are those of a model whose weights are not all of one type."""
    floats = ((_WANTS_FLOAT, dtype) for dtype in (None, *other_floats))
    for pattern, dtype in ((_WANTS_IDS, "int64"), (_WANTS_BOOL, "bool"), *floats):
        if dtype != spec.dtype and re.search(pattern, error):
            yield replace(spec, dtype=dtype)


def odds_in(error: str) -> tuple[int, int]:
    """The size that an operator got and the one that it wanted, or zeros."""
    for pattern in _WIDTHS:
        if match := re.search(pattern, error):
            return int(match["got"]), int(match["wanted"])
    if match := re.search(_TWO_SHAPES, error):
        pairs = zip(_numbers(match[1])[::-1], _numbers(match[2])[::-1], strict=False)
        return next(((got, wanted) for got, wanted in pairs if got != wanted), (0, 0))
    if match := re.search(_BAD_VIEW, error):
        sizes = [int(size) for size in re.findall(r"-?\d+", match[1])]
        return int(match[2]), prod(BATCH if size == -1 else size for size in sizes)
    return 0, 0


class Reshaper:
    """Remembers which sizes were too small or too large, so that a search closes in."""

    def __init__(self, strides: tuple[int, ...]) -> None:
        """`strides` are those of the layer that cuts the input into patches, if there is one."""
        self._strides = strides
        self._bounds: dict[tuple[object, ...], tuple[int, float]] = {}

    def other_shapes(
        self, spec: Spec, error: str, odds: tuple[int, int], stated: Sequence[int]
    ) -> list[Spec]:
        """The failing code got one of `odds` and wanted the other. It names the sizes `stated`."""
        (got, wanted), ranks = odds, other_layouts(spec)
        too_small, channels = re.search(_TOO_SMALL, error), re.search(_CHANNELS, error)
        rank, unit = _number_in(_WANTED_RANK, error), _number_in(_MULTIPLE, error)
        specs = [
            *_batch_first(spec),
            *_rearranged(spec, error),
            *[each for each in ranks if len(each.shape) == rank != len(spec.shape)][:2],
            *_swapped(spec, [(got, wanted)] if got else []),
        ]
        if spec.stretch:
            side = spec.shape[spec.stretch[0]]
            specs += with_tokens(spec, self._strides, got, wanted)
            if (cut := re.search(_CHUNKS, error)) and (length := int(cut[1])):
                specs.append(_with_side(spec, side * int(cut[2]) // gcd(length, int(cut[2]))))
            if unit:
                specs.append(_with_side(spec, max(-(-side // unit), 2) * unit))
            if (got and not channels) or too_small:
                specs += self._resized(spec, wanted / got if got else 2 ** len(spec.stretch))
            if got and not channels and len(spec.stretch) == 1:
                # Tokens may have been joined to it, or a table may be shorter than it.
                specs += [_with_side(spec, side + wanted - got), _with_side(spec, side // 4)]
            if too_small and len(spec.shape) == 5 and 2 not in spec.stretch:
                specs.append(_with_sizes(spec, [2], 2 * spec.shape[2]))  # more frames
            if re.search(_PAST_A_TABLE, error):
                specs.append(_with_side(spec, side // 2))
            if re.search(_UNEVEN, error):
                specs.append(_with_side(spec, 2 ** side.bit_length()))
        if got:
            specs += _scaled(spec, got, wanted)
            specs += self._resized(spec, wanted / got) if channels and spec.stretch else []
        if not got and re.search(_WRONG_RANK, error):
            specs += ranks[:2]
        if not all(odds_in(error)) and not too_small:
            # A message's last words hold the numbers that matter: "... 3 channels, but got 1".
            quoted = list(dict.fromkeys(reversed(_numbers(error))))
            specs += _swapped(spec, [(a, b) for a in quoted[:3] for b in quoted[:3] if a != b])
            specs += _with_stated(spec, list(dict.fromkeys((*stated, *quoted))))
        specs += [*_swapped(spec, [(wanted, got)] if got else []), *ranks]
        return [each for each in dict.fromkeys(specs) if each != spec and _is_sensible(each)]

    def _resized(self, spec: Spec, growth: float) -> list[Spec]:
        side = spec.shape[spec.stretch[0]]
        key = (spec.name, spec.dtype, _with_side(spec, 0).shape)
        small, large = self._bounds.get(key, (0, float("inf")))
        small, large = (max(small, side), large) if growth > 1 else (small, min(large, side))
        self._bounds[key] = small, large
        estimate = side * growth ** (1 / len(spec.stretch))
        usual = [size for size in _USUAL_SIDES if small < size < large and len(spec.stretch) > 1]
        sides = [min(usual, key=lambda size: abs(size - estimate))] if usual else []
        if growth == 4 and spec.shape[1] == 3 and 224 in usual and estimate > 128:
            sides.insert(0, 224)  # what most models for photographs were published for
        if not small < round(estimate) < large:
            estimate = small + 1 if large == float("inf") else (small + large) // 2
        sides += [round(estimate)] if small < round(estimate) < large else []
        return [_with_side(spec, side) for side in sides]


def _number_in(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    return int(match[match.lastindex or 0]) if match else 0


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"(?<![\w.#-])\d+\b", text)]


def _is_sensible(spec: Spec) -> bool:
    sides = [spec.shape[axis] for axis in spec.stretch] if len(spec.stretch) > 1 else []
    in_bounds = all(_SMALLEST_SIDE <= side <= _LARGEST_SIDE for side in sides)
    return in_bounds and prod(spec.shape) <= _LARGEST_INPUT and min(spec.shape, default=1) > 0


def _free_axes(spec: Spec) -> list[int]:
    """All but the batch."""
    return [axis for axis in range(len(spec.shape)) if axis != (spec.stretch == (0,))]


def _batch_first(spec: Spec) -> Iterator[Spec]:
    """A model may turn its input round for a layer that wants the sequence first."""
    if spec.stretch == (0,) and len(spec.shape) > 1:
        yield replace(spec, shape=(spec.shape[1], spec.shape[0], *spec.shape[2:]), stretch=(1,))


def _rearranged(spec: Spec, error: str) -> Iterator[Spec]:
    """An image that the model takes with its channels last, or as the frames of a video."""
    batch, *rest = spec.shape or (BATCH,)
    if not rest or spec.stretch != tuple(range(2, len(spec.shape))) or not spec.stretch:
        return
    moved = (f"to have {rest[0]} channels, but got {size} " for size in rest[1:])
    if any(message in error for message in moved):
        shape = (batch, *rest[1:], rest[0])
        yield replace(spec, shape=shape, stretch=tuple(axis - 1 for axis in spec.stretch))
    if re.search(rf"[Ee]xpected {len(spec.shape) + 1}\b.*(got|found) {len(spec.shape)}\b", error):
        shape = (batch, FRAMES, *rest)
        yield replace(spec, shape=shape, stretch=tuple(axis + 1 for axis in spec.stretch))


def _swapped(spec: Spec, pairs: list[tuple[int, int]]) -> Iterator[Spec]:
    """Where the first of a pair is one of the input's own sizes, the second in its place."""
    for old, new in pairs:
        axes = [axis for axis in _free_axes(spec) if spec.shape[axis] == old]
        fixed = [axis for axis in axes if axis not in spec.stretch]
        for chosen in (fixed[-1:], fixed, [axis for axis in axes if axis in spec.stretch]):
            yield _with_sizes(spec, chosen, new)


def _scaled(spec: Spec, got: int, wanted: int) -> Iterator[Spec]:
    """The model may have flattened an axis, repeated it, or joined something to it."""
    axes = [axis for axis in _free_axes(spec) if axis not in spec.stretch] or _free_axes(spec)
    for axis in reversed(axes):
        size = spec.shape[axis]
        in_proportion = [size * wanted // got] if size * wanted % got == 0 else []
        joined = [size + wanted - got, size + (wanted - got) // 2]
        sizes = in_proportion + joined if spec.stretch else joined + in_proportion
        yield from (_with_sizes(spec, [axis], new) for new in sizes)
    if spec.dtype == "int64" and len(spec.shape) == 2:
        yield Spec(spec.name, spec.shape[:1], spec.dtype)  # one id a sample


def _with_stated(spec: Spec, numbers: list[int]) -> Iterator[Spec]:
    fixed = [[axis] for axis in _free_axes(spec) if axis not in spec.stretch]
    own = [spec.shape[axis] for axis in _free_axes(spec)]
    for number in sorted((n for n in numbers if n not in own), key=lambda n: n == 1)[:5]:
        places = [list(spec.stretch), *fixed]
        for axes in places if number > 4 else reversed(places):
            yield _with_sizes(spec, axes, number)
    if len(spec.stretch) == 2 and len(new := [n for n in numbers if n not in spec.shape]) > 1:
        for height, width in (new[:2], new[1::-1]):
            yield _with_sizes(_with_side(spec, height), spec.stretch[1:], width)


def _with_sizes(spec: Spec, axes: Iterable[int], size: int) -> Spec:
    chosen = set(axes)
    return replace(spec, shape=tuple(size if a in chosen else s for a, s in enumerate(spec.shape)))


def _with_side(spec: Spec, side: int) -> Spec:
    return _with_sizes(spec, spec.stretch, side)
