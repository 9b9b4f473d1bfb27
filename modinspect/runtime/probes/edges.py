"""The first call in which two runs differ, found from the values at each call's edges."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from modinspect.runtime import private
from modinspect.runtime.model.equality import plain
from modinspect.runtime.model.nested import named_tensors
from modinspect.runtime.recording.recorder import Frame, Listener, Recorder

_SMALL = 1 << 14  # elements


class Edges(Listener):
    """Sketches of what goes into each call of one run, and of what comes out."""

    def __init__(self) -> None:
        # By the call, and by which of its edges this is, since routing may leave other calls out.
        # Each has the call whose own work came just before it.
        self.sketches: dict[tuple[str, int], tuple[Frame, list[Tensor]]] = {}
        self._counts: Counter[str] = Counter()

    def watch(self, recorder: Recorder) -> AbstractContextManager[Any]:
        return recorder.listening(self)

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if frame.parent is not None:
            self._add(frame.parent, frame, (args, kwargs))

    def exited(self, frame: Frame, output: Any) -> None:
        self._add(frame, frame, output)

    def sketch(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [thinned(tensor, 16) for tensor in tensors]

    def first_call(self, other: "Edges", differs: Callable[[Tensor, Tensor], bool]) -> Frame | None:
        for edge, (worker, mine) in self.sketches.items():
            if edge in other.sketches and any(map(differs, mine, other.sketches[edge][1])):
                return worker
        return None

    def _add(self, worker: Frame, frame: Frame, values: Any) -> None:
        self._counts[frame.fqn] += 1
        # What lies inside vmap cannot be read once that has ended.
        tensors = (t for _, t in named_tensors(values) if not private.is_inside_transform(t))
        with private.unwatched():
            if kept := self.sketch(map(plain, tensors)):
                self.sketches[frame.fqn, self._counts[frame.fqn]] = worker, kept


def thinned(tensor: Tensor, features: int) -> Tensor:
    """A copy that is not large. The first two axes may be samples or positions, and stay whole."""
    if tensor.dim() > 2 and tensor.numel() > _SMALL:
        tensor = tensor.flatten(2)
        # An odd stride does not keep to one column of an image.
        tensor = tensor[:, :, :: (tensor.shape[2] // features) | 1]
    return tensor.clone()
