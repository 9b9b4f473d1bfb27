"""The tensors inside whatever a module takes or returns."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from modinspect.report.calls import Value

_OPAQUE = (type(None), bool, int, float, str, bytes, type, nn.Module)
_CODE = (FunctionType, MethodType, ModuleType)
_DEEPEST = 8


def named_tensors(value: Any, name: str | None = None) -> list[tuple[str | None, Tensor]]:
    """The tensors that a call shows, each with its key or field.

    An unknown object gives none of the tensors in its lists and dicts: a key-value cache would
    otherwise list every earlier layer in every call.
    """
    found: list[tuple[str | None, Tensor]] = []
    _collect(value, name, 0, found, set())
    return found


def _collect(
    item: Any,
    path: str | None,
    depth: int,
    found: list[tuple[str | None, Tensor]],
    entered: set[int],
) -> None:
    """Not a closure: one that calls itself is a cycle, which would keep the tensors alive."""
    if isinstance(item, Tensor):
        found.append((path, item))
    elif depth < _DEEPEST and not isinstance(item, _OPAQUE) and id(item) not in entered:
        if not (known := _is_container(item)):
            entered.add(id(item))  # objects often point back at each other
        for key, inner in _members(item):
            if known or isinstance(inner, Tensor) or _is_plain_object(inner):
                named = path if key is None else f"{path}.{key}" if path else key
                _collect(inner, named, depth + 1, found, entered)


def all_tensors(value: Any) -> list[Tensor]:
    """Each tensor once, from inside unknown objects too, such as a distribution."""
    found, seen, pending = [], {}, [(value, 0)]
    while pending:
        item, depth = pending.pop()
        if id(item) in seen or isinstance(item, _OPAQUE):
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            found.append(item)
        elif depth < _DEEPEST:
            pending.extend((inner, depth + 1) for _, inner in reversed(list(_members(item))))
    return found


def tensors_among(*values: Any) -> list[Tensor]:
    """Among a function's or an operator's arguments or results. No object is entered."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and {*map(type, value)} - {int}:
            found += tensors_among(*value)
    return found


def plain_objects(value: Any) -> Iterator[Any]:
    """What `map_tensors` passes on as it is."""
    if _is_container(value):
        for _, inner in _members(value):
            yield from plain_objects(inner)
    elif not isinstance(value, (Tensor, *_OPAQUE)):
        yield value


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of the containers around changed tensors. One tensor given twice stays one."""
    return _mapped(change, {}, value)


def _mapped(change: Callable[[Tensor], Tensor], changed: dict[int, Tensor], item: Any) -> Any:
    if isinstance(item, Tensor):
        if id(item) not in changed:
            changed[id(item)] = change(item)
        return changed[id(item)]
    visit = partial(_mapped, change, changed)
    if isinstance(item, nn.utils.rnn.PackedSequence):
        return item._replace(data=visit(item.data))  # its batch sizes must stay on the CPU
    if not _is_container(item) or not all_tensors(item):
        return copy.copy(item) if type(item) in (list, dict) else item
    if isinstance(item, tuple) and hasattr(item, "_make"):
        return item._make(map(visit, item))
    if isinstance(item, tuple | list | deque):
        return type(item)([visit(inner) for inner in item])
    if isinstance(item, Mapping) and not hasattr(item, "__setitem__"):
        return {key: visit(inner) for key, inner in item.items()}
    clone = copy.copy(item)
    if isinstance(item, Mapping):
        for key, inner in item.items():
            clone[key] = visit(inner)
    else:
        for field, inner in _members(item):
            object.__setattr__(clone, str(field), visit(inner))
    return clone


def value_of(tensor: Tensor, name: str | None = None) -> Value:
    if type(tensor) is Tensor and not tensor.is_nested:
        return Value(tuple(tensor.shape), dtype_name(tensor.dtype), name)
    return Value(shape_of(tensor), dtype_name(tensor.dtype), name)


def shape_of(tensor: Tensor) -> tuple[int | None, ...]:
    """None stands for a ragged or unknown size."""
    if is_lazy(tensor):
        return (None,)
    if tensor.is_nested and tensor.layout == torch.strided:
        return (tensor.size(0), *[None] * (tensor.dim() - 1))
    return tuple(size if isinstance(size, int) else None for size in tensor.shape)


def is_inexact(tensor: Tensor) -> bool:
    """Real or complex floats: the types that round, and that can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def items_of(collection: Any) -> list[Any]:
    """What a built-in collection holds, or a dict's values. A subclass may answer in any way."""
    kind: Any = next(k for k in (tuple, list, dict, set, deque) if isinstance(collection, k))
    return list(dict.values(collection) if kind is dict else kind.__iter__(collection))


def _is_plain_object(item: Any) -> bool:
    return not (isinstance(item, _OPAQUE) or _is_container(item))


def _is_container(item: Any) -> bool:
    return isinstance(item, tuple | list | deque | Mapping) or (
        dataclasses.is_dataclass(item) and not isinstance(item, type)
    )


def _members(item: Any) -> Iterable[tuple[str | None, Any]]:
    if isinstance(item, tuple | list | deque | set):
        fields = getattr(item, "__match_args__", ())  # of a named tuple
        items = items_of(item)
        return zip(fields if len(fields) == len(items) else [None] * len(items), items, strict=True)
    if isinstance(item, Mapping):
        # The text of any other key may hold an address, which would differ from run to run.
        return [(str(k) if isinstance(k, str | int) else None, v) for k, v in item.items()]
    if isinstance(item, _CODE):
        return ()
    if dataclasses.is_dataclass(item):
        return [(field.name, getattr(item, field.name, None)) for field in dataclasses.fields(item)]
    # Not through getattr, which an object may answer in any way.
    held = dict(vars(item)) if type(item).__dictoffset__ else {}
    return (held | {slot.__name__: inner for slot, inner in filled_slots(item)}).items()


def filled_slots(item: Any) -> list[tuple[MemberDescriptorType, Any]]:
    found = []
    for base in type(item).__mro__:
        for slot in vars(base).values() if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    found.append((slot, slot.__get__(item)))
    return found
