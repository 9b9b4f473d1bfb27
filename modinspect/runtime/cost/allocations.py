"""Follows each storage that a step makes, from its first operator until it is freed."""

from collections import Counter
from collections.abc import Iterable
from math import inf
from weakref import ref

from msgspec import Struct
from torch import Tensor, UntypedStorage, is_grad_enabled, nn

from modinspect.report.cost import Part, Phase
from modinspect.runtime.cost.workspaces import workspace
from modinspect.runtime.model.nested import tensors_among
from modinspect.runtime.model.storages import storages_of
from modinspect.runtime.recording.operators import OperatorRan, operator_name
from modinspect.runtime.recording.recorder import Frame

Place = tuple[str | None, Phase, str]  # a module and an operator


class _Allocation(Struct, eq=False):
    storage: ref[UntypedStorage]
    part: Part
    sizes: list[tuple[int, int]]  # its bytes from each moment on, which end with 0 once it is freed
    held: bool = False  # by the model or the caller, and not made by the step

    def size_at(self, moment: int) -> int:
        return next(size for since, size in reversed(self.sizes) if since <= moment)


class Allocations:
    """An operator listener. A moment is the number of operators that have run."""

    def __init__(self) -> None:
        self.now = 0
        self.live = self.peak = self.peak_moment = self._peak_workspace = 0
        self.peak_frame: Frame | None = None
        self.peak_phase: Phase = "forward"
        self.back_in_model = inf  # the moment at which backward reaches a call
        self.operators: dict[int, str] = {}  # by id, as hashing an operator runs Python
        self.highs: dict[Place, int] = {}  # the most bytes at each place
        self._all: list[_Allocation] = []
        self._alive: dict[int, _Allocation] = {}  # by id(storage)
        self._gathered: set[_Allocation] = set()

    def hold(self, tensors: Iterable[Tensor], part: Part) -> None:
        """Count these tensors' storages, from now on if they are new, as this part."""
        for tensor in tensors:
            for storage in storages_of(tensor):
                allocation = self._update(storage, part)
                allocation.part, allocation.held = part, True
        self._note_peak(None, self.peak_phase)

    def ran(self, ran: OperatorRan) -> None:
        operator, frame, phase = ran.operator, ran.frame, ran.phase
        self.now += 1
        if (name := self.operators.get(id(operator))) is None:
            name = self.operators[id(operator)] = operator_name(operator)
        if phase == "backward" and frame is not None:
            self.back_in_model = min(self.back_in_model, self.now)
        # In backward, only a checkpoint that recomputes has gradients enabled.
        part: Part = "activations" if phase == "forward" or is_grad_enabled() else "temporaries"
        for tensor in tensors_among(*ran.args, *ran.kwargs.values()):
            for storage in storages_of(tensor):
                # What is read before any operator made it was there all along, like a cached mask.
                allocation = self._update(storage, "weights")
                if isinstance(tensor, nn.Parameter):
                    if not allocation.held:
                        allocation.part = "weight_copies"
                    if name == "aten._to_copy":
                        part = "weight_copies"
                if allocation.part == "weight_copies":
                    self._gathered.add(allocation)
        for tensor in tensors_among(ran.result):
            for storage in storages_of(tensor):
                self._update(storage, part)
        # Linear adds its bias in place, unless a dispatch mode such as ours is watching.
        if not (name == "aten.add" and frame and frame.type == "Linear" and phase == "forward"):
            passing = workspace(name, ran.args, ran.result)
            self._note_peak(frame, phase, passing)
            place = frame.fqn if frame else None, phase, name
            if self.live + passing > self.highs.get(place, 0) and name != "aten.detach":
                self.highs[place] = min(self.live + passing, self.peak)

    def parts_at_peak(self) -> Counter[Part]:
        parts = self._parts_at(self.peak_moment)
        parts["temporaries"] += self._peak_workspace
        return parts

    def parts_now(self) -> Counter[Part]:
        self._drop_released()
        return self._parts_at(self.now + 1)

    def _parts_at(self, moment: int) -> Counter[Part]:
        parts: Counter[Part] = Counter()
        for allocation in self._all:
            parts[allocation.part] += allocation.size_at(moment)
        return parts

    def _update(self, storage: UntypedStorage, part: Part) -> _Allocation:
        key = id(storage)
        allocation = self._alive.get(key)
        if allocation is None:
            freed = ref(storage, lambda _: self._resize(self._alive.pop(key), 0, self.now + 1))
            allocation = self._alive[key] = _Allocation(freed, part, [(-1, 0)])
            self._all.append(allocation)
        size = storage.nbytes()
        if type(size) is not int or size != allocation.sizes[-1][1]:
            self._resize(allocation, size if isinstance(size, int) else 0, self.now)
        return allocation

    def _resize(self, allocation: _Allocation, size: int, moment: int) -> None:
        if change := size - allocation.sizes[-1][1]:
            self.live += change
            allocation.sizes.append((moment, size))

    def _note_peak(self, frame: Frame | None, phase: Phase, passing: int = 0) -> None:
        if self.live + passing > self.peak:
            self._drop_released()
        if self.live + passing > self.peak:
            self.peak, self.peak_moment = self.live + passing, self.now
            self.peak_frame, self.peak_phase, self._peak_workspace = frame, phase, passing

    def _drop_released(self) -> None:
        """FSDP releases a gathered weight by resizing its storage, which no operator shows."""
        for allocation in list(self._gathered):
            storage = allocation.storage()
            if storage is None or not storage.nbytes():
                self._gathered.discard(allocation)
                self._resize(allocation, 0, self.now)
