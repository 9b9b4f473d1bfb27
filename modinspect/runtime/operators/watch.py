"""The one dispatch mode. It tells listeners of each operator, and whose work it is."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

from modinspect.report.cost import Phase
from modinspect.runtime.operators import private
from modinspect.runtime.private import DispatchMode, FakeTensor, graph_task_id
from modinspect.runtime.recorder import Frame, Recorder

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Before = Callable[[Any, Args, Kwargs, Frame | None, Phase], None]
After = Callable[[Any, Args, Kwargs, Any, Frame | None, Phase], None]

# Questions that reach a mode only for fake, nested and other special tensors.
_QUERIES = frozenset(
    [
        "dim",
        "is_contiguous",
        "is_non_overlapping_and_dense",
        "is_strides_like_format",
        "numel",
        "size",
        "storage_offset",
        "stride",
        "sym_is_contiguous",
        "sym_numel",
        "sym_size",
        "sym_storage_offset",
        "sym_stride",
    ]
)
# Higher-order operators that just call the functions they are given.
_CONTROL_FLOW = frozenset({"cond", "while_loop", "map_impl", "scan", "invoke_subgraph"})


class OperatorWatch(DispatchMode):
    """Inside a Step: `with OperatorWatch(step.recorder, after=[listener]): ...`.

    `before` listeners get (operator, args, kwargs, frame, phase), and `after` listeners also the
    result, ahead of the frame. The frame is None for work outside every call, such as copying the
    inputs or accumulating a gradient. What a listener itself runs is not watched, nor are other
    threads.

    With `desugar`, a tensor subclass such as DTensor goes first and listeners see the plain
    operators that it turns into. Without, they see the subclass and nothing inside it.
    """

    supports_higher_order_operators = True

    def __init__(
        self,
        recorder: Recorder,
        *,
        before: Sequence[Before] = (),
        after: Sequence[After] = (),
        desugar: bool = True,
    ) -> None:
        super().__init__()
        self._recorder = recorder
        self._before = before
        self._after = after
        self._desugar = desugar
        self._saw_subclass = False
        self._plain: set[int] = set()  # by id: hashing an operator runs Python

    def __torch_dispatch__(
        self, operator: Any, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if types and self._desugar and any(map(_has_own_dispatch, types)):
            self._saw_subclass = True
            return NotImplemented
        if self._saw_subclass and private.planning_shards():
            return operator(*args, **kwargs)
        if id(operator) not in self._plain:
            if isinstance(operator, private.HigherOrderOperator):
                if operator.name() in _CONTROL_FLOW:
                    return operator(*map(self._watching, args), **kwargs)
            elif _is_query(operator):
                return operator(*args, **kwargs)
            elif private.is_composite(operator):
                with self:
                    return private.decompose(operator, *args, **kwargs)
            else:
                self._plain.add(id(operator))

        frame, phase = whose_work(self._recorder)
        for warn in self._before:
            warn(operator, args, kwargs, frame, phase)
        result = operator(*args, **kwargs)
        for tell in self._after:
            tell(operator, args, kwargs, result, frame, phase)
        return result

    def _watching(self, argument: Any) -> Any:
        if not callable(argument):
            return argument

        @wraps(argument, updated=())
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


def operator_name(operator: Any) -> str:
    """Such as `aten.addmm`, without the overload."""
    return f"{operator.namespace}.{operator.__name__.partition('.')[0]}"


def _is_query(operator: Any) -> bool:
    namespace, _, name = operator_name(operator).partition(".")
    return namespace in ("prim", "profiler") or (namespace == "aten" and name in _QUERIES)


@cache
def _has_own_dispatch(cls: Any) -> bool:
    return cls is not FakeTensor and cls.__torch_dispatch__ is not private.PLAIN_DISPATCH
