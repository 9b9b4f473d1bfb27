"""The memory behind a tensor of any kind."""

from typing import TypeGuard

from torch import Tensor, UntypedStorage, nn, strided
from torch.nn.parameter import is_lazy

from modinspect.runtime import private
from modinspect.runtime.private.distributed import local_part


def is_dense(tensor: Tensor) -> bool:
    """Not sparse, ragged or quantized: it has a shape, strides and ordinary elements."""
    return tensor.layout is strided and not (tensor.is_nested or tensor.is_quantized)


def is_ordinary(value: object) -> TypeGuard[Tensor]:
    """A dense tensor or parameter, and of no subclass such as a fake, a lazy one or a DTensor."""
    return (type(value) is Tensor or type(value) is nn.Parameter) and is_dense(value)


def is_hollow(tensor: Tensor) -> bool:
    """It has a shape and no values: it is on the meta device or fake, also inside a DTensor."""
    return tensor.is_meta or isinstance(local_part(tensor), private.FakeTensor)


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold the data of a sparse one, or of a wrapper such as DTensor."""
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        inner = (getattr(tensor, name) for name in flatten()[0])
        return [part for each in inner if isinstance(each, Tensor) for part in dense_parts(each)]
    if "sparse" in str(tensor.layout):
        with private.outside_dispatch_modes():
            return list(private.sparse_parts(tensor.detach()))
    return [] if is_lazy(tensor) else [tensor]


def storages_of(tensor: Tensor) -> list[UntypedStorage]:
    """A storage is one Python object for as long as it lives, so it can be a weak key."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == strided
    try:
        if plain:
            return [tensor.untyped_storage()]
        return [part.untyped_storage() for part in dense_parts(tensor)]
    except NotImplementedError:
        return []  # oneDNN's layout, or a tensor inside vmap
