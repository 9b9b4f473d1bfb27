"""One try of some inputs: how far it got, and what its failure says about them."""

import re
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from time import thread_time
from types import FrameType, TracebackType
from typing import Any

from msgspec import Struct
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from modinspect.errors import describe
from modinspect.names import parent
from modinspect.runtime import private
from modinspect.runtime.inputs.operands import Unsafe, check_operands, result_bytes
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model import fake
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors, shape_of, tensors_among
from modinspect.runtime.model.specs import Specs
from modinspect.runtime.step import Step
from modinspect.settings.options import Options
from modinspect.source import text_at

Origins = frozenset[str]
_NONE: Origins = frozenset()
_DOTTED = re.compile(r"[^\W\d][\w.]*")


class Limits(Struct, frozen=True):
    deadline: float  # in this thread's CPU time
    result_bytes: float  # of one operator


class Attempt(Struct, frozen=True, kw_only=True):
    specs: Specs
    error: str | None = None
    reach: tuple[int, ...] = ()  # the calls begun and ended, then the lines at which it stopped
    work: int = 0  # the elements that were worked out
    idle: dict[str, int] = {}  # parameters that nothing read, with their sizes
    waiting: tuple[Any, ...] = ()  # the modules that were not called
    output_shape: tuple[Any, ...] | None = None  # of the model, or else of its last call
    rows: int | None = None  # of the model's output, if that is one matrix
    broadcast: Origins = _NONE  # inputs that were subtracted from a column as a row
    notes: tuple[str, ...] = ()

    needs_values: bool = False  # it failed under --fake, as it would with any input
    ignores_shapes: bool = False  # the model's own check failed, on nothing that has a size
    in_operator: bool = False
    is_unsafe: bool = False  # it was stopped before it could end the process, or its device
    failing_module: Any = None
    failing_shapes: tuple[tuple[int | None, ...], ...] = ()
    suspects: Origins = _NONE  # the inputs from which the failing operands came
    unset: tuple[str, ...] = ()  # variables of the failing statements that were None
    numbers: tuple[int, ...] = ()  # the values of the innermost failing statement's names
    odds: tuple[int, int] = (0, 0)  # two sizes that differ in the tensors that it names

    @property
    def has_no_clue(self) -> bool:
        """Whether it failed in Python code that names neither an input nor a size."""
        return self.error is not None and not (self.in_operator or self.suspects or self.numbers)

    @property
    def blames_inputs(self) -> bool:
        return self.error is not None and not self.needs_values


def attempt(
    loaded: Loaded,
    options: Options,
    specs: Specs,
    inputs: Inputs,
    tensors: dict[str, Tensor],
    limits: Limits,
) -> Attempt:
    """`tensors` are those in `inputs`, by the names of their specs."""
    with warnings.catch_warnings(record=True) as warned, Step(loaded, options) as step:
        warnings.simplefilter("always")
        prepared = step.prepare(inputs)
        follower = _Follower(checks_indices=step.fake_mode is None, limits=limits)
        names = {id(t): name for name, value in tensors.items() for t in all_tensors(value)}
        copies = all_tensors((prepared.args, prepared.kwargs))
        for tensor, copy in zip(all_tensors((inputs.args, inputs.kwargs)), copies, strict=False):
            follower.origins[id(copy)] = frozenset(filter(None, [names.get(id(tensor))]))
        weights = [(name, t) for name, kind, t in step.tree.tensors() if kind == "parameter"]
        with follower:
            outputs = all_tensors(step.call(prepared))
    frames, failed = step.recorder.frames, step.failed_frame
    called = {frame.fqn for frame in frames}
    used = follower.read | {id(t) for name, t in weights if parent(name) in called}
    idle = {id(t): (name, t) for name, t in reversed(weights) if id(t) not in used}
    finished = [v.shape for f in frames[1:] for v in f.outputs[:1] if v.shape]
    shapes = [shape_of(t) for t in outputs if t.dim()] + finished[-1:]
    broadcast = follower.broadcast
    if any("Using a target size" in str(warning.message) for warning in warned):
        broadcast = frozenset(tensors)
    statements = list(_failing_statements(step.exception.__traceback__ if step.exception else None))
    values = [_values(frame, text) for frame, _, text in statements]
    innermost = list(values[-1].values()) if values else []
    return Attempt(
        specs=specs,
        error=_error_text(step, follower),
        reach=(len(frames) + len(finished), *(line for _, line, _ in statements)),
        work=follower.work,
        idle={name: t.numel() for name, t in reversed(idle.values()) if not is_lazy(t)},
        waiting=tuple(m for m in step.tree.modules if step.tree.fqn(m) not in called),
        output_shape=next((shape for shape in shapes if None not in shape), None),
        rows=shapes[0][0] if len(outputs) == 1 and outputs[0].dim() == 2 else None,
        broadcast=broadcast,
        notes=tuple(step.notes),
        needs_values=step.fake_mode is not None and fake.needs_values(step.exception),
        ignores_shapes=_ignores_shapes(step.exception, statements, innermost),
        in_operator=follower.error is not None,
        is_unsafe=isinstance(follower.error, Unsafe)
        or (isinstance(follower.error, IndexError) and step.device.type != "cpu"),
        failing_module=step.tree.by_name.get(failed.fqn) if failed else None,
        failing_shapes=tuple(value.shape for value in failed.inputs) if failed else (),
        suspects=follower.suspects or follower.origins_of(all_tensors(innermost)),
        unset=tuple(n for each in reversed(values) for n, value in each.items() if value is None),
        numbers=tuple(dict.fromkeys(_whole_numbers(innermost))),
        odds=(0, 0) if follower.error else _odds(innermost),
    )


