"""The reshapes in the user's own code that move an axis, and what reads their results."""

import re
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import mul
from types import FrameType

from msgspec.structs import replace
from torch import Tensor

from modinspect.facts import Place
from modinspect.facts.axes import MovedAxis
from modinspect.paths import shown
from modinspect.runtime.collectors.learned import Tags
from modinspect.runtime.events import FunctionRan
from modinspect.runtime.events.bus import Collector, on
from modinspect.runtime.model.autograd_graph import kind, moves_behind, node_of
from modinspect.runtime.model.nested import tensors_among
from modinspect.runtime.model.source import OWN_FOLDER, is_users_call
from modinspect.runtime.probes.runs import Runs, from_steps
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.loop import Loop, from_loop
from modinspect.runtime.watching.models import Model
from modinspect.source import text_at

_RESHAPING = ("view", "reshape", "view_as", "reshape_as")
_READING = re.compile(
    r"linear|conv(_transpose)?\dd|lstm|gru|rnn_\w+|_*matmul_*|bmm|mm|einsum|\w+_attention\w*"
    r"|\w*entropy\w*|\w+_loss|(layer|batch|group|instance|rms)_norm|\w*pool\dd\w*|(log_)?softmax"
    r"|embedding|interpolate"
)
_PERMUTING = ("Permute", "Transpose", "T")
_ARITHMETIC = re.compile(r"[\w)\]]\s*(\*|//|/)\s*[\w(]")


class _Reshapes(Collector):
    def start(self) -> None:
        self._found: dict[Place, MovedAxis] = {}
        self._tags: Tags[MovedAxis] = Tags()
        self._merged: set[tuple[int, int]] = set()  # a leading axis, and its product with others
        self._shapes_at: dict[tuple[Place, int], bool] = {}  # whether it moved an axis every time

    @on(FunctionRan, *_RESHAPING, "flatten")
    def reshaped(self, ran: FunctionRan) -> None:
        given, result = ran.args[0] if ran.args else None, ran.result
        if not isinstance(given, Tensor) or given.is_nested or given.dtype != result.dtype:
            return
        before, after = tuple(given.shape), tuple(result.shape)
        if not (before and after and given.numel() and {*map(type, before + after)} == {int}):
            return
        moved = _moved(before, after)
        if moved is None and len(after) < len(before):
            self._merged.add((before[0], after[0]))
        if moved is None and not self._shapes_at:
            return
        if (frame := _caller()) is None or (given.is_leaf and given.requires_grad):
            return
        place = shown(frame.f_code.co_filename), frame.f_lineno
        if moved is None:
            # With other sizes the same call moves nothing. An axis of one, or two alike, hide it.
            is_plain = 1 not in before + after and len({*before}) == len(before) and before != after
            if is_plain and (place, frame.f_lasti) in self._shapes_at:
                self._shapes_at[place, frame.f_lasti] = False
            return
        size, may_regroup = moved
        was_permuted = any(kind(node) in _PERMUTING for node in moves_behind(node_of(given)))
        # The batch may be taken out of an axis that it was merged into.
        is_unmerged = (after[0], before[0]) in self._merged and after[0] != before[0]
        if may_regroup and (was_permuted or is_unmerged):
            return
        call = self.recorder.open_frame()
        self._shapes_at.setdefault((place, frame.f_lasti), True)
        line = text_at(frame.f_code.co_filename, frame.f_lineno).partition("#")[0]
        found = MovedAxis(
            function=ran.name,
            before=before,
            after=after,
            size=size,
            read_by="",
            may_regroup=may_regroup,
            computes_sizes=bool(_ARITHMETIC.search(line.partition(ran.name)[2] or "a*b")),
            fqn=call.fqn if call else None,
            module=call.source if call else None,
            place=place,
        )
        self._tags.set(result, found)

    @on(FunctionRan)
    def ran(self, ran: FunctionRan) -> None:
        if not self._tags.by_id:
            return
        for tensor in tensors_among(*ran.args):
            if (found := self._tags.get(tensor)) is None:
                continue
            is_summed = (
                ran.name in ("mean", "sum", "max", "amax") and len(ran.args) + len(ran.kwargs) > 1
            )
            if _READING.fullmatch(ran.name) or (is_summed and not found.may_regroup):
                self._found.setdefault(found.place, replace(found, read_by=ran.name.strip("_")))
            elif isinstance(ran.result, Tensor) and not ran.result.is_nested:
                is_stacked = ran.name in ("stack", "cat", "unsqueeze") and not found.may_regroup
                is_kept = ran.result.shape == tensor.shape and ran.name not in (
                    "transpose",
                    "permute",
                )
                if is_kept or is_stacked:
                    self._tags.set(ran.result, found)

    def described(self) -> Iterator[MovedAxis]:
        by_chance = {place for (place, _), always in self._shapes_at.items() if not always}
        return (each for place, each in self._found.items() if place not in by_chance)


def _caller() -> FrameType | None:
    """The frame that called the torch function, if it is the user's."""
    frames = stack.frames(sys._getframe(1))
    frame = next((f for f in frames if not f.f_code.co_filename.startswith(OWN_FOLDER)), None)
    while frame and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    is_users = frame and is_users_call(frame.f_code.co_filename, frame.f_code.co_name)
    return frame if is_users else None


@lru_cache(maxsize=1024)
def _moved(before: tuple[int, ...], after: tuple[int, ...]) -> tuple[int, bool] | None:
    """The size of an axis that has changed its place, and whether that may be a regrouping."""
    shapes = [[size for size in shape if size > 1] for shape in (before, after)]
    ends = [list(accumulate(sizes, mul)) for sizes in shapes]
    # Between two ends that both shapes have, one group of axes becomes another.
    for start, stop in pairwise([1, *sorted({*ends[0]} & {*ends[1]})]):
        old, new = (_between(sizes, start, stop) for sizes in shapes)
        if len(old) > 1 and len(new) > 1 and (shared := [size for size in old if size in new]):
            cuts = sorted(end for each in ends for end in each if start < end < stop)
            return shared[0], all(later % earlier == 0 for earlier, later in pairwise(cuts))
    return None


def _between(sizes: Sequence[int], start: int, stop: int) -> list[int]:
    return [n for n, end in zip(sizes, accumulate(sizes, mul), strict=True) if start < end <= stop]


@from_steps("train", watching=_Reshapes)
def in_a_step(runs: Runs) -> tuple[MovedAxis, ...]:
    return tuple(runs.ran("train").bus.collected(_Reshapes).described())


@from_loop
def in_a_loop(reshapes: _Reshapes, loop: Loop, model: Model) -> tuple[MovedAxis, ...]:
    own = (each for each in reshapes.described() if loop.home_of(each.module) is model)
    return tuple(replace(e, fqn=model.tree.names.get(e.module or 0, [None])[0]) for e in own)
