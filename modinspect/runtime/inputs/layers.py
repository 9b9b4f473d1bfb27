"""The input that a layer asks for, told from its class, its weights and the sizes stated."""

from collections.abc import Iterable
from functools import cache, cached_property
from math import prod
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from modinspect.runtime.inputs.stated import Stated
from modinspect.runtime.model.specs import BATCH, LENGTH, SAMPLE_RATE, Spec
from modinspect.runtime.model.tree import Tree, own_tensors, type_name

_RECURRENT = {"RNN", "LSTM", "GRU"}
_ATTENTION = {"MultiheadAttention"}
_EMBEDDINGS = {"Embedding", "EmbeddingBag"}
_NORMS = {"LayerNorm", "RMSNorm", "BatchNorm1d", "BatchNorm2d", "BatchNorm3d"}
_FIELD_OFFSETS = ("offsets", "categories_offset", "category_offsets")
_LARGE_MODEL = 1_000_000
_LONGEST_TEXT = 128
_FRAMES = 16


class Layers:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.stated = Stated(tree)
        self._input_of = cache(self._asked_by)
        sequential = (m for m in tree.modules if _kinds(m) & (_RECURRENT | _ATTENTION))
        self._over_time = next(sequential, None)
        self.is_recurrent = any(_kinds(module) & _RECURRENT for module in tree.modules)
        self.is_batch_first = getattr(self._over_time, "batch_first", True)
        size = sum(t.numel() for m in tree.modules for t in own_tensors(m) if not is_lazy(t))
        self._large = size > _LARGE_MODEL
        # A small classifier of grey images is most often one of digits.
        classifies = any("Linear" in _kinds(module) for module in tree.modules)
        self._grey_side = 28 if classifies and size < 2 * _LARGE_MODEL else 64
        strides = (getattr(m, "stride", ()) for m in tree.modules if _weight(m) is not None)
        self.strides = self.stated.patch or next((s for s in strides if type(s) is tuple and s), ())

    def first_inputs(self, among: Iterable[Any] | None = None, most: int = 4) -> list[Spec]:
        """What the first few layers would take, in order of registration."""
        specs: dict[Spec, None] = {}
        for module in self._tree.modules if among is None else among:
            if len(specs) < most and (spec := self._input_of(module)):
                specs[spec] = None
        return list(specs)

    def starts_with_ids(self) -> bool:
        return any(spec.dtype == "int64" for spec in self.first_inputs(most=1))

    def fallbacks(self) -> list[Spec]:
        """For models whose layers say nothing, such as frozen ones."""
        signal = Spec(None, (BATCH, 1, 64), None, (2,))
        return [Spec(None, (BATCH, LENGTH), None, (1,)), self.image(), signal, self.text()]

    @cached_property
    def fewest_rows(self) -> int | None:
        """The size of the smallest embedding table: any id under it is in range in all."""
        if any(hasattr(m, name) for m in self._tree.modules[:8] for name in _FIELD_OFFSETS):
            return 2  # several fields share one table, and each has only a few of its rows
        tables = (_weight(m) for m in self._tree.modules if _kinds(m) & _EMBEDDINGS)
        return min((table.shape[0] for table in tables if table is not None), default=None)

    def _asked_by(self, module: Any) -> Spec | None:
        kinds, weight = _kinds(module), _weight(module)
        if weight is None:
            return None
        if kinds & _EMBEDDINGS:
            return self.text()
        if any("Conv" in kind for kind in kinds) and weight.dim() > 2:
            axes = min(weight.dim() - 2, 3)
            if any("Transpose" in kind for kind in kinds):  # it grows an image from a seed
                return _planes(weight.shape[0], (1,) * axes)
            channels = weight.shape[1] * getattr(module, "groups", 1)
            stride = getattr(module, "stride", None)
            is_patches = isinstance(stride, tuple) and stride[-1] == weight.shape[-1] > 1
            return self._with_axes(channels, axes, weight.shape[-1] if is_patches else None)
        if kinds & {"BatchNorm2d", "BatchNorm3d"}:
            return self._with_axes(weight.shape[0], 2 if "BatchNorm2d" in kinds else 3)
        if weight.dim() == 2 or kinds & _NORMS:
            return self._features(weight.shape[-1])
        return None

    def cut_into_patches(self) -> list[Spec]:
        """The input of a model that flattens each patch for its first layer."""
        patch, asked = self.stated.patch, self.first_inputs(most=50)
        widths = (spec.shape[-1] for spec in asked if len(spec.shape) <= 3)
        fits = (width // prod(patch) for width in widths if patch and width % prod(patch) == 0)
        return [self._with_axes(channels, len(patch), patch[-1]) for channels in fits][:1]

    def text(self) -> Spec:
        stated = self.stated.length
        length = stated if stated and stated <= _LONGEST_TEXT else LENGTH
        rows = next(iter(self.stated.positions), length)
        return Spec(None, (BATCH, min(length, rows) if rows > 1 else length), "int64", (1,))

    def image(self, channels: int | None = None, patch: int | None = None) -> Spec:
        channels = channels or self._few_channels()
        sides = self.stated.sides or (self.stated.side_for_patches(patch),)
        if sides[0] is None:
            photo = channels == 3 and (self._large or (patch or 0) >= 14)
            side = 224 if photo else self._grey_side if channels == 1 else 32
            sides = (max(side // patch, 4) * patch if patch else side,)
        return _planes(channels, (*sides, *sides)[-2:])

    def video(self, channels: int | None = None, patch: int | None = None) -> Spec:
        batch, channels, height, width = self.image(channels, patch).shape
        if height == 224 and not (self.stated.sides or patch):
            height = width = 112
        frames = self.stated.frames or _FRAMES
        return Spec(None, (batch, channels, frames, height, width), None, (3, 4))

    def _few_channels(self) -> int:
        """`channels` may also be the width of the model."""
        return self.stated.channels if (self.stated.channels or 5) <= 4 else 3  # type: ignore[return-value]

    def _with_axes(self, channels: int, axes: int, patch: int | None = None) -> Spec:
        sides = self.stated.sides or ()
        if axes == 1:
            is_sound = channels <= 2 and (self.stated.is_audio or max(self.strides, default=1) > 2)
            usual = SAMPLE_RATE if is_sound else 128
            return _planes(
                channels, (self.stated.length or self.stated.side_for_patches(patch, 1) or usual,)
            )
        if axes == 2:
            return self.image(channels, patch)
        if len(sides) == 3:
            return _planes(channels, sides)
        if channels == 3 or self.stated.frames:
            return self.video(channels, patch)
        side = sides[0] if sides else self.stated.side_for_patches(patch, 3)
        return _planes(channels, (side or (32 if self._large else 16),) * 3)

    def _features(self, width: int) -> Spec:
        length = self.stated.length if (self.stated.length or 0) <= 1024 else None
        if self._over_time is None and (longest := self.stated.size("max_seq_len(gth)?")):
            return Spec(None, (BATCH, min(longest, LENGTH), width), None, (1,))
        if self._over_time is None:
            return Spec(None, (BATCH, width))
        if self.is_batch_first:
            return Spec(None, (BATCH, length or LENGTH, width), None, (1,))
        return Spec(None, (length or LENGTH, BATCH, width), None, (0,))


def _planes(channels: int, sides: tuple[Any, ...]) -> Spec:
    return Spec(None, (BATCH, channels, *sides), None, tuple(range(2, 2 + len(sides))))


def _kinds(module: Any) -> set[str]:
    return {type_name(module), *(cls.__name__ for cls in type(module).__mro__)}


def _weight(module: Any) -> Tensor | None:
    if hasattr(module, "parametrizations"):
        # Reading `weight` would run the parametrization, which may change its state.
        originals = getattr(module.parametrizations, "weight", None)
        return max(own_tensors(originals), key=Tensor.numel) if originals is not None else None
    tensors = [tensor for tensor in own_tensors(module) if not is_lazy(tensor) and tensor.dim()]
    if tensors and _kinds(module) & _NORMS:
        return tensors[0]
    matrices = [tensor for tensor in tensors if tensor.dim() > 1]
    if hasattr(module, "weight_v"):
        return max(matrices, key=Tensor.numel, default=None)
    return next(iter(matrices), None)