class _Follower(private.DispatchMode):
    """Follows each input through the operators, and stops one that would do harm."""

    supports_higher_order_operators = True

    def __init__(self, *, checks_indices: bool, limits: Limits) -> None:
        super().__init__()
        self._checks_indices, self._limits = checks_indices, limits
        # An id may be used again, but only by a later result, which then replaces the entry.
        self.origins: dict[int, Origins] = {}
        self.read: set[int] = set()
        self.work = 0
        self.suspects = self.broadcast = _NONE
        self.error: Exception | None = None

    def origins_of(self, tensors: Iterable[Tensor]) -> Origins:
        return _NONE.union(*(self.origins.get(id(tensor), _NONE) for tensor in tensors))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operands = tensors_among(*args, *(kwargs or {}).values())
        origins, name = self.origins_of(operands), operator.__name__.partition(".")[0]
        self.read.update(map(id, operands))
        try:
            if thread_time() > self._limits.deadline:
                raise Unsafe("these inputs take too long to be tried")
            if self._checks_indices and not types and operator.namespace == "aten":
                check_operands(name, args)
                if result_bytes(operator, operands) > self._limits.result_bytes:
                    raise Unsafe("these inputs take too much memory to be tried")
            result = operator(*args, **kwargs or {})
        except Exception as error:
            self.error, self.suspects = error, origins
            raise
        self.error, self.suspects = None, _NONE  # the model may have caught it
        for tensor in tensors_among(result):
            self.origins[id(tensor)] = origins
            if origins and type(tensor) is Tensor and not tensor.is_nested:
                self.work += tensor.numel()
        if name == "sub" and len(operands) == 2 and type(result) is Tensor:
            sizes = {tensor.numel() for tensor in operands}
            self.broadcast |= origins if len(sizes) == 1 and result.numel() not in sizes else _NONE
        return result


def _error_text(step: Step, follower: _Follower) -> str | None:
    if step.exception is None or (step.fake_mode and fake.needs_values(step.exception)):
        return step.error
    # TorchScript drops the message of an error that passes through Python.
    error = follower.error or step.exception
    text, last_line = describe(error), str(error).strip().rpartition("\n")[2].strip()[:400]
    return text if last_line in text or "TorchScript" in str(error) else f"{text}\n{last_line}"


def _failing_statements(stack: TracebackType | None) -> Iterator[tuple[FrameType, int, str]]:
    """From the outermost in, those of the model's own code, each with the test that led to it."""
    frames, summaries = traceback.walk_tb(stack), traceback.extract_tb(stack)
    for (frame, line), summary in zip(frames, summaries, strict=True):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("torch", "modinspect", "einops") and line:
            is_raise = (summary.line or "").startswith(("raise", "assert", "torch._assert"))
            follows_test = is_raise and text_at(summary.filename, line - 1).strip().endswith(":")
            yield frame, line, text_at(summary.filename, line - follows_test, summary.end_lineno)


def _ignores_shapes(
    error: BaseException | None, statements: list[tuple[FrameType, int, str]], values: list[Any]
) -> bool:
    """Whether something is missing, or a check failed that read only settings and what is None."""
    if isinstance(error, ImportError | NameError | OSError):
        return True
    is_check = statements and statements[-1][2].lstrip().startswith(("if ", "assert "))
    if error is None or not is_check:
        return False
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    rest = [value for value in values if not isinstance(value, nn.Module | bool | str)]
    is_blank = all(value is None or (type(value) in (list, dict) and not value) for value in rest)
    return innermost is statements[-1][0] and bool(rest) and is_blank


def _values(frame: FrameType, statement: str) -> dict[str, Any]:
    """Those of the variables, and of the attributes such as `self.size`, that it mentions."""
    variables, values = frame.f_locals, {}
    for dotted in _DOTTED.findall(statement):
        name, *attributes = dotted.rstrip(".").removesuffix(".shape").split(".")
        if name in variables:
            values[name] = variables[name]
            if isinstance(variables[name], nn.Module) and attributes:
                with suppress(Exception):
                    values[dotted] = reduce(getattr, attributes, variables[name])
    return values


def _odds(values: list[Any]) -> tuple[int, int]:
    """As in `assert x.shape[1:] == self.table.shape`."""
    shapes = [shape_of(value)[::-1] for value in values if isinstance(value, Tensor)]
    pairs = zip(*shapes, strict=False) if len(shapes) == 2 else ()
    return next(((a, b) for a, b in pairs if a and b and a != b), (0, 0))


def _whole_numbers(values: list[Any]) -> Iterator[int]:
    for value in values:
        items = value if isinstance(value, tuple | list) and len(value) <= 5 else (value,)
        yield from (item for item in items if type(item) is int and item > 0)
