"""Which operation of a forward pass fed which, whether autograd recorded it or not."""

import re
import weakref
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, jit, nn
from torch.autograd.function import FunctionCtx

from modinspect.facts import Place
from modinspect.facts.gradients import Cause
from modinspect.runtime import private
from modinspect.runtime.events import Entered, Exited, FunctionRan, OperatorRan
from modinspect.runtime.events.bus import Collector, on
from modinspect.runtime.events.functions import fuses
from modinspect.runtime.model.autograd_graph import earlier_nodes, node_of, weight_behind
from modinspect.runtime.model.nested import all_tensors, is_inexact, named_tensors, tensors_among
from modinspect.runtime.model.source import frames, user_places
from modinspect.runtime.model.storages import storages_of
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.private.operators import schema
from modinspect.runtime.recording.operators import operator_name
from modinspect.runtime.recording.recorder import Frame
from modinspect.runtime.step import Step

_SHAPE_ONLY = re.compile(r"aten\.(\w+_like|new_\w+|_assert_tensor_metadata)")
_TO_PYTHON = frozenset({"aten._local_scalar_dense", "aten.equal", "aten.allclose"})
# What routing is written with. `tolist()` reaches no mode, so the choice before it must do.
_CHOOSING = re.compile(r"aten\._?(nonzero|unique\w*|topk|argmax|argmin|sort|bincount|multinomial)")
_DISCRETE = re.compile(rf"{_CHOOSING.pattern}|aten\.([gl][te]|eq|ne|argsort|bernoulli)")
_LOSS = re.compile(r"aten\.(\w+_loss\w*|binary_cross_entropy\w*)")
_DISTRIBUTIONS = tuple(torch.distributions.__path__)
_RATES = ("p", "dropout", "dropout_p", "train", "training")
# What torch functions are as operators, where the name differs.
_OPERATOR_OF = {
    **dict.fromkeys(("item", "__float__", "__int__", "__bool__"), "_local_scalar_dense"),
    **dict.fromkeys(("to", "type", "long", "int", "bool", "byte"), "_to_copy"),
    **dict.fromkeys(("tensor", "new_tensor"), "lift_fresh"),
    "data": "detach",
}
_READS_FIRST = re.compile(r"to|\w+_as")
_WRITES = re.compile(r"(?!requires_grad)[a-z]\w*_|__i(add|sub|mul|\w*div|pow)__|__setitem__")
ESCAPES = ("aten.numpy", "aten.array", "aten.tolist", "aten._local_scalar_dense")
NEW_LEAF = "a new leaf"


class Operation:
    __slots__ = ("cut", "frame", "index", "learned", "lines", "name", "tracked", "users")

    def __init__(self, index: int, name: str, frame: Frame | None) -> None:
        self.index, self.name, self.frame = index, name, frame
        self.users: list[Operation] = []
        self.learned = False  # whether a parameter lies behind it
        self.tracked = False  # whether autograd records it
        self.cut: Cause | None = None  # why it passes no gradient back
        self.lines: list[Place] = []  # of a cut: the user's that were running, innermost first

    @property
    def fqn(self) -> str:
        return self.frame.fqn if self.frame else ""


class Source(NamedTuple):
    """A tensor that no operator of this pass made."""

    tensor: Tensor
    readers: list[Operation]


