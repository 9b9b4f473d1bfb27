"""What each module computes in one forward pass: its steps, and what feeds each of them."""

from collections.abc import Iterable, Sequence
from itertools import compress, starmap
from typing import Any

from torch import Tensor, fx, jit

from modinspect.names import all_ancestors
from modinspect.report.calls import Value
from modinspect.runtime.architecture import decisions
from modinspect.runtime.architecture.operations import LAYOUT, Operation, observed_call
from modinspect.runtime.architecture.wiring import Operand, Wiring
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import named_tensors, tensors_among
from modinspect.runtime.model.randomness import python_random_state
from modinspect.runtime.recording.recorder import Frame
from modinspect.runtime.step import Step

_COMMUTATIVE = ("add", "mul", "maximum", "minimum", "and", "or")
_CONSTANT = "constant"

# An operation's or a child's name and its sources, such as ("add", ("attn", "input")).
Computation = tuple[str, tuple[str, ...]]


class ModuleSteps:
    """What one module did, over all its calls."""

    def __init__(self) -> None:
        self.steps: dict[Computation, set[str]] = {}  # each with the settings that it ran with
        self.wiring: dict[str, None] = {}
        self.decides = False  # what it runs after `steps` depends on chance or on values
        self.outputs: tuple[Value, ...] | None = None  # of its first call
        self.sized_by_values = False  # by the end of that call, values had become sizes


class _OpenCall:
    """`registered` has the names of the model's own tensors, by id."""

    def __init__(self, fqn: str, registered: dict[int, str], *, chosen: bool, opaque: bool) -> None:
        self.fqn, self._registered = fqn, registered
        self.chosen = chosen  # a decision came before it, in a call around it
        self.opaque = opaque
        self.decided = False
        self.steps: list[tuple[Computation, str]] = []
        self.entry: tuple[str, ...] = ()  # its inputs, as the call around it knows them
        self.given: list[Operand] = []  # the same, each by itself
        self.wiring = Wiring()
        # By id. Holding the tensor keeps the id its own.
        self._sources: dict[int, tuple[Tensor, str]] = {}

    def name(self, tensors: Iterable[Tensor], source: str) -> None:
        self._sources.update((id(tensor), (tensor, source)) for tensor in tensors)

    def begin(self, tensor: Tensor, source: str) -> None:
        self.name([tensor], source)
        self.wiring.begin(tensor, source)

    def add(
        self, name: str, sources: tuple[str, ...], operands: list[Operand], settings: str = ""
    ) -> None:
        if not self.decided and not self.opaque:
            commutes = name in _COMMUTATIVE
            self.steps.append(((name, tuple(sorted(sources)) if commutes else sources), settings))
            self.wiring.note(name, operands, commutes=commutes)

    def inside(self, name: str) -> str:
        return name.removeprefix(f"{self.fqn}.")

    def source(self, tensor: Tensor) -> str:
        if known := self._sources.get(id(tensor)):
            return known[1]
        return self.inside(self._registered.get(id(tensor), _CONSTANT))

    def sources(self, tensors: list[Tensor]) -> tuple[str, ...]:
        """Each once, since a loop may gather any number of tensors from one source."""
        return tuple(dict.fromkeys(map(self.source, tensors)))

    def operands(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Operand]:
        """A weight that the call reads for the first time becomes an origin."""
        given = [*((None, value) for value in args), *kwargs.items()]
        operands = [
            Operand(tensor, self.source(tensor), keyword)
            for keyword, value in given
            for tensor in tensors_among(value)
        ]
        for tensor, source, _ in operands:
            if id(tensor) not in self._sources and id(tensor) in self._registered:
                self.wiring.begin(tensor, source)
        return operands


