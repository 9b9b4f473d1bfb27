"""A model with its inputs, to be stepped again and again."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import Tensor, fx, jit, nn
from torch.nn.parameter import is_lazy

from modinspect.facts import CannotCheck
from modinspect.formats import traits_of
from modinspect.runtime.inputs.signature import signature_of
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.equality import differ, plain
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors, named_tensors
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.model.source import class_source, is_installed
from modinspect.runtime.model.storages import is_ordinary
from modinspect.runtime.model.tree import Tree, type_name, unwrap
from modinspect.runtime.probes.edges import Edges
from modinspect.runtime.recording.backward import named_losses
from modinspect.runtime.step import Step
from modinspect.settings.options import Mode, Options

_LARGE_ELEMENTS = 20_000_000


class Output(NamedTuple):
    tensor: Tensor  # the caller must not change it
    name: str | None  # None for one that lies deep in an unknown object, such as a cache
    is_loss: bool


class Experiment:
    """Under torchrun, a `rerun` that fails on one rank has failed on all.

    With `warms_up`, each step in eval mode begins with a forward pass that nobody looks at, for a
    model that sets itself up from its first batch.
    """

    def __init__(self, loaded: Loaded, options: Options, inputs: Inputs) -> None:
        self.warms_up = False
        self.takes_watching = True  # False for a model that fails when its operators are watched
        self.batch_axis: int | None = None  # of the first input, where a script has shown it
        self.tensors = inputs.tensors()
        if any(tensor.is_meta for tensor in self.tensors):
            options, inputs = replace(options, fake=True), replace(inputs, movable=True)
        self.loaded, self.options, self.inputs = loaded, options, inputs
        tree = Tree(loaded.module)
        self.has_values = not (options.fake or loaded.weightless(tree))
        sizes = (tensor.numel() for _, _, tensor in tree.tensors() if not is_lazy(tensor))
        self.is_large = sum(sizes) > _LARGE_ELEMENTS
        self.has_graphs = any(
            isinstance(m, jit.ScriptModule | fx.GraphModule) for m in tree.modules
        )
        # TorchScript's tracing keeps the flag. Exporting and torch.fx do not.
        self.mode_unknown = (
            traits_of(loaded.format).program == "export"
            or isinstance(loaded.module, fx.GraphModule)
            or (loaded.fixed_mode and getattr(loaded.module, "training", False))
        )
        self.leading = next((t for t in self.tensors if not t.is_nested and t.dim()), None)
        single = self.leading is not None and len(self.leading) == 1 and not loaded.fixed_mode
        self.norms_in_eval = [m for m in tree.modules if single and is_batch_norm(m)]
        self._usual: list[Output] | None = None

    def with_inputs(self, inputs: Inputs) -> "Experiment":
        other = Experiment(self.loaded, self.options, inputs)
        other.warms_up, other.takes_watching = self.warms_up, self.takes_watching
        other.batch_axis = self.batch_axis
        return other

    @cached_property
    def named(self) -> dict[str, Tensor]:
        return named_inputs(self.loaded.module, self.options.method, self.inputs)

    def require_values(self) -> None:
        if not self.has_values:
            raise CannotCheck("--fake has no values")

    def require_operators(self) -> None:
        if not self.takes_watching:
            raise CannotCheck("the model runs, but not while modinspect watches its operators")

    @contextmanager
    def step(self, mode: Mode, number: int = 0, *, grad: bool = True) -> Iterator[Step]:
        """Each `number` has its own seed."""
        options = replace(
            self.options,
            mode=None if self.loaded.fixed_mode else mode,
            seed=self.options.seed + number,
            backward=grad,
        )
        with Step(self.loaded, options, in_eval=self.norms_in_eval) as step:
            if self.warms_up and mode == "eval":
                step.forward(self.inputs)
                step.recorder.clear()
            yield step

    def rerun(
        self, inputs: Inputs, number: int = 0, edges: Edges | None = None, *, grad: bool = True
    ) -> list[Output] | None:
        """A forward pass in eval mode. None if the model fails."""
        with self.step("eval", number, grad=grad) as step:
            with edges.watch(step.recorder) if edges else nullcontext():
                output = step.forward(inputs)
            found = _copied(output)
        return None if on_any_rank(step.error is not None) else found

    def outputs(
        self, inputs: Inputs, number: int = 0, *, losses: bool = True
    ) -> list[Tensor] | None:
        """As `rerun`, without a second run of what the first step has shown."""
        found = self._usual if inputs is self.inputs and not number else None
        if found is None and (found := self.rerun(inputs, number)) is None:
            return None
        return [each.tensor for each in found if losses or not each.is_loss]

    def require_repeatable(self, inputs: Inputs) -> None:
        before, again = self.outputs(inputs) or [], [o.tensor for o in self.rerun(inputs) or ()]
        if on_any_rank(len(before) != len(again) or any(map(differ, before, again))):
            raise CannotCheck("the output differs from run to run, even with one seed")

    def remember(self, output: Any) -> None:
        """Keep what the first step in eval mode gave, to compare other runs with."""
        self._usual = _copied(output) if self.has_values else None


def named_inputs(module: nn.Module, method: str, inputs: Inputs) -> dict[str, Tensor]:
    """The plain tensors among the inputs, each by its argument's name or its key."""
    found: dict[str, Tensor] = {}
    for name, tensor in named_tensors(signature_of(unwrap(module), method).name_all(inputs)):
        if is_plain(tensor):
            # The members of a tuple all have its name.
            found[f"{name}[{len(found)}]" if name in found else str(name)] = tensor
    return found


def _copied(output: Any) -> list[Output]:
    """An output that the pass did not compute may be a buffer, which the step's end puts back."""
    losses = set(map(id, named_losses(output)))
    names = {id(tensor): name or "" for name, tensor in reversed(named_tensors(output))}
    return [
        Output(plain(t) if t.grad_fn else plain(t).clone(), names.get(id(t)), id(t) in losses)
        for t in all_tensors(output)
    ]


def is_plain(tensor: Tensor) -> bool:
    """Data whose values can be read and changed."""
    return is_ordinary(tensor) and type(tensor) is Tensor and tensor.numel() > 0


def is_batch_norm(module: object) -> bool:
    return any("BatchNorm" in name for name in (type_name(module), *map(str, type(module).__mro__)))


def is_own_code(module: object) -> bool:
    """Whether its class has source that is no library's."""
    return class_source(type(module))[0] is not None and not is_installed(type(module))
