"""Finds a parameter from a tensor that shares its memory, as `p.data` and a state dict's do."""

import weakref
from collections import defaultdict
from typing import Generic, TypeVar

from torch import Tensor, nn

from modinspect.names import join
from modinspect.runtime import private
from modinspect.runtime.watching.readings import has_values

Note = TypeVar("Note")

MOVING = "Module._apply"  # `to` and `half` run it, and it gives each parameter new data


def address(tensor: Tensor) -> int:
    """0 if it has no memory of its own."""
    return tensor.data_ptr() if has_values(tensor) else 0


class Slot:
    """A weak reference to a parameter, through its layer. `swap_tensors` refuses a direct one."""

    def __init__(self, layer: nn.Module, tensor: Tensor) -> None:
        self._layer = weakref.ref(layer)
        self.key, self.shape = id(tensor), tensor.shape

    def __call__(self) -> Tensor | None:
        layer = self._layer()
        own = () if layer is None else private.own_parameters(layer).items()
        return next((tensor for _, tensor in own if id(tensor) == self.key), None)


def slots_of(module: nn.Module) -> dict[str, Slot]:
    return {
        join(fqn, name): Slot(layer, tensor)
        for fqn, layer in nn.Module.named_modules(module, remove_duplicate=False)
        for name, tensor in private.own_parameters(layer).items()
        if tensor is not None and not nn.parameter.is_lazy(tensor)
    }


class ByMemory(Generic[Note]):
    """Notes on parameters, which it does not keep alive. They may move to another device."""

    def __init__(self) -> None:
        self._by_size: defaultdict[int, list[tuple[Slot, Note]]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._by_size)

    def add(self, slot: Slot, note: Note) -> None:
        self._by_size[slot.shape.numel()].append((slot, note))

    def pop(self, tensor: object) -> list[Note]:
        """Those on the parameter of which this tensor is the whole."""
        if not (isinstance(tensor, Tensor) and (start := address(tensor))):
            return []
        found = []
        for reference, note in self._by_size.pop(tensor.numel(), ()):
            if (held := reference()) is not None:
                if address(held) == start:
                    found.append(note)
                else:
                    self._by_size[tensor.numel()].append((reference, note))
        return found