class Dataflow(Collector):
    """A subclass feeds it with operators or with torch functions, under the operators' names."""

    _keeps_sources = True

    def start(self) -> None:
        self.operations: list[Operation] = []
        self.sources: dict[int, Source] = {}
        self.draws: list[Operation] = []
        self.drew_few_numbers = False  # whether it drew a few numbers, as layer drop does
        self.choices: list[Operation] = []  # whose result may steer Python's control flow
        self.branches: list[Operation] = []  # those among them that are an `if` or a selection
        self.batch_statistics = False
        self._makers: dict[int, tuple[weakref.ref[Tensor], Operation]] = {}
        self._writers: weakref.WeakKeyDictionary[Any, Operation] = weakref.WeakKeyDictionary()
        self.losses: list[Operation] = []  # torch's loss operators, where they have a fixed target
        self.returned: dict[Frame, set[Operation]] = {}  # what made the outputs of each call
        self.useful: set[Operation] = set()  # those that lead to the result
        self.without_grad: set[Frame] = set()  # the calls that began with gradients off
        self.is_on = True

    @on(Entered)
    def entered(self, call: Entered) -> None:
        if self.is_on and not torch.is_grad_enabled():
            self.without_grad.add(call.frame)

    @on(Exited)
    def exited(self, call: Exited) -> None:
        if self.is_on:
            self.returned[call.frame] = self.makers_of(t for _, t in named_tensors(call.output))

    def end_at(self, outputs: list[Tensor]) -> None:
        self.useful = self.leading_to(outputs)

    def wrote_to(self, tensor: Tensor) -> bool:
        return any(storage in self._writers for storage in storages_of(tensor))

    def reads_older_graph(self, inputs: list[Tensor]) -> bool:
        """Whether the model holds a tensor with a history, which backward must not free."""
        held = self.sources.keys() - set(map(id, inputs))
        return any(node_of(self.sources[key].tensor) is not None for key in held)

    def passing_gradient_from(self, tensors: list[Tensor]) -> set[Operation]:
        """The operations that a backward pass from these tensors would get through."""
        ends = self.makers_of(tensor for tensor in tensors if node_of(tensor) is not None)
        return self.behind((end for end in ends if not end.cut), past_cuts=False)

    def makers_of(self, tensors: Iterable[Tensor]) -> set[Operation]:
        return {last for tensor in tensors for last in self._origins(tensor)}

    def leading_to(self, tensors: Iterable[Tensor]) -> set[Operation]:
        return self.behind(self.makers_of(tensors))

    def behind(self, last: Iterable[Operation], *, past_cuts: bool = True) -> set[Operation]:
        ends = set(last)
        for operation in reversed(self.operations):
            if not ends.isdisjoint(operation.users) and (past_cuts or not operation.cut):
                ends.add(operation)
        return ends

    def reached_from(self, *starts: Operation, past_choices: bool = True) -> set[Operation]:
        reached = set(starts)
        for operation in self.operations[min((op.index for op in starts), default=0) :]:
            if operation in reached and (past_choices or not _DISCRETE.fullmatch(operation.name)):
                reached.update(operation.users)
        return reached

    def _origins(self, tensor: Tensor) -> Iterator[Operation]:
        """Its maker, and whatever has since written to its memory through another view."""
        alive, maker = self._makers.get(id(tensor), (None, None))
        made = -1
        if alive is not None and maker is not None and alive() is tensor:
            made = maker.index
            yield maker
        for storage in storages_of(tensor) if self._writers else ():
            if (writer := self._writers.get(storage)) and writer.index > made:
                yield writer

    def _picking(self, operation: Operation) -> Operation:
        """`max` and `topk` pass a gradient back from their values, and none from their indices."""
        pick = Operation(len(self.operations), operation.name, operation.frame)
        pick.cut, pick.learned = "number", operation.learned
        self.operations.append(pick)
        operation.users.append(pick)
        return pick

    def _link_to_number(self, operation: Operation) -> None:
        """In `torch.tensor(loss.item())`, the value passes through Python between two operators."""
        last = self.operations[operation.index - 1]
        if last.name == "aten._local_scalar_dense":
            last.users.append(operation)
            operation.learned = last.learned

    def _add(
        self, name: str, frame: Frame | None, inputs: list[Tensor], result: Any, *, writes: bool
    ) -> Operation:
        operation, outputs = Operation(len(self.operations), name, frame), tensors_among(result)
        self.operations.append(operation)
        for tensor in inputs:
            origins = list(self._origins(tensor))
            for origin in origins:
                origin.users.append(operation)
                operation.learned |= origin.learned
            is_parameter = isinstance(tensor, nn.Parameter)
            if is_parameter or id(tensor) in self.sources or (not origins and self._keeps_sources):
                self.sources.setdefault(id(tensor), Source(tensor, [])).readers.append(operation)
                operation.learned |= is_parameter
        if name == "aten.lift_fresh" and not result.dim():
            self._link_to_number(operation)
        if any(tensor.requires_grad for tensor in inputs):
            operation.cut = _cut(name, outputs)
            operation.tracked = torch.is_grad_enabled()
        if operation.cut:
            operation.lines = user_places()
        for tensor in outputs:
            indices = operation.tracked and not operation.cut and not is_inexact(tensor)
            maker = self._picking(operation) if indices else operation
            self._makers[id(tensor)] = weakref.ref(tensor), maker
            for storage in storages_of(tensor) if writes else ():
                self._writers[storage] = operation
        if name in _TO_PYTHON or _CHOOSING.fullmatch(name):
            self.choices.append(operation)
            if isinstance(result, bool) or name == "aten.nonzero":
                self.branches.append(operation)
        return operation


