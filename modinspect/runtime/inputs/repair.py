"""From the error that a guessed input caused, the inputs to try next."""

import re
from collections.abc import Iterator, Sequence
from math import prod

from msgspec.structs import replace

from modinspect.runtime.inputs.layers import BATCH, LENGTH
from modinspect.runtime.inputs.specs import Spec

# Pooling rounds down, so several sizes may fit. People mean one of these.
_USUAL_SIDES = (8, 16, 28, 32, 48, 64, 84, 96, 112, 128, 160, 192, 224, 256, 299, 384, 512)
_FRAMES = 4
_LARGEST_INPUT = 1 << 23

_WIDTHS = (
    r"cannot be multiplied \(\d+x(?P<got>\d+) and (?P<wanted>\d+)x",
    r"same reduction dim, but got \[\d+, (?P<got>\d+)\] X \[(?P<wanted>\d+)",
    r"size of tensor a \((?P<got>\d+)\) must match the size of tensor b \((?P<wanted>\d+)\)",
    r"broadcast a dimension of length (?P<wanted>\d+).*shape.*?(?P<got>\d+), \d+\]",
    r"size (?P<wanted>\d+) for operand \d+ which does not broadcast with .* size (?P<got>\d+)",
    r"a batch of (?P<wanted>\d+) became (?P<got>\d+)",
)
_BAD_VIEW = r"shape '\[(.*?)\]' is invalid for input of size (\d+)"
_TOO_SMALL = (
    r"too small|too short|Kernel size can't be greater|more than 1 (value|spatial)|Padding size"
)
_UNEVEN = r"Sizes of tensors must match|divisible"
_PAST_A_TABLE = r"index out of range|out of bounds"
_WANTS_IDS = r"Long|\bInt\b|int64|indices|integer|index tensor"
_WANTS_BOOL = r"\b[Bb]ool(ean)?\b"
_WANTS_FLOAT = r"Float|Half|Double|float|[Cc]omplex|same dtype|mixed dtype"
_WRONG_RANK = (
    r"values to unpack|elements in a list|(tuple|list) index|too many indices"
    r"|\d-?[dD]\b|dim|number of elements"
)


def other_dtypes(spec: Spec, error: str, other_floats: Sequence[str]) -> Iterator[Spec]:
    """`other_floats` are those of a model whose weights are not all of one type."""
    floats = ((_WANTS_FLOAT, dtype) for dtype in (None, *other_floats))
    for pattern, dtype in ((_WANTS_IDS, "int64"), (_WANTS_BOOL, "bool"), *floats):
        if dtype != spec.dtype and re.search(pattern, error):
            yield replace(spec, dtype=dtype)


