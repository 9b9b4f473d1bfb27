"""The inventory of a live model."""

from collections.abc import Iterable, Iterator
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from modinspect.names import join
from modinspect.report.inventory import CHUNK_ELEMENTS, Entry, View
from modinspect.report.tensors import Kind, ModuleInfo
from modinspect.runtime import private
from modinspect.runtime.model.equality import as_array
from modinspect.runtime.model.nested import dtype_name
from modinspect.runtime.model.parallel import stand_ins
from modinspect.runtime.model.shards import placed, sharded_entry
from modinspect.runtime.model.source import class_source
from modinspect.runtime.model.tree import Tree, type_name
from modinspect.runtime.private.distributed import class_before_fsdp, is_dtensor

_PLAIN = (nn.Parameter, Tensor)


def entries_of(tree: Tree, *, gradients: bool = False) -> tuple[Entry, ...]:
    """`gradients` says that a backward pass has just run, from no gradients."""
    tensors: Iterable[tuple[str, Kind, Tensor]] = tree.tensors()
    if sharded := stand_ins(tree):
        tensors = ((name, kind, sharded.get(id(held), held)) for name, kind, held in tensors)
    entries = [entry_of(name, kind, tensor, gradients) for name, kind, tensor in tensors]
    packing = set(filter(_may_pack, tree.classes))
    for fqn, module in tree.named if packing else ():
        if type(module) in packing:
            for name, weight in private.packed_weights(module):
                entry = entry_of(join(fqn, name), "parameter", weight, gradients)
                entries.append(replace(entry, trainable=False))
    return tuple(placed(entries))


def modules_of(tree: Tree) -> tuple[ModuleInfo, ...]:
    infos = []
    sources = {cls: class_source(class_before_fsdp(cls)) for cls in tree.classes}
    for module in tree.modules:
        names = tree.names[id(module)]
        file, line = sources[type(module)]
        aliases = tuple(names[1:]) if len(names) > 1 else ()
        infos.append(
            ModuleInfo(fqn=names[0], type=type_name(module), aliases=aliases, file=file, line=line)
        )
    return tuple(infos)


def entry_of(name: str, kind: Kind, tensor: Tensor, gradients: bool = False) -> Entry:
    plain = type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested
    on_cpu, (dtype, size, is_quantized) = tensor.is_cpu, _dtype_facts(tensor.dtype)
    if not plain or is_quantized or (not on_cpu and tensor.is_meta):
        return _unusual_entry(name, kind, tensor, gradients)
    if on_cpu or tensor.is_cuda:
        # By address, since two storages can lie over the same memory.
        view = View("cpu" if on_cpu else tensor.device, tensor.data_ptr(), tensor.stride(), size)
    else:
        view = _view_in_storage(tensor)  # on MPS, for one, data_ptr() is a handle and no address
    return Entry(
        name=name,
        kind=kind,
        shape=tuple(tensor.shape),
        dtype=dtype,
        view=view,
        identity=id(tensor),
        trainable=tensor.requires_grad,
        has_grad=tensor.is_leaf and tensor.grad is not None if gradients else None,
        shared_memory=on_cpu and tensor.untyped_storage().is_shared(),
        read=MethodType(_chunks, tensor),  # a third of the objects that a partial makes
    )


@cache
def _dtype_facts(dtype: torch.dtype) -> tuple[str, int, bool]:
    """Its name, its bytes, and whether it is quantized. Each question to a tensor takes longer."""
    name = dtype_name(dtype)
    return name, dtype.itemsize, name.startswith("q")


def _unusual_entry(name: str, kind: Kind, tensor: Tensor, gradients: bool) -> Entry:
    entry = Entry(
        name=name,
        kind=kind,
        shape=None,
        dtype=dtype_name(tensor.dtype),
        identity=id(tensor),
        trainable=tensor.requires_grad,
        has_grad=tensor.is_leaf and tensor.grad is not None if gradients else None,
    )
    if is_lazy(tensor):
        return replace(entry, layout="lazy")
    if tensor.is_nested:
        return replace(entry, layout="nested")
    entry = replace(entry, shape=tuple(tensor.shape))
    if tensor.layout != torch.strided:
        layout = str(tensor.layout).removeprefix("torch.")
        parts = private.sparse_parts(tensor.detach()) if "sparse" in layout else ()
        return replace(entry, layout=layout, nbytes=sum(part.nbytes for part in parts) or None)

    if is_dtensor(tensor):
        return sharded_entry(entry, tensor, _chunks)

    view = _view_in_storage(tensor)
    if isinstance(tensor, private.FakeTensor):
        return replace(entry, view=view)
    if tensor.is_meta:
        return replace(entry, view=view, layout="meta")
    if tensor.is_quantized:
        # Unpacking makes a new tensor each time, and its id could be used again.
        read = partial(_chunks, tensor)
        return replace(entry, view=view, identity=None, layout="quantized", read=read)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return replace(entry, layout=type(tensor).__name__)  # a wrapper, with no data of its own
    inner = entry_of(name, kind, tensor.as_subclass(Tensor))
    return replace(entry, view=inner.view, read=inner.read, layout=type(tensor).__name__)


def _view_in_storage(tensor: Tensor) -> View:
    size = tensor.element_size()
    return View(
        private.storage_id(tensor), int(tensor.storage_offset()) * size, tensor.stride(), size
    )


def _may_pack(cls: type) -> bool:
    """A quantized layer keeps its weights in a C++ object instead of in parameters."""
    return "quantized" in cls.__module__ or issubclass(cls, torch.jit.ScriptModule)


def _chunks(tensor: Tensor) -> Iterator[NDArray[Any]]:
    whole = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach()
    yield from map(as_array, whole.reshape(-1).split(CHUNK_ELEMENTS))