class OperatorFlow(Dataflow):
    """It sees inside TorchScript too, and knows which operators draw random numbers."""

    @on(OperatorRan)
    def ran(self, ran: OperatorRan) -> None:
        name, reads_values, writes, random = _about(ran.operator)
        inputs = tensors_among(*ran.args, *ran.kwargs.values()) if reads_values else []
        operation = self._add(name, ran.frame, inputs, ran.result, writes=writes)
        is_loss = operation.learned and inputs[1:] and _LOSS.fullmatch(name)
        if is_loss and not any(origin.learned for origin in self._origins(inputs[1])):
            self.losses.append(operation)
        # Attention and RReLU are marked as random even when they are told not to draw.
        if random and all(_arguments(ran).get(rate) != 0 for rate in _RATES):
            self.draws.append(operation)
            self.drew_few_numbers |= any(t.dim() <= 1 for t in tensors_among(ran.result)[:1])
        if "batch_norm" in name and ran.frame and "BatchNorm" in ran.frame.type:
            given = _arguments(ran)
            training = given.get("training", "no_training" not in name)
            self.batch_statistics |= training and given.get("running_mean") is not None


class FunctionFlow(Dataflow):
    """For where operators must not be watched. It keeps no tensor alive but parameters."""

    _keeps_sources = False

    def start(self) -> None:
        super().start()
        self._by_node: dict[int, Operation] = {}  # by the number of its autograd node
        self._unseen_calls: dict[Frame, list[Tensor]] = {}
        self._by_storage: weakref.WeakKeyDictionary[Any, Operation] = weakref.WeakKeyDictionary()

    @on(Entered)
    def entered(self, call: Entered) -> None:
        super().entered(call)
        if self.is_on and (fuses(call.module) or isinstance(call.module, jit.ScriptModule)):
            self._unseen_calls[call.frame] = all_tensors((call.args, call.kwargs))

    @on(Exited)
    def exited(self, call: Exited) -> None:
        if (inputs := self._unseen_calls.pop(call.frame, None)) is not None:
            inputs += Tree(call.module).parameters().values()
            self._add(call.frame.type, call.frame, inputs, all_tensors(call.output), writes=False)
        super().exited(call)

    @on(FunctionRan)
    def ran(self, ran: FunctionRan) -> None:
        if not self.is_on or ran.name.startswith("set ") or private.in_backward():
            return
        name, reads, writes = as_operator(ran.name)
        result = ran.args[0] if ran.name == "__setitem__" else ran.result
        outputs, frame = tensors_among(result), self.recorder.open_frame()
        inputs = tensors_among(*ran.args, *ran.kwargs.values())[:reads]
        unchanged = not writes and inputs and result is inputs[0]
        if unchanged or not (outputs or name in _TO_PYTHON or (name in ESCAPES and not frame)):
            return
        inputs = list(map(weight_behind, inputs))
        for tensor in inputs:
            self.trace_back(tensor)
        tracked = any(node_of(tensor) is not None for tensor in outputs)
        if not (frame or tracked or self.makers_of(inputs) or name == "aten.lift_fresh"):
            return  # the script's own work, on its data or on a weight's values
        if name == "aten.lift_fresh" and inputs:
            name = "aten.detach"
        operation = self._add(name, frame, inputs, result, writes=writes)
        for tensor in filter(node_of, outputs):
            self._by_node[private.sequence_number(node_of(tensor))] = operation
            self._by_storage.update(dict.fromkeys(storages_of(tensor), operation))

    def trace_back(self, tensor: Tensor) -> None:
        """Give a maker to a tensor that no function made, such as a custom kernel's result."""
        if self.makers_of([tensor]):
            return
        if node_of(tensor) is not None:
            self._add_kernel(tensor)
        elif earlier := next(filter(None, map(self._by_storage.get, storages_of(tensor))), None):
            # `Variable(x)` and `nn.Parameter(x)` make a new leaf over the same memory.
            # That was in the call that holds both its maker and this, its first reader.
            calls = [f.lineage() if f else [] for f in (self.recorder.open_frame(), earlier.frame)]
            holder = next((call for call in calls[0] if call in calls[1]), None)
            leaf = self._add(NEW_LEAF, holder, [], tensor, writes=False)
            leaf.cut, leaf.learned, leaf.lines = "detach", earlier.learned, user_places()
            earlier.users.append(leaf)

    def _add_kernel(self, result: Tensor) -> None:
        """Autograd tells what went into it: parameters, and the results of known operations."""
        pending, seen, parameters, earlier = [node_of(result)], {None}, [], []
        for node in (node for node in pending if node not in seen):
            seen.add(node)
            if type(node) is private.AccumulateGrad:
                parameters.append(node.variable)
            elif self.recorder.is_disowned(node):
                continue
            elif known := self._by_node.get(private.sequence_number(node)):
                earlier.append(known)
            else:
                pending += earlier_nodes(node)
        kernel = self._add("a kernel", self.recorder.open_frame(), parameters, result, writes=False)
        self._by_node[private.sequence_number(node_of(result))] = kernel
        for operation in earlier:
            operation.users.append(kernel)
            kernel.learned |= operation.learned


