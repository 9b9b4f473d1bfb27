"""The one recorder. It takes `enter` and `exit` events and knows nothing of their source."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any, Protocol

from msgspec import Struct
from torch import Tensor

from modinspect.errors import InspectError, OwnFault, causes
from modinspect.report.calls import Call, Value
from modinspect.runtime import private
from modinspect.runtime.model.autograd_graph import node_of, nodes_between
from modinspect.runtime.model.nested import all_tensors, named_tensors, value_of
from modinspect.runtime.private import graph_task_id, next_sequence_number


class Frame(Struct, eq=False, gc=False):
    """A call while it is being recorded."""

    id: int
    parent: "Frame | None"
    fqn: str
    type: str
    source: int  # id() of the module, for the driver that entered it
    recompute: bool
    inputs: tuple[Value, ...] = ()
    outputs: tuple[Value, ...] = ()
    error: str | None = None
    inferred: bool = False

    def lineage(self) -> "list[Frame]":
        """This call, then each one around it."""
        frames, frame = [self], self.parent
        while frame is not None:
            frames.append(frame)
            frame = frame.parent
        return frames

    def call(self) -> Call:
        return Call(
            id=self.id,
            parent=self.parent.id if self.parent else None,
            fqn=self.fqn,
            type=self.type,
            recompute=self.recompute,
            error=self.error,
            inputs=self.inputs,
            outputs=self.outputs,
            inferred=self.inferred,
        )


class Listener(Protocol):
    """Sees the live values of each call, which the recorder itself does not keep.

    A subclass defines only what it needs.
    """

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        return

    def exited(self, frame: Frame, output: Any) -> None:
        return


class Recorder:
    """Records calls, and which call made each autograd node.

    Autograd numbers its nodes as they are made, so noting the next number at each entry and exit
    is enough to find any node's owner later. The numbers are per thread: calls on other threads
    than the recorder's own tag their nodes instead.
    """

    def __init__(self, *, keep_failures: bool = False) -> None:
        """An exception that is kept keeps its modules alive, through its traceback."""
        self._keeps_failures = keep_failures
        self.failures: list[tuple[BaseException, Frame]] = []  # innermost call first
        self.frames: list[Frame] = []
        self.listeners: list[Listener] = []
        self.fault: Exception | None = None  # the first of an observer's
        self._thread = get_ident()
        self._stacks: defaultdict[int, list[Frame]] = defaultdict(list)
        self._numbers: list[int] = [0]
        self._owners: list[Frame | None] = [None]
        self._first_runs: set[tuple[Frame | None, str]] = set()
        self._indexed = 0
        self._foreign_inputs: dict[Frame, tuple[int, list[Any]]] = {}
        self._tag: object | None = None
        self._described: dict[tuple[Any, Any], tuple[Value]] = {}  # by shape and dtype

    def enter(
        self, fqn: str, type: str, args: tuple[Any, ...], kwargs: dict[str, Any], source: int = 0
    ) -> Frame:
        thread = get_ident()
        stack = self._stacks[thread]
        recompute = graph_task_id() != -1
        if stack and (stack[-1].recompute or not recompute):
            parent: Frame | None = stack[-1]
        else:
            parent = self._parent_of_recomputed(fqn) if recompute else self.open_frame(self._thread)
        inputs = self._values(args) + self._values(kwargs) if kwargs else self._values(args)
        frames = self.frames
        frame = Frame(len(frames), parent, fqn, type, source, recompute, inputs)
        frames.append(frame)
        while frames[frame.id] is not frame:  # another thread came between
            frame.id += 1
        stack.append(frame)
        if thread == self._thread:
            self._numbers.append(next_sequence_number())
            self._owners.append(frame)
        else:
            boundary = [node_of(tensor) for tensor in all_tensors((args, kwargs))]
            self._foreign_inputs[frame] = next_sequence_number(), boundary
        for listener in self.listeners:
            try:
                listener.entered(frame, args, kwargs)
            except Exception as error:
                self.blame_observer(error)
        return frame

    def exit(self, output: Any = None, raised: BaseException | None = None) -> None:
        thread = get_ident()
        stack = self._stacks[thread]
        frame = stack[-1]
        if raised is None:
            frame.outputs = self._values(output)
        elif self._keeps_failures and type(raised).__name__ != private.RECOMPUTATION_DONE:
            self.failures.append((raised, frame))
        for listener in self.listeners:
            try:
                listener.exited(frame, output)
            except Exception as error:
                self.blame_observer(error)
        stack.pop()
        if thread == self._thread:
            self._numbers.append(next_sequence_number())
            self._owners.append(stack[-1] if stack else None)
        else:
            self._tag_nodes(frame, output)

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self.listeners.append(listener)
        try:
            yield
        finally:
            self.listeners.remove(listener)

    def failed_call(self, error: BaseException) -> Frame | None:
        """The innermost call that this error, or one that led to it, has ended."""
        chain = set(map(id, causes(error)))
        return next((frame for raised, frame in self.failures if id(raised) in chain), None)

    def blame_observer(self, error: Exception) -> None:
        """Keep an observer's error out of the model, which might catch it or be blamed for it."""
        self.fault = self.fault or error

    def raise_fault(self) -> None:
        """Call once the model has returned."""
        fault, self.fault = self.fault, None
        if isinstance(fault, InspectError):
            raise fault
        if fault is not None:
            raise OwnFault(fault) from fault

    def exit_until(self, frame: Frame | None, raised: BaseException | None = None) -> None:
        """Close the calls inside `frame` whose source could not: an error cut them short."""
        while self.open_frame() not in (frame, None):
            self.exit(raised=raised)

    def backdate(self, number: int) -> None:
        """Move the last event to when autograd's next number was `number`."""
        self._numbers[-1] = max(number, self._numbers[-2])

    def open_frame(self, thread: int | None = None) -> Frame | None:
        stack = self._stacks[thread or get_ident()]
        return stack[-1] if stack else None

    def current(self) -> Frame | None:
        """The call that the work going on right now belongs to, in forward or in backward."""
        frame = self.open_frame()
        if frame is not None and frame.recompute:
            return frame
        node = private.running_node()
        return (self.owner(node) if node is not None else None) or frame

    def owner(self, node: Any) -> Frame | None:
        """The innermost call that made an autograd node."""
        if type(node) is private.AccumulateGrad:
            return None
        if self._tag is not None and self._tag in node.metadata:
            number: int | None = node.metadata[self._tag]
            return None if number is None else self.frames[number]
        return self._owners[bisect_right(self._numbers, private.sequence_number(node)) - 1]

    def owners(self, nodes: list[Any]) -> list[Frame | None]:
        """`owner` of each of many nodes, none of which accumulates a gradient."""
        if self._tag is not None:
            return list(map(self.owner, nodes))
        owners, starts = self._owners, self._numbers
        return [owners[bisect_right(starts, n) - 1] for n in map(private.sequence_number, nodes)]

    def disown(self, nodes: Iterable[Any]) -> None:
        """For nodes from a thread that was not recorded, whose numbers would mislead."""
        self._tag = self._tag or object()
        for node in nodes:
            node.metadata[self._tag] = None

    def is_disowned(self, node: Any) -> bool:
        return self._tag is not None and node.metadata.get(self._tag, 0) is None

    def calls(self) -> tuple[Call, ...]:
        return tuple([frame.call() for frame in self.frames])

    def clear(self) -> None:
        """Forget every call. Nodes that were made so far have no owner any more."""
        self.frames.clear()
        self.failures.clear()
        self._numbers, self._owners = [0], [None]
        self._first_runs, self._indexed, self._tag = set(), 0, None

    def _parent_of_recomputed(self, fqn: str) -> Frame | None:
        """The parent that it had the first time. Autograd may be deep inside it by now."""
        fresh = self.frames[self._indexed :]
        self._indexed += len(fresh)
        self._first_runs.update((frame.parent, frame.fqn) for frame in fresh)
        running = self.current()
        around = running.lineage() if running else []
        for frame in (*around, None):
            if (frame, fqn) in self._first_runs:
                return frame
        return running

    def _tag_nodes(self, frame: Frame, output: Any) -> None:
        self._tag = self._tag or object()
        first, boundary = self._foreign_inputs.pop(frame)
        for node in nodes_between(all_tensors(output), first, boundary):
            node.metadata.setdefault(self._tag, frame.id)

    def _values(self, value: Any) -> tuple[Value, ...]:
        # Reading `grad_fn` makes a view that was changed in place rebuild its node now, inside the
        # call that changed it, and not in whichever call looks next.
        if type(value) is tuple and len(value) == 1:
            value = value[0]
        if type(value) is Tensor and not value.is_nested:
            node_of(value)
            key = value.shape, value.dtype
            return self._described.get(key) or self._described.setdefault(key, (value_of(value),))
        tensors = named_tensors(value)
        for _, tensor in tensors:
            node_of(tensor)
        return tuple([value_of(tensor, name) for name, tensor in tensors])
