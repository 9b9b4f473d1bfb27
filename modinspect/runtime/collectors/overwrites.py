"""Loaded weights that are initialised again before anything has read them."""

from collections.abc import Iterator
from types import FrameType

from torch import nn

from modinspect.facts import Place
from modinspect.facts.loads import Overwrite
from modinspect.runtime.collectors.loads import Loads, WeightsLoaded
from modinspect.runtime.events import BeforeBackward, FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import ModelCalled
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.memory import MOVING, ByMemory, Slot

# The other functions of nn.init end in one of these, or in `copy_`.
_INITIALISERS = ("normal_", "uniform_", "kaiming_uniform_", "constant_", "zero_", "fill_")


class _Matrix:
    def __init__(self, slot: Slot, load: list["_Matrix"]) -> None:
        self.tensor, self.load = slot, load
        self.was_read = self.is_overwritten = self.is_blanket = False
        self.place: Place | None = None


class _Overwriting(LoopCollector):
    def start(self) -> None:
        self.ever_filled = self.using(Loads).ever_filled
        self.loads: list[tuple[Place | None, type, list[_Matrix]]] = []
        self._unread: ByMemory[_Matrix] = ByMemory()
        self._overwritten: ByMemory[_Matrix] = ByMemory()
        self._called: set[int] = set()

    @on(WeightsLoaded)
    def loaded(self, event: WeightsLoaded) -> None:
        if self.loop.steps.passes:
            return
        load: list[_Matrix] = []
        for slot in {each.key: each for each in event.filled if each.shape[1:]}.values():
            load.append(_Matrix(slot, load))
            self._unread.add(slot, load[-1])
        self.loads.append((event.place, type(event.module), load))
        self._called.clear()

    @on(FunctionRan, *_INITIALISERS)
    def initialised(self, ran: FunctionRan) -> None:
        for matrix in self._unread.pop(ran.result) if self._unread else ():
            if not matrix.was_read:
                # The line with `apply` is the cause, and not the function that it is given.
                applying = (f for f in stack.frames() if f.f_code is nn.Module.apply.__code__)
                outermost = [None, *applying][-1]
                matrix.is_overwritten, matrix.place = True, stack.user_place(outermost)
                matrix.is_blanket = outermost is not None and _reaches_all(outermost, matrix.load)
                self._overwritten.add(matrix.tensor, matrix)

    @on(FunctionRan, "copy_", "clone", "set data")
    def copied(self, ran: FunctionRan) -> None:
        """The values live on in a copy, and a copy into a weight may bring them back."""
        if not (self._unread or self._overwritten) or not ran.args:
            return
        if ran.name == "set data" and stack.is_running(MOVING):
            return
        for matrix in self._unread.pop(ran.args[0] if ran.name == "clone" else ran.args[:2][-1]):
            matrix.was_read = True
        if ran.name == "copy_":
            if any(frame.f_globals is vars(nn.init) for frame in stack.frames()):
                self.initialised(ran)
            else:
                self._unread.pop(ran.result)
                for matrix in self._overwritten.pop(ran.result):
                    matrix.is_overwritten = False

    @on(ModelCalled)
    def called(self, event: ModelCalled) -> None:
        if self._unread and id(event.use.model) not in self._called:
            self._called.add(id(event.use.model))
            own = event.use.model.parameter_ids()
            for *_, load in self.loads:
                for matrix in load:
                    matrix.was_read |= id(matrix.tensor()) in own

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        self._unread, self._overwritten = ByMemory(), ByMemory()


def _reaches_all(applying: FrameType, load: list[_Matrix]) -> bool:
    if any(matrix.is_blanket for matrix in load):
        return True
    own = set(map(id, stack.local_variables(applying)["self"].parameters()))
    return all(id(tensor) in own for matrix in load if (tensor := matrix.tensor()) is not None)


def _rebuilt(
    seen: _Overwriting, place: Place | None, kind: type, load: list[_Matrix]
) -> Iterator[Overwrite]:
    """The loaded weights are gone, unread. Does a new model of their class and sizes train?"""
    for model, title in seen.loop.titles.items() if len(seen.loads) == 1 else ():
        own = {name: t for name, t in model.parameters().items() if t.dim() > 1}
        is_alike = [t.shape for t in own.values()] == [matrix.tensor.shape for matrix in load]
        if is_alike and type(model.root) is kind and model.has_backward:
            if seen.ever_filled.isdisjoint(map(id, own.values())):
                yield Overwrite(
                    loaded_at=place,
                    place=place,
                    model=title,
                    loaded=tuple(own),
                    overwritten=tuple(own),
                    is_blanket=True,
                    is_rebuilt=True,
                )
            return


@from_loop
def overwrites(seen: _Overwriting) -> tuple[Overwrite, ...]:
    found: list[Overwrite] = []
    for place, kind, load in seen.loads:
        if load and not any(matrix.was_read or matrix.tensor() is not None for matrix in load):
            found += _rebuilt(seen, place, kind, load)
        hit = {id(matrix.tensor()): matrix for matrix in load if matrix.is_overwritten}
        loaded = {id(matrix.tensor()) for matrix in load}
        for model, title in seen.loop.titles.items() if hit else ():
            keys = {name: id(tensor) for name, tensor in model.parameters().items()}
            if names := tuple(name for name, key in keys.items() if key in hit):
                overwrite = Overwrite(
                    loaded_at=place,
                    place=hit[keys[names[0]]].place,
                    model=title,
                    loaded=tuple(name for name, key in keys.items() if key in loaded),
                    overwritten=names,
                    is_blanket=hit[keys[names[0]]].is_blanket,
                )
                found.append(overwrite)
                break
    return tuple(found)
