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
from modinspect.formats.derived import Dequantized, Sparse
from modinspect.formats.storages import Dense
from modinspect.names import grouped, join
from modinspect.report.inventory import Entry, Inventory, Opaque
from modinspect.runtime import private
from modinspect.runtime.loading.arguments import stored_init
from modinspect.runtime.loading.code import builder_of, load_code
from modinspect.runtime.loading.folders import build_folder, download
from modinspect.runtime.model.nested import dtype_name
from modinspect.runtime.model.tree import type_name, unwrap
from modinspect.runtime.private import quantized
from modinspect.runtime.private.versions import versions_in, with_versions
from modinspect.settings.options import Options
from modinspect.settings.targets import Code, Hub, parse_target

_SMALL_BYTES = 1 << 16
_INTEGERS = {"qint8": torch.int8, "quint8": torch.uint8, "qint32": torch.int32}


def cannot_hold(value: Any) -> str | None:
    """What in an entry or a plain value this torch could not load with `weights_only`."""
    if isinstance(value, Entry):
        if not isinstance(getattr(torch, str(value.dtype), None), torch.dtype):
            return f"{value.dtype}, which torch {torch.__version__} lacks"
        return None if value.read else value.layout
    if isinstance(value, Opaque):
        return None if _dtype_named(value) else value.kind
    if isinstance(value, dict):
        value = list(value.values())
    return (
        next(filter(None, map(cannot_hold, value)), None)
        if isinstance(value, list | tuple)
        else None
    )


def _dtype_named(value: Opaque) -> torch.dtype | None:
    found = vars(torch).get(value.kind.removeprefix("torch.")) if value.is_name else None
    return found if isinstance(found, torch.dtype) else None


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
            for block in copying.bits_of(entry.read):
                advance(spool.write(block.data))
    spool.write(b"\0")  # an empty file cannot be mapped
    spool.flush()
    mapped = mmap.mmap(spool.fileno(), 0)
    tensors = {_key(entry): _over(mapped, starts[_key(entry)], entry) for entry in wanted}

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
            state[name] = tensors[_key(value)] if _is_dense(value) else _made(value)
    torch.save(with_versions({name: state[name] for name in values}, versions), file)


def _key(entry: Entry) -> Hashable:
    return copying.sameness(entry), entry.shape


def _is_dense(value: Any) -> bool:
    return isinstance(value, Entry) and copying.is_dense(value)


def _over(buffer: Any, start: int, entry: Entry, dtype: torch.dtype | None = None) -> Tensor:
    dtype, shape = dtype or getattr(torch, str(entry.dtype)), entry.shape or ()
    if not prod(shape):
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(buffer, dtype=dtype, count=prod(shape), offset=start).view(shape)


def _made(value: Any) -> Any:
    """A value in memory, with a tensor for each entry in it."""
    match value:
        case Entry(read=Sparse() as read):
            parts = [_made(part) for part in read.parts]
            if value.layout == "sparse_coo":
                coo: Any = torch.sparse_coo_tensor
                return coo(*parts, value.shape, is_coalesced=read.coalesced, check_invariants=True)
            compressed: Any = torch.sparse_compressed_tensor
            layout = getattr(torch, str(value.layout))
            return compressed(*parts, value.shape, layout=layout, check_invariants=True)
        case Entry(read=Dequantized() as read):
            integers = _made(read.dense)
            if read.axis is None:
                return quantized.per_tensor(integers, read.scale, read.zero)
            scales, zeros = (torch.as_tensor(_made(each)) for each in (read.scale, read.zero))
            return quantized.per_channel(integers, scales, zeros, read.axis)
        case Dense():
            entry = Entry(name="", kind="unknown", shape=value.shape, dtype=value.dtype, read=value)
            return _over(_bytes_of(value), 0, entry, _INTEGERS.get(value.dtype))
        case Entry():
            return _over(_bytes_of(value.read), 0, value)
        case Opaque():
            return _dtype_named(value)
        case dict():
            return {key: _made(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(_made, value))
    return value


def _bytes_of(read: Any) -> bytearray:
    return bytearray().join(block.tobytes() for block in copying.bits_of(read))


def destinations(options: Options, stored: Inventory) -> Iterator["Destination"]:
    """What `--model` names: built with the arguments that the file stores, and then without."""
    named = parse_target(options.model or "")
    if not isinstance(named, Code):
        folder = download(named, replace(options, fake=True)) if isinstance(named, Hub) else named
        yield Destination(build_folder(folder, options).module)
        return
    function = builder_of(named)
    section, init = (function and stored_init(function, stored.arguments)) or ("", {})
    init = {n: v for n, v in init.items() if options.init.keys().isdisjoint((n, n.split(".")[0]))}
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
        self.unsaved = {
            join(fqn, name)
            for fqn, inner in model.named_modules(remove_duplicate=False)
            for name in private.unsaved_buffers(inner)
        }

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
        return _made(value)


def _memory(tensor: Tensor) -> Hashable:
    """Equal for one object, and for two Parameters that are the same view of one storage."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not plain or tensor.device.type != "cpu" or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
