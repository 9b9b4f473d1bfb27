"""Trained matrices that are equal before the first update."""

from torch import Tensor, nn

from modinspect.facts.loads import EqualStart
from modinspect.names import grouped
from modinspect.runtime.collectors.loads import Loads
from modinspect.runtime.events import BeforeBackward
from modinspect.runtime.events.bus import on
from modinspect.runtime.watching.fingerprints import on_host, sample
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.memory import address

_FEW_VALUES = 3  # as zeros, identities and fixed filters have


class _Starts(LoopCollector):
    def start(self) -> None:
        self.loads = self.using(Loads)
        self.samples: dict[int, tuple[tuple[int, ...], int, Tensor]] = {}

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        if self.loop.steps.taken or self.loop.running_pass is None:
            return
        for key, leaf in self.loop.running_pass.leaves.items():
            is_matrix = isinstance(leaf, nn.Parameter) and leaf.dim() > 1
            if is_matrix and key not in self.samples and address(leaf):
                self.samples[key] = tuple(leaf.shape), address(leaf), sample(leaf).float()


@from_loop
def equal_starts(seen: _Starts) -> tuple[EqualStart, ...]:
    seen.loop.require_backward()
    trained = seen.loop.optimizers.held()
    homes = seen.loop.homes()
    keys = [key for key in homes if key in seen.samples and key in trained]
    keys = list({seen.samples[key][1]: key for key in keys}.values())  # one for each memory
    values = dict(zip(keys, on_host(seen.samples[key][2] for key in keys), strict=True))
    found = []
    for same in grouped(keys, lambda key: (seen.samples[key][0], values[key].numpy().tobytes())):
        if same[1:] and len(values[same[0]].unique()) > max(_FEW_VALUES, len(values[same[0]]) / 4):
            titles, names = zip(*(homes[key] for key in same), strict=True)
            if len(set(titles)) > 1:
                names = tuple(f"{title}.{name}" for title, name in zip(titles, names, strict=True))
            if seen.loads.ever_filled.isdisjoint(same):
                found.append(EqualStart(titles[-1], names))
    return tuple(found)
