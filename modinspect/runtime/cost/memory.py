"""The bytes that each call returns, and those that it saves for backward."""

from typing import Any
from weakref import ref

from msgspec import Struct
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from modinspect.runtime import private
from modinspect.runtime.model.nested import named_tensors
from modinspect.runtime.model.storages import storages_of
from modinspect.runtime.private.operators import view_base
from modinspect.runtime.recording.recorder import Frame, Recorder


class Outputs:
    """A recorder's listener. A storage counts for the first call that returns it as its own."""

    def __init__(self) -> None:
        self._given: dict[Frame, Any] = {}
        self._returned: dict[ref[UntypedStorage], tuple[int, int]] = {}

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._given[frame] = (args, kwargs) if kwargs else args

    def exited(self, frame: Frame, output: Any) -> None:
        given = _storages_in(self._given.pop(frame))
        for storage in _storages_in(output):
            if storage not in given:
                self._returned.setdefault(ref(storage), (frame.id, storage.nbytes()))

    def sizes(self, state: set[UntypedStorage]) -> list[tuple[int, int]]:
        """Pairs of a call's id and bytes."""
        return [size for storage, size in self._returned.items() if storage() not in state]


class _Packed(Struct, weakref=True):
    frame: Frame | None
    tensor: Tensor
    version: int


class Saved:
    """Within `hooks()`, notes what autograd saves. A storage counts for the first to save it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._packed: list[ref[_Packed]] = []

    def hooks(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(self._pack, _unpack)

    def sizes(self, state: set[UntypedStorage]) -> list[tuple[int, int]]:
        """Pairs of a call's id and bytes, for what is held now: a dropped result frees its own."""
        seen, sizes = set(state), []
        for weak in self._packed:
            packed = weak()
            # FSDP gathers a layer's parameters only while it runs, so `state` lacks them.
            if packed and packed.frame and not _is_parameter(packed.tensor):
                for storage in storages_of(packed.tensor):
                    if storage not in seen:
                        seen.add(storage)
                        sizes.append((packed.frame.id, storage.nbytes()))
        return sizes

    def _pack(self, tensor: Tensor) -> _Packed:
        # A node that held its own result would never be freed.
        node = tensor.grad_fn
        newest = node and private.sequence_number(node) + 1 >= private.next_sequence_number()
        kept = tensor.detach() if newest else tensor
        packed = _Packed(self._recorder.open_frame(), kept, private.version(tensor))
        self._packed.append(ref(packed))
        return packed


def upset_by_hooks(error: str | None) -> bool:
    """Whether a step would have gone otherwise without `Saved`. torch.func refuses such hooks."""
    return error is not None and "saved tensor hooks" in error


def _unpack(packed: _Packed) -> Tensor:
    # Autograd leaves this check out where there are hooks.
    if private.version(packed.tensor) != packed.version:
        raise RuntimeError("a tensor was changed in place under saved tensor hooks")
    return packed.tensor


def _is_parameter(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter or type(view_base(tensor)) is nn.Parameter


def _storages_in(value: Any) -> list[UntypedStorage]:
    if type(value) is tuple and len(value) == 1:
        value = value[0]
    if isinstance(value, Tensor):
        return storages_of(value)
    return [storage for _, tensor in named_tensors(value) for storage in storages_of(tensor)]
