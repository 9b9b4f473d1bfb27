"""Other ways to lay out an input: its rank, the order of its axes, and its grid of patches."""

from collections.abc import Iterator
from math import isqrt, prod

from msgspec.structs import replace

from modinspect.runtime.model.specs import BATCH, LENGTH, SAMPLE_RATE, Spec

FRAMES = 4
_MOST_CLASS_TOKENS = 2


def other_layouts(spec: Spec) -> list[Spec]:
    """Other layouts for the same data, each with the axes of its length or its sides."""
    batch, *rest = spec.shape or (BATCH,)
    layouts: list[tuple[tuple[int, ...], tuple[int, ...]]]
    match rest:
        case []:
            layouts = [((1,), ()), ((LENGTH,), (1,))]
        case [length] if spec.dtype == "int64":
            layouts = [((), ()), ((FRAMES, length), (2,)), ((length, 1), (1,))]
        case [length] if spec.stretch:
            layouts = [((), ()), ((1, length), (2,)), ((length, LENGTH), (1,))]
        case [width]:
            side = round(width**0.5)
            layouts = [((LENGTH, width), (1,))]
            layouts += [((1, side, side), (2, 3))] if side * side == width else []
            layouts += [((), ()), ((width, LENGTH), (2,)), ((LENGTH, LENGTH, width), (1, 2))]
            layouts += [((width, 32, 32), (2, 3))]
        case [first, second]:
            turned = tuple(3 - axis for axis in spec.stretch if axis)
            layouts = [((second,), (1,))] if first == 1 else []  # the model adds the channel
            layouts += [((second, first), turned), ((second,), ()), ((), ())]
            layouts += [((first, 32, 32), (2, 3))] if spec.stretch == (2,) else []
            layouts += [((1, first, second), ()), ((LENGTH, first, second), (1,))]
        case [channels, *sides] if len(sides) == 2:
            layouts = [((*sides,), (1, 2))] if channels == 1 else []
            layouts += [((channels, FRAMES, *sides), (3, 4)), ((FRAMES, *rest), (3, 4))]
            layouts += [((*sides, channels), (1, 2)), ((channels, sides[0]), (2,))]
            layouts += [((SAMPLE_RATE,), (1,))] if channels == 1 else []
        case _:
            layouts = [((rest[1], rest[0], *rest[2:]), spec.stretch[-2:])]
            layouts += [((*rest[1:], rest[0]), (2, 3)), ((rest[0], *rest[-2:]), (2, 3))]
    return [Spec(spec.name, (batch, *shape), spec.dtype, stretch) for shape, stretch in layouts]


def with_tokens(spec: Spec, strides: tuple[int, ...], got: int, wanted: int) -> list[Spec]:
    """Where the input's patches were `got` tokens, the sizes that give `wanted`."""
    if len(strides) < 2 or len(spec.shape) != 2 + len(strides):
        return []
    grid = (size // stride for size, stride in zip(spec.shape[2:], strides, strict=True))
    extra = got - prod(grid)
    if not 0 <= extra <= _MOST_CLASS_TOKENS or wanted <= extra:
        return []
    grids = sorted(_grids(wanted - extra, len(strides)), key=lambda grid: max(grid) / min(grid))
    sizes = (tuple(n * stride for n, stride in zip(g, strides, strict=True)) for g in grids[:3])
    return [replace(spec, shape=(*spec.shape[:2], *each)) for each in sizes]


def _grids(patches: int, axes: int) -> Iterator[tuple[int, ...]]:
    """Rectangles, or stacks of square frames."""
    for side in range(1, isqrt(patches) + 1):
        if axes == 3 and patches % side**2 == 0:
            yield patches // side**2, side, side
        elif axes == 2 and patches % side == 0:
            yield from {(side, patches // side): None, (patches // side, side): None}
