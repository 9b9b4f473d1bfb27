"""Which operator of a forward pass fed which, whether autograd recorded it or not."""

import re
import sys
import weakref
from collections.abc import Iterator
from functools import cache
from types import FrameType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from modinspect.report.observations import Cause
from modinspect.runtime.model.nested import all_tensors, is_inexact, named_tensors
from modinspect.runtime.model.storages import storages_of
from modinspect.runtime.private.operators import schema
from modinspect.runtime.recording.operators import OperatorWatch, operator_name
from modinspect.runtime.recording.recorder import Frame, Recorder
from modinspect.runtime.step import Step

_SHAPE_ONLY = re.compile(r"aten\.(\w+_like|new_\w+|_assert_tensor_metadata)")
_TO_PYTHON = frozenset({"aten._local_scalar_dense", "aten.equal", "aten.allclose"})
# What routing is written with. `tolist()` reaches no mode, so the choice before it must do.
_CHOOSING = re.compile(r"aten\._?(nonzero|unique\w*|topk|argmax|argmin|sort|bincount|multinomial)")
_LOSS = re.compile(r"aten\.(\w+_loss\w*|binary_cross_entropy\w*)")
_RATES = ("p", "dropout", "dropout_p", "train", "training")


class Operation:
    __slots__ = ("cut", "frame", "index", "learned", "name", "tracked", "users")

    def __init__(self, index: int, name: str, frame: Frame | None) -> None:
        self.index, self.name, self.frame = index, name, frame
        self.users: list[Operation] = []
        self.learned = False  # whether a parameter lies behind it
        self.tracked = False  # whether autograd records it
        self.cut: Cause | None = None  # why it passes no gradient back

    @property
    def fqn(self) -> str:
        return self.frame.fqn if self.frame else ""


class Source(NamedTuple):
    """A tensor that no operator of this pass made."""

    tensor: Tensor
    readers: list[Operation]


class Dataflow:
    """Watches the forward pass that runs inside its block, and changes nothing.

    Afterwards, `end_at` says which tensors count as the result.
    """

    def __init__(self, recorder: Recorder) -> None:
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
        self.returned: dict[Frame, list[Operation]] = {}  # what made the outputs of each call
        self.useful: set[Operation] = set()  # those that lead to the result
        self.without_grad: set[Frame] = set()  # the calls that began with gradients off
        self._recorder = recorder
        self._watch = OperatorWatch(recorder, after=[self._saw], desugar=False)

    def __enter__(self) -> Self:
        self._recorder.listeners.append(self)
        self._watch.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._watch.__exit__(*exception)
        self._recorder.listeners.remove(self)

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled():
            self.without_grad.add(frame)

    def exited(self, frame: Frame, output: Any) -> None:
        self.returned[frame] = [op for _, t in named_tensors(output) for op in self._origins(t)]

    def end_at(self, result: list[Tensor]) -> None:
        self.useful = self.leading_to(result)

    def wrote_to(self, tensor: Tensor) -> bool:
        return any(storage in self._writers for storage in storages_of(tensor))

    def reads_older_graph(self, inputs: list[Tensor]) -> bool:
        """Whether the model holds a tensor with a history, which backward must not free."""
        held = self.sources.keys() - set(map(id, inputs))
        return any(self.sources[key].tensor.grad_fn is not None for key in held)

    def passing_gradient_from(self, tensors: list[Tensor]) -> set[Operation]:
        """The operations that a backward pass from these tensors would get through."""
        ends = {last for t in tensors if t.grad_fn is not None for last in self._origins(t)}
        passing: set[Operation] = set()
        for operation in reversed(self.operations):
            if not operation.cut and (operation in ends or not passing.isdisjoint(operation.users)):
                passing.add(operation)
        return passing

    def leading_to(self, tensors: list[Tensor]) -> set[Operation]:
        return self.behind({last for tensor in tensors for last in self._origins(tensor)})

    def behind(self, ends: set[Operation]) -> set[Operation]:
        for operation in reversed(self.operations):
            if not ends.isdisjoint(operation.users):
                ends.add(operation)
        return ends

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

    def _saw(
        self, operator: Any, args: Any, kwargs: Any, result: Any, frame: Frame | None, phase: str
    ) -> None:
        name, reads_values, writes, random = _about(operator)
        operation = Operation(len(self.operations), name, frame)
        self.operations.append(operation)
        inputs = tensors_in((*args, *kwargs.values())) if reads_values else []
        outputs = tensors_in((result,))
        for tensor in inputs:
            origins = list(self._origins(tensor))
            for origin in origins:
                origin.users.append(operation)
                operation.learned |= origin.learned
            if not origins or isinstance(tensor, nn.Parameter) or id(tensor) in self.sources:
                self.sources.setdefault(id(tensor), Source(tensor, [])).readers.append(operation)
                operation.learned |= isinstance(tensor, nn.Parameter)
        if name == "aten.lift_fresh" and not result.dim():
            self._link_to_number(operation)
        if any(tensor.requires_grad for tensor in inputs):
            operation.cut = _cut(name, outputs)
            operation.tracked = torch.is_grad_enabled()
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
        is_loss = operation.learned and inputs[1:] and _LOSS.fullmatch(name)
        if is_loss and not any(origin.learned for origin in self._origins(inputs[1])):
            self.losses.append(operation)
        if random and _is_switched_on(operator, args, kwargs):
            self.draws.append(operation)
            self.drew_few_numbers |= any(tensor.dim() <= 1 for tensor in outputs[:1])
        if "batch_norm" in name and frame and "BatchNorm" in frame.type:
            given = _arguments(operator, args, kwargs)
            training = given.get("training", "no_training" not in name)
            self.batch_statistics |= training and given.get("running_mean") is not None


def tensors_in(values: tuple[Any, ...]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and type(value[0]) is not int:
            found += all_tensors(value)
    return found


@cache
def _about(operator: Any) -> tuple[str, bool, bool, bool]:
    name, known = operator_name(operator), schema(operator)
    random = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
    return name, not _SHAPE_ONLY.fullmatch(name), known is not None and known.is_mutable, random


def _arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    declared = schema(operator).arguments
    defaults = {each.name: each.default_value for each in declared if each.has_default_value()}
    return defaults | dict(zip((each.name for each in declared), args, strict=False)) | kwargs


def _is_switched_on(operator: Any, args: Any, kwargs: Any) -> bool:
    """Attention and RReLU are marked as random even when they are told not to draw."""
    given = _arguments(operator, args, kwargs)
    return all(given.get(name) != 0 for name in _RATES)


def _cut(name: str, outputs: list[Tensor]) -> Cause | None:
    if not torch.is_grad_enabled():
        return _why_grad_is_off()
    if name == "aten.detach":
        return "detach"
    return None if any(map(is_inexact, outputs)) else "number"


def _why_grad_is_off() -> Cause | None:
    """Inside an autograd.Function it is always off, and gradients flow all the same."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not Step.call.__code__:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, FunctionCtx):
                if any(context.needs_input_grad):  # type: ignore[attr-defined]
                    return None
                return "checkpoint" if "Checkpoint" in type(context).__name__ else "no_grad"
        frame = frame.f_back
    return "no_grad"
