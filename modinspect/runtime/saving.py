"""The parts of `convert` that need torch: writing a state dict, and trying one on a model."""

import mmap
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import nullcontext, suppress
from math import prod
from typing import Any, BinaryIO

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.parameter import is_lazy

from modinspect.errors import InspectError, describe
from modinspect.formats import copying
from modinspect.names import grouped
from modinspect.report.inventory import Entry, Inventory
from modinspect.runtime import private
from modinspect.runtime.loading.arguments import stored_init
from modinspect.runtime.loading.code import builder_of, load_code
from modinspect.runtime.loading.folders import build_folder
from modinspect.runtime.loading.named_model import named_model
from modinspect.runtime.loading.values import cannot_hold, made, tensor_over
from modinspect.runtime.model.nested import dtype_name
from modinspect.runtime.model.storages import is_ordinary
from modinspect.runtime.model.tree import Tree, type_name, unwrap
from modinspect.runtime.private.versions import versions_in, with_versions
from modinspect.settings.options import Options
from modinspect.settings.targets import Code

_SMALL_BYTES = 1 << 16


def save(
    file: BinaryIO,
    spool: BinaryIO,
    values: Mapping[str, Any],
    views: list[list[str]],
    versions: Mapping[str, int],
    advance: Callable[[int], None],
) -> None:
    """`views` overlap, and stay on one storage. Tensors wait in `spool`, so any size fits."""
    bases = [copying.common_base([values[name] for name in names]) for names in views]
    viewed = {name for names in views for name in names}
    wanted = [base[0] for base in bases if base]
    wanted += [v for name, v in values.items() if name not in viewed and _is_dense(v)]
    starts: dict[Hashable, int] = {}
    for entry in wanted:
        if (key := _key(entry)) not in starts:
            spool.write(bytes(-spool.tell() % 16))
            starts[key] = spool.tell()
            for block in copying.bytes_of(entry.read):
                advance(spool.write(block))
    spool.write(b"\0")  # an empty file cannot be mapped
    spool.flush()
    mapped = mmap.mmap(spool.fileno(), 0)
    tensors = {_key(entry): tensor_over(mapped, starts[_key(entry)], entry) for entry in wanted}

    state = {}
    for names, found in zip(views, bases, strict=True):
        assert found is not None
        for name, offset in zip(names, found[1], strict=True):
            entry = values[name]
            state[name] = tensors[_key(found[0])].as_strided(
                entry.shape, entry.view.strides, offset
            )
    for name, value in values.items():
        if name not in state:
            state[name] = tensors[_key(value)] if _is_dense(value) else made(value)
    torch.save(with_versions({name: state[name] for name in values}, versions), file)


def _key(entry: Entry) -> Hashable:
    return copying.sameness(entry), entry.shape


def _is_dense(value: Any) -> bool:
    return isinstance(value, Entry) and copying.is_dense(value)


def destinations(options: Options, stored: Inventory) -> Iterator["Destination"]:
    """What `--model` names: built with the arguments that the file stores, and then without."""
    named = named_model(options)
    if not isinstance(named, Code):
        yield Destination(build_folder(named, options).module)
        return
    section, init = stored_init(builder_of(named), stored.arguments, options.init)
    first = None
    if init:
        with suppress(InspectError):
            first = load_code(named, replace(options, init=init | options.init))
    if first:
        yield Destination(first.module, built_with=section)
    with suppress(InspectError) if first else nullcontext():
        yield Destination(load_code(named, options).module)


class Destination:
    """The model that the converted weights are for."""

    def __init__(self, module: torch.nn.Module, built_with: str | None = None) -> None:
        self.built_with = built_with  # the section that gave its arguments
        self._model = model = unwrap(module)
        self._state = state = model.state_dict(keep_vars=True)
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        self.name = type_name(model)
        self.keys = list(state)
        self.shapes = {n: None if is_lazy(t) else tuple(t.shape) for n, t in tensors.items()}
        self.dtypes = {name: dtype_name(tensor.dtype) for name, tensor in tensors.items()}
        self.versions = versions_in(state)
        self.ties = [tie for tie in grouped(tensors, lambda n: _memory(tensors[n])) if tie[1:]]
        self.unsaved = Tree(model).unsaved

    def refusal(self, values: Mapping[str, Any], versions: Mapping[str, int]) -> str | None:
        """What a strict load raises. A large tensor is stood in for by zeros that take no room."""
        state = {name: self._stand_in(name, value) for name, value in values.items()}
        try:
            self._model.load_state_dict(with_versions(state, versions), strict=True)
        except Exception as error:
            return describe(error)
        return None

    def _stand_in(self, name: str, value: Any) -> Any:
        if problem := cannot_hold(value):
            raise InspectError(f"{name} cannot be tried on the model: it is {problem}.")
        if _is_dense(value):
            slot = self._state.get(name)
            if isinstance(slot, private.FakeTensor):
                return slot.new_empty(value.shape)
            if prod(value.shape) * copying.itemsize_of(value) > _SMALL_BYTES:
                return torch.zeros((), dtype=getattr(torch, value.dtype)).expand(value.shape)
        return made(value)


def _memory(tensor: Tensor) -> Hashable:
    """Equal for one object, and for two Parameters that are the same view of one storage."""
    if not (is_ordinary(tensor) and tensor.is_cpu and tensor.numel()):
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
