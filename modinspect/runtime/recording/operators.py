"""A dispatch mode that tells listeners of each operator, and whose work it is."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from msgspec import Struct
from torch import is_grad_enabled

from modinspect.report.cost import Phase
from modinspect.runtime.private import (
    PLAIN_DISPATCH,
    AccumulateGrad,
    DispatchMode,
    FakeTensor,
    graph_task_id,
    running_node,
)
from modinspect.runtime.private import operators as private
from modinspect.runtime.recording.recorder import Frame, Recorder

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Questions that reach a mode only for fake, nested and other special tensors.
_QUERY = re.compile(
    r"(prim|profiler)\..*|aten\.(sym_)?(dim|numel|size|stride|storage_offset|is_contiguous"
    r"|is_non_overlapping_and_dense|is_strides_like_format)"
)
# Higher-order operators that just call the functions they are given.
_CONTROL_FLOW = {f"higher_order.{name}" for name in ("cond", "while_loop", "map_impl", "scan")}


class OperatorRan(Struct):
    """Only in steps of our own, since watching operators can change which kernel runs."""

    operator: Any
    args: Args
    kwargs: Kwargs
    result: Any  # None before it has run
    frame: Frame | None  # None outside every call, as in copying inputs or accumulating a gradient
    phase: Phase


OperatorListener = Callable[[OperatorRan], object]


class OperatorWatch(DispatchMode):
    """Inside a Step: `with OperatorWatch(step.recorder, after=[listener]): ...`.

    What a listener itself runs is not watched, nor are other threads.

    With `desugar`, a tensor subclass such as DTensor goes first and listeners see the plain
    operators that it turns into. Without, they see the subclass and nothing inside it.

    `only` is asked once for each operator. Those that it turns down cost little.
    """

    supports_higher_order_operators = True

    def __init__(
        self,
        recorder: Recorder,
        *,
        before: Sequence[OperatorListener] = (),
        after: Sequence[OperatorListener] = (),
        desugar: bool = True,
        only: Callable[[Any], object] = lambda operator: True,
    ) -> None:
        super().__init__()
        self._recorder = recorder
        self._owners = Owners(recorder)
        self._before = before
        self._after = after
        self._desugar = desugar
        self._saw_subclass = False
        self._only = only
        # By id, as hashing an operator runs Python.
        self._reported: dict[int, Callable[..., Any]] = {}
        self._unreported: dict[int, Callable[..., Any]] = {}

    def __torch_dispatch__(
        self, operator: Any, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if types and self._desugar and any(map(_has_own_dispatch, types)):
            self._saw_subclass = True
            return NotImplemented
        if run := self._unreported.get(id(operator)):
            return run(*args, **kwargs) if kwargs else run(*args)
        kwargs = kwargs or {}
        if id(operator) not in self._reported:
            self._sort(operator)
            return self.__torch_dispatch__(operator, types, args, kwargs)
        if self._saw_subclass and private.planning_shards():
            return operator(*args, **kwargs)

        ran = OperatorRan(operator, args, kwargs, None, *self._owners.now())
        if self._before:
            self._tell(self._before, ran)
        ran.result = self._reported[id(operator)](*args, **kwargs)
        self._tell(self._after, ran)
        return ran.result

    def _tell(self, listeners: Sequence[OperatorListener], ran: OperatorRan) -> None:
        for listener in listeners:
            try:
                listener(ran)
            except Exception as error:
                self._recorder.blame_observer(error)

    def _sort(self, operator: Any) -> None:
        key, name = id(operator), operator_name(operator)
        if name in _CONTROL_FLOW:
            self._unreported[key] = lambda *args: operator(*map(self._watching, args))
        elif _QUERY.fullmatch(name):
            self._unreported[key] = operator
        elif private.is_composite(operator):
            self._unreported[key] = self._watching(partial(private.decompose, operator))
        else:
            table = self._reported if self._only(operator) else self._unreported
            table[key] = private.kernel(operator)

    def _watching(self, argument: Any) -> Any:
        if not callable(argument):
            return argument

        def watched(*args: Any, **kwargs: Any) -> Any:
            with self:
                return argument(*args, **kwargs)

        return watched


def whose_work(recorder: Recorder) -> tuple[Frame | None, Phase]:
    """Recomputing is backward work; a gradient that forward itself asks for is forward work."""
    frame = recorder.open_frame()
    if frame is not None:
        return frame, "backward" if frame.recompute else "forward"
    return (None, "forward") if graph_task_id() == -1 else (recorder.current(), "backward")


class Owners:
    """`whose_work`, for a caller that asks at each operator, which lets it follow checkpoints."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._checkpointer: Frame | None = None

    def now(self) -> tuple[Frame | None, Phase]:
        frame, phase = whose_work(self._recorder)
        if phase == "backward":
            if frame is None and type(running_node()) is not AccumulateGrad:
                # A reentrant checkpoint makes its function's nodes outside every call.
                return self._checkpointer, phase
            if is_grad_enabled() and self._recorder.open_frame() is None:
                self._checkpointer = frame
        return frame, phase


def operator_name(operator: Any) -> str:
    """The name without its overload, such as `aten.addmm`."""
    return f"{operator.namespace}.{operator.__name__.partition('.')[0]}"


@cache
def _has_own_dispatch(cls: Any) -> bool:
    return cls is not FakeTensor and cls.__torch_dispatch__ is not PLAIN_DISPATCH