class ComputationLog:
    """Runs a step forward. `calls` leaves out those that chance or values chose."""

    def __init__(self, step: Step, inputs: Inputs) -> None:
        self.calls: list[str] = []
        self.modules: dict[str, ModuleSteps] = {}
        self._open: list[_OpenCall] = []
        self._by_name = step.tree.by_name
        self._registered = {id(t): name for name, _, t in reversed(list(step.tree.tensors()))}
        self._learning = all_ancestors(name for name, _, _ in step.tree.tensors())
        self._can_decide = not step.loaded.fixed_mode
        self._random_state = python_random_state()
        self._sized: dict[int, Tensor] = {}  # those whose sizes come from values
        self._sized_by_values = False

        masks = list(starmap(decisions.is_full_mask, enumerate(inputs.tensors())))
        prepared = step.prepare(inputs)
        self._constants = _by_id(compress(prepared.tensors(), masks))
        observed_call(step, prepared, self)

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._notice_draws()
        around = self._open[-1] if self._open else None
        module = self._by_name.get(frame.fqn)
        chosen = bool(around and (around.chosen or around.decided))
        call = _OpenCall(frame.fqn, self._registered, chosen=chosen, opaque=is_torchs_own(module))
        tensors = [tensor for _, tensor in named_tensors((args, kwargs))]
        for number, tensor in reversed(list(enumerate(tensors, start=1))):
            call.begin(tensor, "input" if number == 1 else f"input{number}")
        if around:
            call.entry, call.given = around.sources(tensors), around.operands(args, kwargs)
        if not chosen and not frame.recompute:
            self.calls.append(frame.fqn)
        call.decided = decisions.holds_generator(module) and getattr(module, "training", False)
        self._open.append(call)

    def exited(self, frame: Frame, output: Any) -> None:
        self._notice_draws()
        call = self._open.pop()
        tensors = [tensor for _, tensor in named_tensors(output)]
        behaviour = self.modules.setdefault(call.fqn, ModuleSteps())
        if tensors:
            call.add("return", call.sources(tensors), call.operands(tensors, {}))
        if not behaviour.decides:
            behaviour.wiring |= dict.fromkeys(call.wiring.lines())
            for computation, settings in call.steps:
                behaviour.steps.setdefault(computation, set()).add(settings)
        behaviour.decides |= call.decided
        if behaviour.outputs is None:
            behaviour.outputs, behaviour.sized_by_values = frame.outputs, self._sized_by_values
        if self._open:
            around = self._open[-1]
            child = around.inside(call.fqn)
            around.add(f"self.{child}", call.entry, call.given)
            around.name(tensors, child)
            given = [operand.tensor for operand in call.given]
            around.wiring.called(child, given, tensors, learns=call.fqn in self._learning)
            handed_on = any(id(t) in self._sized for t in tensors)
            around.decided |= call.decided and (handed_on or decisions.holds_numbers(output))

    def ran(self, operation: Operation) -> None:
        if not self._open:
            return
        call, name, operands = self._open[-1], operation.name, operation.operands()
        results = operands[:1] if name == "setitem" else tensors_among(operation.result)
        is_random = decisions.is_random(operation)
        if not is_random and all(id(tensor) in self._constants for tensor in operands):
            self._constants |= _by_id(results)
            return
        can_decide = self._can_decide and not call.opaque
        helper = decisions.helper_of_torchs() if can_decide else None
        if decisions.takes_sizes_from_values(operation):
            self._sized |= _by_id(results)
            self._sized_by_values |= can_decide
            call.decided |= can_decide and not helper
        elif decisions.tests_values(operation):
            call.decided |= can_decide and not helper
        if not results:
            return
        self._notice_draws()
        for tensor in results:
            self._constants.pop(id(tensor), None)
        if helper:  # how it works inside changes between releases
            call.add(helper, (), [])
            for tensor in results:
                if not any(tensor is each for each in operands):
                    call.begin(tensor, helper)
        elif (name.startswith("new_") or name.endswith("_like")) and not is_random:
            self._constants |= _by_id(results)
        elif name in LAYOUT and operands:
            if id(operands[0]) in self._constants:
                self._constants |= _by_id(results)
            (operand,) = call.operands(operands[:1], {})
            call.name(results, operand.source)
            call.wiring.reshaped(results, operand.tensor)
        else:
            wired = call.operands(operation.args, operation.kwargs)
            call.add(name, call.sources(operands), wired, operation.settings())
            call.name(results, name)
            call.wiring.ran(operation, wired, results)

    def _notice_draws(self) -> None:
        """From Python's generator or from numpy's."""
        before, self._random_state = self._random_state, python_random_state()
        if before != self._random_state and self._open:
            self._open[-1].decided |= self._can_decide and not self._open[-1].opaque


def _by_id(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    return {id(tensor): tensor for tensor in tensors}


def is_torchs_own(module: Any) -> bool:
    """Its class and settings say what it computes. How it does so changes between releases."""
    if isinstance(module, jit.ScriptModule | fx.GraphModule):
        return False
    owner = next((cls for cls in type(module).__mro__ if "forward" in vars(cls)), object)
    is_a_layer = owner.__module__ != "torch.nn.modules.module"  # an exported part has no forward
    return is_a_layer and owner.__module__.startswith("torch.")
