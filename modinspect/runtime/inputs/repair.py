"""From a try that failed, the sets of inputs to try next."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from modinspect.names import parent
from modinspect.runtime.inputs.arguments import UNKNOWN_KEY, Arguments
from modinspect.runtime.inputs.attempts import Attempt
from modinspect.runtime.inputs.reshaping import Reshaper, odds_in, other_dtypes
from modinspect.runtime.inputs.roles import LENGTHS, NODES, TARGETS
from modinspect.runtime.model.specs import BATCH, Spec, Specs

_MISSING_KEY = r"KeyError: '?([\w-]+)'?$|Keys? '?([\w-]+)'? not found"
_WANTS_DICT = (
    r"invalid data type 'str'|too many indices for tensor of dimension|__contains__ only supports"
    r"|'Tensor' object has no attribute '(get|keys|items|pop)'|\b(be|a|type) (dict|Dict|mapping)"
    r"|must be a mapping"
)
_WANTS_LIST = r"\b(be|expects?|expected) an? (list|tuple|sequence)|must be (list|tuple) of Tensors"
_OF_AN_OBJECT = ("boxes", "labels", "masks", "keypoints")
_MOST_ARGUMENTS = 6


class Repairer:
    """`fixed` holds, by name, the specs whose shapes stay. So does a dtype that they state."""

    def __init__(
        self, arguments: Arguments, fixed: Mapping[str, Spec], other_floats: Sequence[str]
    ) -> None:
        self._arguments, self._fixed, self._other_floats = arguments, fixed, other_floats
        self._reshaper = Reshaper(arguments.layers.strides)
        self._failures: set[tuple[object, ...]] = set()

    def is_amiss(self, attempt: Attempt) -> bool:
        """Whether inputs that ran are plainly not what the model is meant for."""
        guessed = (str(spec.name) for spec in attempt.specs if spec.name not in self._fixed)
        targets = {name for name in guessed if TARGETS.search(self._arguments.role(name))}
        return bool(self._scrambled_batch(attempt) or targets & attempt.broadcast)

    def repairs(self, attempt: Attempt) -> Iterator[tuple[int, Specs]]:
        """Each with how far-fetched it is."""
        specs, error, arguments = attempt.specs, attempt.error or "", self._arguments
        free = [spec for spec in specs if spec.name not in self._fixed]
        added = [*self._other_structures(attempt, free), *self._further_arguments(attempt)]
        yield from enumerate(added)
        # Cross-attention with no context attends to its own input, and fails on its width.
        closed = arguments.ways_in(specs)
        unset = (name for name in dict.fromkeys(attempt.unset) if name in closed)
        yield from ((1, arguments.added(name, attempt)) for name in unset)

        # Other shapes do not cure what no input caused, or what they have left the same before.
        failure = error, attempt.reach, attempt.numbers, *(spec.name for spec in specs)
        if attempt.ignores_shapes or (failure in self._failures and not attempt.suspects):
            yield from ((2, arguments.added(name, attempt)) for name in closed)
            return
        self._failures.add(failure)

        # The first input has usually been through some layers, so a later one is likelier wrong.
        direct = [spec for spec in specs if spec.shape in attempt.failing_shapes]
        ranked = sorted(specs, key=lambda s: (s.name in attempt.suspects, s in direct))[::-1]
        for place, spec in enumerate(ranked):
            innocent = attempt.suspects and spec.name not in attempt.suspects
            first = min(len(added), 3) + place + (6 if innocent else 0)
            others = self._other_specs(attempt, spec, is_direct=spec in direct)
            for cost, other in enumerate(others, first):
                alone = tuple(other if each is spec else each for each in specs)
                together = tuple(
                    _in_step(each, spec, other) if each in free else each for each in alone
                )
                yield from ((cost, alone), (cost, together))
        if re.search(r"batch size|singleton dimension 0", error) and free == list(specs):
            single = tuple(replace(spec, shape=(1, *spec.shape[1:])) for spec in specs)
            yield 1 if "batch" in error else 6, single

    def _other_specs(self, attempt: Attempt, spec: Spec, *, is_direct: bool) -> list[Spec]:
        name, error, arguments = str(spec.name), attempt.error or "", self._arguments
        dtypes = list(other_dtypes(spec, error, self._other_floats))
        if name in self._fixed:
            return dtypes if self._fixed[name].dtype is None else []
        told = odds_in(error)
        odds = self._scrambled_batch(attempt) or (told if all(told) else attempt.odds)
        shapes = self._reshaper.other_shapes(spec, error, odds, attempt.numbers)
        in_a_layer = attempt.failing_module is not None and attempt.reach[0] > 1
        failing = [attempt.failing_module] if in_a_layer and attempt.failing_shapes else []
        asked = [replace(each, name=name) for each in arguments.layers.first_inputs(failing)]
        if spec is attempt.specs[0]:
            if spec.shape[:1] == (NODES,):
                asked = [arguments.as_nodes(each) for each in asked]
            # A layer that only wants another width says nothing against the layout.
            first = shapes[:1] if odds[0] and len(spec.shape) > 2 else []
            if is_direct:
                return [*first, *asked, *dtypes, *shapes]
            return [*dtypes, *shapes[:4], *asked, *shapes[4:]]
        by_role = [each for each in arguments.choices(name, attempt.specs, attempt) if each != spec]
        if LENGTHS.search(arguments.role(name)):
            return [each for each in (*dtypes, *by_role) if len(each.shape) == 1 and each.dtype]
        if TARGETS.search(arguments.role(name)):
            return [*by_role[:3], *dtypes, *_alternating(shapes, by_role[3:])]
        return [*(asked if is_direct else ()), *dtypes, *_alternating(shapes, by_role), *asked]

    def _other_structures(self, attempt: Attempt, free: list[Spec]) -> Iterator[Specs]:
        """A dict where a tensor was given, one more key in it, or a list."""
        specs, error, arguments = attempt.specs, attempt.error or "", self._arguments
        names = [str(spec.name) for spec in specs]
        holders = list(dict.fromkeys(filter(None, map(parent, reversed(names)))))
        missing = re.search(_MISSING_KEY, error, re.MULTILINE)
        keys = (
            [missing[1] or missing[2]] if missing else re.findall(r"['\"`](\w+)['\"`]", error)[:3]
        )
        for holder in holders:
            if f"{holder}.boxes" in names and not missing:
                keys += [key for key in _OF_AN_OBJECT if key in error]
            # An operator quotes no key. It may have failed on a default that stood in for one.
            is_quoted = missing or not (attempt.in_operator or "object has no" in error)
            for key in keys if is_quoted else arguments.other_keys(holder):
                if f"{holder}.{key}" not in names:
                    kept = tuple(s for s in specs if s.name != f"{holder}.{UNKNOWN_KEY}")
                    yield arguments.with_paths(kept, [f"{holder}.{key}"], attempt)
        for spec in (s for s in free if s.name in attempt.suspects or not attempt.suspects):
            name, at = str(spec.name), specs.index(spec)
            if re.search(_WANTS_DICT, error) and not name.endswith(UNKNOWN_KEY):
                keys = arguments.keys_of(name)
                yield arguments.with_paths(specs[:at], keys, attempt) + specs[at + 1 :]
            if re.search(_WANTS_LIST, error) and not parent(name):
                for parts in _as_lists(spec):
                    items = (replace(part, name=f"{name}.{n}") for n, part in enumerate(parts))
                    yield (*specs[:at], *items, *specs[at + 1 :])

    def _further_arguments(self, attempt: Attempt) -> Iterator[Specs]:
        """Those that default to None, and that the model turns out to need."""
        error, arguments = attempt.error or "", self._arguments
        absent, taken = arguments.absent(attempt.specs), {spec.name for spec in attempt.specs}
        # A model that passes on *args and **kwargs does not show what the next one takes.
        if lacking := re.search(r"missing \d+ required [\w-]+ arguments?: (.*)", error):
            names = re.findall(r"'(\w+)'", lacking[1])
            if all(arguments.takes_keyword(name) and name not in taken for name in names):
                yield arguments.with_paths(attempt.specs, names, attempt)
        # Past an operator's own failure, a variable that is None is no cause.
        unset = attempt.unset if not attempt.suspects or "None" in error else ()
        named = [name for name in (*re.findall(r"\w+", error), *unset) if name in absent]
        told = (name for name in unset if re.search(rf"\b{re.escape(name)}\b", error))
        named += [name for name in told if arguments.is_passed_on(name) and name not in taken]
        if "None" in error or "must be Tensor" in error:
            named += arguments.ways_in(attempt.specs)
        for name in list(dict.fromkeys(named))[:_MOST_ARGUMENTS]:
            yield arguments.added(name, attempt)

    def _scrambled_batch(self, attempt: Attempt) -> tuple[int, int] | None:
        """`x.view(-1, 400)` runs on an image of the wrong size too, and then mixes up samples."""
        if attempt.error or not attempt.specs or not attempt.rows:
            return None
        first = attempt.specs[0]
        is_image = (
            len(first.stretch) > 1 and len(first.shape) == 4 and first.name not in self._fixed
        )
        return (attempt.rows, BATCH) if is_image and attempt.rows != first.shape[0] else None


def _in_step(follower: Spec, old: Spec, new: Spec) -> Spec:
    """An input that shared sizes with another, once that one has changed."""
    if follower.shape == old.shape:
        return replace(follower, shape=new.shape, stretch=new.stretch)
    if follower is not new and new.stretch == (1,) and new.shape[:1] + new.shape[2:] == old.shape:
        # The other has become a sequence.
        shape = (*follower.shape[:1], new.shape[1], *follower.shape[1:])
        return follower if follower.stretch else replace(follower, shape=shape, stretch=(1,))
    if follower is new or len(old.shape) != len(new.shape):
        return follower
    changes = {a: b for a, b in zip(old.shape[1:], new.shape[1:], strict=True) if a != b}
    shape = (*follower.shape[:1], *(changes.get(size, size) for size in follower.shape[1:]))
    return replace(follower, shape=shape)


def _as_lists(spec: Spec) -> Iterator[list[Spec]]:
    if len(spec.shape) == 5:  # a slow and a fast pathway
        batch, channels, _, *sides = spec.shape
        yield [replace(spec, shape=(batch, channels, frames, *sides)) for frames in (8, 32)]
    yield from ([spec], [spec, spec])


def _alternating(*lists: Iterable[Spec]) -> list[Spec]:
    placed = [(n, spec) for specs in lists for n, spec in enumerate(specs)]
    return [spec for _, spec in sorted(placed, key=lambda pair: pair[0])]
