"""Broadcasts in a loop: those that go into its loss, and those that are summed up into a score."""

from torch import Tensor

from modinspect.facts.losses import Broadcast
from modinspect.names import grouped
from modinspect.runtime.collectors.learned import Learned, Tags
from modinspect.runtime.collectors.losses import (
    ELEMENTWISE,
    Losses,
    broadcast_shape,
    differ_by_an_axis_of_one,
    pairs_are_meant,
)
from modinspect.runtime.events import FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.nested import tensors_among
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.models import Model

_MATCHING = ("eq", "__eq__", "ne", "__ne__", "isclose", "__and__", "logical_and")
_SUBTRACTING = ("sub", "subtract")
_CASTING = (
    *("float", "double", "int", "long", "to", "type", "type_as", "cpu", "detach", "data"),
    *("view", "reshape", "flatten", "squeeze", "contiguous", "clone"),
)
_MEASURING = ("abs", "pow", "square", "lt", "le", "__lt__", "__le__")
_TOTALLING = ("sum", "mean", "count_nonzero")


class _Suspect:
    def __init__(self, broadcast: Broadcast, *, is_score: bool) -> None:
        self.broadcast = broadcast
        self.is_score = is_score  # the mean of plain differences is the same for every pairing
        self.is_totalled = self.is_table = False


class _Metrics(LoopCollector):
    def start(self) -> None:
        self.losses, self._learned = self.using(Losses), self.using(Learned)
        self.suspects: dict[Broadcast, _Suspect] = {}
        self._tags: Tags[_Suspect] = Tags()

    @on(FunctionRan, *_MATCHING, *_SUBTRACTING, *ELEMENTWISE)
    def compared(self, ran: FunctionRan) -> None:
        pair = [each for each in ran.args[:2] if isinstance(each, Tensor) and not each.is_nested]
        if len(pair) < 2 or not differ_by_an_axis_of_one(*pair):
            return
        predictions = list(filter(self._learned.is_learned, pair))
        if len(predictions) != 1 or (ran.name in _SUBTRACTING and pairs_are_meant(ran.name, *pair)):
            return
        broadcast = Broadcast(
            site=self.losses.site(ran.name.strip("_"), predictions[0]),
            shapes=(tuple(pair[0].shape), tuple(pair[1].shape)),
            result=broadcast_shape(*pair),
            in_metric=True,
        )
        fresh = _Suspect(broadcast, is_score=ran.name not in _SUBTRACTING)
        suspect = self.suspects.setdefault(broadcast, fresh)
        suspect.is_totalled |= not ran.result.dim()
        if ran.result.dim():
            self._tags.set(ran.result, suspect)

    @on(FunctionRan)
    def ran(self, ran: FunctionRan) -> None:
        if not self._tags.by_id or not tensors_among(ran.result):
            return
        for tensor in tensors_among(*ran.args):
            if (suspect := self._tags.get(tensor)) is None:
                continue
            if ran.name in _TOTALLING and not ran.result.dim():
                suspect.is_totalled = True
            elif ran.name in (*_CASTING, *_MEASURING, "div", "mul") and tensor is ran.args[0]:
                suspect.is_score |= ran.name in _MEASURING
                suspect.is_table |= any(
                    t.shape == tensor.shape for t in tensors_among(*ran.args[1:])
                )
                self._tags.set(ran.result, suspect)
            else:
                suspect.is_table = True


@from_loop
def broadcasts(metrics: _Metrics, model: Model) -> tuple[Broadcast, ...]:
    """One output of the wrong shape is one fault, however many lines use it."""
    loop, in_losses = metrics.loop, metrics.losses.broadcasts
    scores = (
        s for s in metrics.suspects.values() if s.is_score and s.is_totalled and not s.is_table
    )
    found = [*in_losses] or [suspect.broadcast for suspect in scores]
    if not found:
        loop.require_backward()
    own = (each for each in found if loop.home_of(each.site.producer_id) is model)
    groups = grouped(own, lambda each: (each.site.producer_id or each.site.place, each.result))
    return tuple(min(alike, key=lambda each: each.site.place or ()) for alike in groups)
