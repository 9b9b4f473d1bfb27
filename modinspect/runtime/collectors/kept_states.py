"""State dicts that a script still holds when an update changes their tensors."""

import weakref
from collections import Counter
from types import FrameType

from torch import Tensor

from modinspect.facts import Place
from modinspect.facts.loads import KeptState
from modinspect.paths import shown
from modinspect.runtime.collectors.loads import Loads, WeightsLoaded
from modinspect.runtime.events import FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.nested import tensors_among
from modinspect.runtime.watching import keeping, stack
from modinspect.runtime.watching.events import AfterUpdate
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.memory import address
from modinspect.runtime.watching.wrapped import WrappedRan

_MOST_READ = 3  # a line whose state is read so often is followed no more
_PASSING_ON = {"detach", "data", "cpu", "to", "float", "contiguous"}  # these may make no copy
_WRAPPERS = ("torch", "peft", "accelerate", "modinspect")


class _Taken:
    def __init__(self, lines: list[tuple[str, int]], step: int) -> None:
        self.lines, self.step = lines, step
        self.place = shown(lines[0][0]), lines[0][1]
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.was_read = self.is_in_series = False
        self.restored_at: Place | None = None

    def addresses(self) -> set[int]:
        return set(map(address, self.tensors.values())) - {0}


class _Keeping(LoopCollector):
    def start(self) -> None:
        self.using(Loads)
        self.outlived: dict[Place, _Taken] = {}
        self.loads_at: set[Place | None] = set()
        self._fresh: list[_Taken] = []
        self._reads: Counter[Place | None] = Counter()

    @on(WrappedRan, "torch.nn:Module.state_dict")
    def took(self, ran: WrappedRan) -> None:
        if ran.raised or ran.kwargs.get("destination") is not None or ran.args[1:]:
            return  # a module fills in its part of another's
        users = list(stack.user_frames())
        if users and _caller() is users[0] and self._reads[stack.user_place()] < _MOST_READ:
            lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in users]
            taken = _Taken(lines, self.loop.steps.taken)
            taken.tensors.update({id(t): t for t in ran.result.values() if type(t) is Tensor})
            self._fresh = [*(each for each in self._fresh if each.tensors), taken]

    @on(FunctionRan)
    def ran(self, ran: FunctionRan) -> None:
        for taken in self._fresh:
            if taken.was_read or self.loop.uses.running():
                continue
            if held := [t for t in tensors_among(*ran.args) if id(t) in taken.tensors]:
                if ran.name in _PASSING_ON and address(ran.result) == address(held[0]):
                    taken.tensors[id(ran.result)] = ran.result
                else:
                    taken.was_read = True
                    self._reads[taken.place] += 1

    @on(AfterUpdate)
    def updated(self, event: AfterUpdate) -> None:
        self._fresh = [taken for taken in self._fresh if taken.tensors]
        if not self._fresh:
            return
        moved = {address(tensor) for tensor in event.tracked.tensors() if tensor.requires_grad}
        for taken in [each for each in self._fresh if each.addresses() & moved]:
            self._fresh.remove(taken)
            if earlier := self.outlived.get(taken.place):
                taken.restored_at = earlier.restored_at
                taken.is_in_series = earlier.is_in_series or (
                    earlier.step < taken.step and bool(earlier.addresses() & moved)
                )
            self.outlived[taken.place] = taken

    @on(WeightsLoaded)
    def loaded(self, event: WeightsLoaded) -> None:
        self.loads_at.add(event.place)
        for taken in self.outlived.values() if not event.filled else ():
            if any(id(tensor) in taken.tensors for tensor in event.unchanged):
                taken.restored_at = event.place


def _caller() -> FrameType | None:
    """A trainer that takes a state for its checkpoint is not the script."""
    for frame in stack.frames():
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _WRAPPERS:
            return frame
    return None


@from_loop
def kept_states(seen: _Keeping) -> tuple[KeptState, ...]:
    found = []
    for place, taken in seen.outlived.items():
        ahead = ((place[0], line) for line in keeping.restoring_lines(*taken.lines[0]))
        unreached = next((each for each in ahead if each not in seen.loads_at), None)
        state = KeptState(
            place=place,
            step=taken.step,
            was_read=taken.was_read,
            as_best=any(keeping.keeps_a_record(*line) for line in taken.lines),
            is_in_series=taken.is_in_series,
            restored_at=taken.restored_at or unreached,
        )
        found.append(state)
    return tuple(found)