@cache
def as_operator(function: str) -> tuple[str, int | None, bool]:
    """Its operator's name, how many of its tensors it reads the values of, and if it writes."""
    short = function.strip("_") if function.startswith("__") else function
    name = f"aten.{_OPERATOR_OF.get(function, short)}"
    reads = 0 if _SHAPE_ONLY.fullmatch(name) else 1 if _READS_FIRST.fullmatch(short) else None
    return name, reads, bool(_WRITES.fullmatch(function))


@cache
def _about(operator: Any) -> tuple[str, bool, bool, bool]:
    name, known = operator_name(operator), schema(operator)
    random = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
    return name, not _SHAPE_ONLY.fullmatch(name), known is not None and known.is_mutable, random


def _arguments(ran: OperatorRan) -> dict[str, Any]:
    declared = schema(ran.operator).arguments
    defaults = {each.name: each.default_value for each in declared if each.has_default_value()}
    given = dict(zip((each.name for each in declared), ran.args, strict=False))
    return defaults | given | ran.kwargs


def _cut(name: str, outputs: list[Tensor]) -> Cause | None:
    if not torch.is_grad_enabled():
        return _why_grad_is_off()
    if name == "aten.detach":
        return "detach"
    return None if any(map(is_inexact, outputs)) else "number"


def _why_grad_is_off() -> Cause | None:
    """Inside an autograd.Function it is always off, and gradients flow all the same."""
    cause: Cause = "no_grad"
    for frame in frames():
        if (code := frame.f_code) is Step.call.__code__:
            break
        if code.co_name == "sample" and code.co_filename.startswith(_DISTRIBUTIONS):
            cause = "sample"
        if code.co_name == "forward" and code.co_argcount:
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, FunctionCtx):
                if any(context.needs_input_grad):  # type: ignore[attr-defined]
                    return None
                return "checkpoint" if "Checkpoint" in type(context).__name__ else cause
    return cause