class Reshaper:
    """Remembers which sizes were too small or too large, so that a search closes in."""

    def __init__(self) -> None:
        self._bounds: dict[tuple[object, ...], tuple[int, float]] = {}

    def other_shapes(self, spec: Spec, error: str) -> Iterator[Spec]:
        got, wanted = _sizes_at_odds(error)
        candidates = [*_rearranged(spec, error), *_swapped(spec, got, wanted, error)]
        if spec.stretch and (got or re.search(_TOO_SMALL, error)):
            candidates += self._resized(spec, wanted / got if got else 2 ** len(spec.stretch))
        if spec.stretch and re.search(_PAST_A_TABLE, error):
            candidates.append(_with_side(spec, spec.shape[spec.stretch[0]] // 2))
        if spec.stretch and re.search(_UNEVEN, error):
            candidates.append(_with_side(spec, 2 ** spec.shape[spec.stretch[0]].bit_length()))
        if got and spec.shape and not spec.stretch:
            # Joined to another input before the layer, or flattened.
            for share in (1, 2):
                candidates.append(_with_last(spec, spec.shape[-1] + (wanted - got) // share))
            if spec.shape[-1] * wanted % got == 0:
                candidates.append(_with_last(spec, spec.shape[-1] * wanted // got))
        if got and spec.dtype == "int64" and len(spec.shape) == 2:
            candidates.append(Spec(spec.name, spec.shape[:1], spec.dtype))  # one id a sample
        if not got and re.search(_WRONG_RANK, error):
            candidates += _other_ranks(spec)
        for candidate in candidates:
            if 0 < prod(candidate.shape) <= _LARGEST_INPUT and min(candidate.shape, default=1) > 0:
                yield candidate

    def _resized(self, spec: Spec, growth: float) -> list[Spec]:
        side = spec.shape[spec.stretch[0]]
        key = (spec.name, spec.dtype, _with_side(spec, 0).shape)
        small, large = self._bounds.get(key, (0, float("inf")))
        small, large = (max(small, side), large) if growth > 1 else (small, min(large, side))
        self._bounds[key] = small, large
        estimate = side * growth ** (1 / len(spec.stretch))
        usual = [size for size in _USUAL_SIDES if small < size < large and len(spec.stretch) > 1]
        if usual:
            return [_with_side(spec, min(usual, key=lambda size: abs(size - estimate)))]
        if not small < round(estimate) < large:
            estimate = small + 1 if large == float("inf") else (small + large) // 2
        return [_with_side(spec, round(estimate))] if small < round(estimate) < large else []


def _sizes_at_odds(error: str) -> tuple[int, int]:
    """The size that an operator got and the one that it wanted, or zeros."""
    for pattern in _WIDTHS:
        if match := re.search(pattern, error):
            return int(match["got"]), int(match["wanted"])
    if match := re.search(_BAD_VIEW, error):
        sizes = [int(size) for size in re.findall(r"-?\d+", match[1])]
        return int(match[2]), prod(BATCH if size == -1 else size for size in sizes)
    return 0, 0


def _rearranged(spec: Spec, error: str) -> Iterator[Spec]:
    """An image that the model takes with its channels last, or as the frames of a video."""
    batch, *rest = spec.shape or (BATCH,)
    if not rest or spec.stretch != tuple(range(2, len(spec.shape))) or not spec.stretch:
        return
    if f"to have {rest[0]} channels" in error:
        shape = (batch, *rest[1:], rest[0])
        yield replace(spec, shape=shape, stretch=tuple(axis - 1 for axis in spec.stretch))
    if re.search(rf"[Ee]xpected {len(spec.shape) + 1}\b.*(got|found) {len(spec.shape)}\b", error):
        shape = (batch, _FRAMES, *rest)
        yield replace(spec, shape=shape, stretch=tuple(axis + 1 for axis in spec.stretch))


def _swapped(spec: Spec, got: int, wanted: int, error: str) -> Iterator[Spec]:
    """Where the message quotes one of the input's own sizes, try its other numbers there."""
    # A message's last words hold the numbers that matter: "... to have 3 channels, but got 1".
    numbers = list(dict.fromkeys(int(n) for n in reversed(re.findall(r"(?<![\w.#-])\d+\b", error))))
    pairs = [(got, wanted)] if got else [(a, b) for a in numbers[:3] for b in numbers[:3] if a != b]
    batch_axis = 1 if spec.stretch == (0,) else 0
    for old, new in pairs:
        axes = [axis for axis, size in enumerate(spec.shape) if size == old and axis != batch_axis]
        fixed = [axis for axis in axes if axis not in spec.stretch]
        for chosen in filter(None, (fixed, [axis for axis in axes if axis in spec.stretch])):
            shape = tuple(new if axis in chosen else size for axis, size in enumerate(spec.shape))
            yield replace(spec, shape=shape)


def _other_ranks(spec: Spec) -> list[Spec]:
    batch, *rest = spec.shape or (BATCH,)
    if len(rest) == 1 and not spec.stretch:
        side = round(rest[0] ** 0.5)
        image = [(batch, 1, side, side)] if side * side == rest[0] else []
        shapes = [(batch, LENGTH, *rest), *image, (batch,)]
    elif len(rest) > 1 and rest[0] == 1:
        shapes = [(batch, *rest[1:])]  # the model adds the channel itself
    else:
        shapes = [(batch,), (batch, rest[-1])] if rest else [(batch, LENGTH)]
    stretched = len(spec.stretch) or 1
    return [
        Spec(spec.name, shape, spec.dtype, _stretch(shape, spec, stretched)) for shape in shapes
    ]


def _stretch(shape: tuple[int, ...], old: Spec, count: int) -> tuple[int, ...]:
    if len(shape) == 3 and not old.stretch:
        return (1,)
    return (
        tuple(range(len(shape) - count, len(shape))) if old.stretch and len(shape) > count else ()
    )


def _with_side(spec: Spec, side: int) -> Spec:
    shape = tuple(side if axis in spec.stretch else size for axis, size in enumerate(spec.shape))
    return replace(spec, shape=shape)


def _with_last(spec: Spec, size: int) -> Spec:
    return replace(spec, shape=(*spec.shape[:-1], size))
