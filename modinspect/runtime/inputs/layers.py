"""The input that a layer asks for, told from its class and its weights."""

from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from modinspect.runtime.inputs.specs import Spec
from modinspect.runtime.model.tree import Tree, own_tensors, type_name

BATCH = 2  # BatchNorm refuses one in train mode
LENGTH = 16
_RECURRENT = {"RNN", "LSTM", "GRU"}
_ATTENTION = {"MultiheadAttention"}
_EMBEDDINGS = {"Embedding", "EmbeddingBag"}
_LARGE_MODEL = 1_000_000

# For models whose layers say nothing, such as frozen ones.
FALLBACKS = (
    Spec(None, (BATCH, LENGTH), None, (1,)),
    Spec(None, (BATCH, 3, 32, 32), None, (2, 3)),
    Spec(None, (BATCH, 1, 64), None, (2,)),
    Spec(None, (BATCH, LENGTH), "int64", (1,)),
)


class Layers:
    def __init__(self, tree: Tree) -> None:
        self._modules = tree.modules
        sequential = (m for m in tree.modules if _kinds(m) & (_RECURRENT | _ATTENTION))
        self._over_time = next(sequential, None)
        self.is_recurrent = any(_kinds(module) & _RECURRENT for module in tree.modules)
        self.is_batch_first = getattr(self._over_time, "batch_first", True)
        sizes = (t.numel() for m in tree.modules for t in own_tensors(m) if not is_lazy(t))
        self._large = sum(sizes) > _LARGE_MODEL

    def first_inputs(self, most: int = 4) -> list[Spec]:
        """What the first few layers would take, in order of registration."""
        specs: dict[Spec, None] = {}
        for module in self._modules:
            if len(specs) < most and (spec := self.input_of(module)):
                specs[spec] = None
        return list(specs)

    def fewest_rows(self) -> int | None:
        """The size of the smallest embedding table: any id under it is in range in all."""
        tables = (_weight(m) for m in self._modules if _kinds(m) & _EMBEDDINGS)
        return min((table.shape[0] for table in tables if table is not None), default=None)

    def input_of(self, module: Any) -> Spec | None:
        kinds, weight = _kinds(module), _weight(module)
        if weight is None:
            return None
        if kinds & _EMBEDDINGS:
            return Spec(None, (BATCH, LENGTH), "int64", (1,))
        if any("Conv" in kind for kind in kinds) and weight.dim() > 2:
            transposed = any("Transpose" in kind for kind in kinds)
            channels = (
                weight.shape[0] if transposed else weight.shape[1] * getattr(module, "groups", 1)
            )
            return self._image(channels, weight.dim() - 2, transposed)
        if kinds & {"BatchNorm2d", "BatchNorm3d"}:
            return self._image(weight.shape[0], 2 if "BatchNorm2d" in kinds else 3, False)
        if weight.dim() == 2 or kinds & {"LayerNorm", "BatchNorm1d", "RMSNorm"}:
            return self._features(weight.shape[-1])
        return None

    def _image(self, channels: int, axes: int, seed_of_image: bool) -> Spec:
        if seed_of_image:
            size = 1
        elif axes == 2:
            size = 28 if channels == 1 else 224 if self._large and channels == 3 else 32
        else:
            size = 128 if axes == 1 else 16
        return Spec(None, (BATCH, channels, *[size] * axes), None, tuple(range(2, 2 + axes)))

    def _features(self, width: int) -> Spec:
        if self._over_time is None:
            return Spec(None, (BATCH, width))
        if self.is_batch_first:
            return Spec(None, (BATCH, LENGTH, width), None, (1,))
        return Spec(None, (LENGTH, BATCH, width), None, (0,))


def _kinds(module: Any) -> set[str]:
    return {type_name(module), *(cls.__name__ for cls in type(module).__mro__)}


def _weight(module: Any) -> Tensor | None:
    if not own_tensors(module) and not hasattr(module, "parametrizations"):
        return None
    if hasattr(module, "parametrizations"):
        # Reading `weight` would run the parametrization, which may change its state.
        originals = getattr(module.parametrizations, "weight", None)
        return max(own_tensors(originals), key=Tensor.numel) if originals is not None else None
    tensors = [tensor for tensor in own_tensors(module) if not is_lazy(tensor) and tensor.dim()]
    if _kinds(module) & {"LayerNorm", "RMSNorm", "BatchNorm1d", "BatchNorm2d", "BatchNorm3d"}:
        return next(iter(tensors), None)
    matrices = [tensor for tensor in tensors if tensor.dim() > 1]
    if hasattr(module, "weight_v"):
        return max(matrices, key=Tensor.numel, default=None)
    return next(iter(matrices), None)
