"""A bounded search for inputs that run, always going on from the try that got furthest."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from modinspect.runtime.inputs.layers import BATCH, Layers
from modinspect.runtime.inputs.repair import Reshaper, other_dtypes
from modinspect.runtime.inputs.specs import Spec

MOST_TRIES = 60
_PATIENCE = 6  # repairs in a row that get no further, before the other starts have a turn

Specs = tuple[Spec, ...]


class Attempt(Struct, frozen=True, kw_only=True):
    specs: Specs
    error: str | None
    calls: int  # how far it got
    failing_module: Any = None
    failing_shapes: tuple[tuple[int | None, ...], ...] = ()
    output_shape: tuple[int | None, ...] | None = None
    needs_values: bool = False  # it failed under --fake, as it would with any input

    @property
    def blames_inputs(self) -> bool:
        return self.error is not None and not self.needs_values


class Search:
    """`given` holds the user's specs by name: their shapes stay, and so does a stated dtype."""

    def __init__(
        self,
        run: Callable[[Specs], Attempt],
        layers: Layers,
        given: dict[str, Spec],
        other_floats: Sequence[str],
    ) -> None:
        self.tried: list[Attempt] = []
        self._run = run
        self._layers = layers
        self._given = given
        self._other_floats = other_floats
        self._reshaper = Reshaper()

    def best(self, starts: Sequence[Specs]) -> Attempt:
        # Later starts wait until the repairs of the first have stopped getting further.
        order = itertools.count()
        queue = [(-(specs is starts[0]), 0, next(order), -1, specs) for specs in starts]
        seen: set[tuple[str, ...]] = set()
        while queue and len(self.tried) + sum(_key(s) not in seen for s in starts) < MOST_TRIES:
            _, stalls, _, calls_before, specs = heapq.heappop(queue)
            if _key(specs) in seen:
                continue
            seen.add(_key(specs))
            attempt, error = self._try(specs)
            if error is None:
                return attempt
            if attempt.needs_values:
                break
            stalls = 0 if attempt.calls > calls_before else stalls + 1
            rank = 1 if stalls > _PATIENCE else -attempt.calls
            for repaired in self._repairs(attempt, error):
                heapq.heappush(queue, (rank, stalls, next(order), attempt.calls, repaired))
        # Text alone may run where text with an image did not.
        for specs in starts:
            if _key(specs) not in seen:
                attempt, error = self._try(specs)
                if error is None:
                    return attempt
        return max(self.tried, key=lambda each: (each.needs_values, not each.error, each.calls))

    def _try(self, specs: Specs) -> tuple[Attempt, str | None]:
        """The attempt, and why it will not do."""
        attempt = self._run(specs)
        self.tried.append(attempt)
        return attempt, attempt.error or _scrambled_batch(attempt, self._given)

    def _repairs(self, attempt: Attempt, error: str) -> Iterator[Specs]:
        specs = attempt.specs
        free = [index for index, spec in enumerate(specs) if spec.name not in self._given]
        asked = attempt.failing_module is not None and self._layers.input_of(attempt.failing_module)
        direct = [index for index in free if specs[index].shape in attempt.failing_shapes]
        if asked:
            for index in reversed(direct):
                yield _with(specs, index, replace(asked, name=specs[index].name))
        for index, spec in enumerate(specs):
            if index in free or self._given[str(spec.name)].dtype is None:
                for other in other_dtypes(spec, error, self._other_floats):
                    yield _with(specs, index, other)
        for index in direct + [index for index in free if index not in direct]:
            for other in self._reshaper.other_shapes(specs[index], error):
                twins = [i for i in free if specs[i].shape == specs[index].shape]
                yield _with(specs, index, other)
                if len(twins) > 1:
                    yield tuple(
                        replace(spec, shape=other.shape, stretch=other.stretch)
                        if i in twins
                        else spec
                        for i, spec in enumerate(specs)
                    )
        if asked and len(specs) == 1 and free:
            yield (replace(asked, name=specs[0].name),)
        if "batch size" in error and len(free) == len(specs):
            yield tuple(replace(spec, shape=(1, *spec.shape[1:])) for spec in specs)


def _scrambled_batch(attempt: Attempt, given: dict[str, Spec]) -> str | None:
    """`x.view(-1, 400)` runs on an image of the wrong size too, and then mixes up the samples."""
    first, shape = attempt.specs[0], attempt.output_shape
    image = len(first.stretch) > 1 and first.name not in given
    if image and shape is not None and len(shape) == 2 and shape[0] != BATCH:
        return f"a batch of {BATCH} became {shape[0]}"
    return None


def _with(specs: Specs, index: int, spec: Spec) -> Specs:
    return (*specs[:index], spec, *specs[index + 1 :])


def _key(specs: Specs) -> tuple[str, ...]:
    return tuple(map(str, specs))
