"""The record of a training that `diff --runs` and `run --resume` compare."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from modinspect.facts.records import Digest, Record, Setting, Step
from modinspect.names import join
from modinspect.runtime import private
from modinspect.runtime.collectors.scaling import Scaling
from modinspect.runtime.events import BeforeBackward, Ended, Exited
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.float32 import float32_runs_as
from modinspect.runtime.model.nested import named_tensors
from modinspect.runtime.model.tree import unwrap
from modinspect.runtime.private.watching import is_compiled
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.batches import autocast_dtype
from modinspect.runtime.watching.digests import digest
from modinspect.runtime.watching.events import (
    AfterBackward,
    AfterUpdate,
    BeforeUpdate,
    ModelCalled,
    ModelReturned,
)
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.models import Model
from modinspect.runtime.watching.readings import has_values
from modinspect.runtime.watching.rehearsal.events import BatchDrawn, LoaderPass, PassEnded

_MOST_TENSORS = 8  # of a batch
# These choose a kernel, or only remember something.
_NO_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_TF32 = 2**-10


class Records(LoopCollector):
    """Without `in_full`, a step has only its batches, its losses and its settings."""

    def start(self) -> None:
        self._scaling = self.using(Scaling)
        self.seed: int | None = None
        self.samples: int | None = None
        self.eps, self.is_compiled = 0.0, False
        self.types: dict[str, str] = {}
        self.labels: dict[Model, str] = {}
        self._drawn: dict[LoaderPass, deque[BatchDrawn]] = {}
        self.trained: list[LoaderPass] = []
        self._names: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.begin(in_full=True)

    def begin(self, *, in_full: bool) -> None:
        """Start the record anew, from the next step."""
        self.in_full, self.most = in_full, float("inf")
        self.steps: list[Step] = []
        self.first: dict[str, Digest] = {}
        self.buffers: dict[str, Digest] = {}
        self._next, self._met = Step(), set[Model]()
        self._stepped: set[object] = set()  # the optimizers that took part in the last step
        self._is_unsettled = False

    def see_compiled_calls(self) -> None:
        """No other event tells of a compiled model's inputs."""
        note = self.guarded(self._entered_compiled)

        def entered(module: nn.Module, args: tuple[Any, ...]) -> None:
            if not torch.compiler.is_dynamo_compiling():
                note(module, args)

        private.never_compile(entered)
        self.bus.undo.enter_context(register_module_forward_pre_hook(entered))

    @property
    def _is_deep(self) -> bool:
        return self.in_full and len(self.steps) <= self.most

    @on(BatchDrawn)
    def drawn(self, event: BatchDrawn) -> None:
        if event.of.role == "validation":
            self._drawn.pop(event.of, None)
        else:
            queue = self._drawn.setdefault(event.of, deque())
            queue.append(event)
            # The Trainer draws all the batches of an update first.
            if len(queue) > 2 and not any(
                frame.f_code.co_name == "get_batch_samples" for frame in stack.frames()
            ):
                queue.popleft()

    @on(PassEnded)
    def pass_ended(self, event: PassEnded) -> None:
        self._drawn.pop(event.of, None)

    @on(ModelCalled)
    def called(self, call: ModelCalled) -> None:
        if call.use.with_grad and not self._only_validates():
            self._settle()
            self._meet(call.use.model)
            for followed in self.loop.passes.current:
                # Several batches may go through the model before one backward pass.
                if followed.role == "training" and not followed.ahead:
                    self._take_from(self._drawn.get(followed, deque()), followed)
            self._given(call.args, call.kwargs)

    @on(ModelReturned)
    def returned(self, call: ModelReturned) -> None:
        outputs = (tensor for _, tensor in named_tensors(call.output) if has_values(tensor))
        self._made.update(tensor.untyped_storage() for tensor in outputs)

    @on(Exited)
    def exited(self, call: Exited) -> None:
        use = self.loop.uses.running()
        is_again = call.frame.recompute or private.in_backward()
        if not self._is_deep or is_again or call.module is None:
            return
        # The loop has closed a model's own call by now.
        model = use.model if use else next((m for m in self._met if m.root is call.module), None)
        trains = use.with_grad if use else torch.is_grad_enabled()
        names = model.tree.names.get(id(call.module)) if model in self._met and model else None
        if model and names and trains and not self._only_validates():
            name = join(self.labels[model], names[0])
            for _, tensor in named_tensors(call.output)[:1]:
                self.types[name] = call.frame.type
                self._note_precision(tensor, call.frame.type)
                _add(self._next.calls, name, tensor)

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        self._settle()
        for model in self.loop.models.all:
            if model.used_with_grad:
                self._meet(model)
        leaves = self.loop.running_pass.leaves.values() if self.loop.running_pass else ()
        held = self.loop.optimizers.held()
        self._note_first(t for t in leaves if id(t) in held or id(t) in self._names)
        factor = 1.0 if self._scaling.factor is None else float(self._scaling.factor)
        self._next.losses.append(sum(float(root.sum()) for root in event.roots) / factor)
        for followed in self.loop.passes.current:
            if followed.role == "training" and (queue := self._drawn.get(followed)):
                self._take_from(queue, followed)

    @on(AfterBackward)
    def passed(self, event: AfterBackward) -> None:
        if self.loop.steps.are_passes:
            self._note_gradients(self._next, (entry.tensor for entry in event.reached))
            self._is_unsettled = True

    @on(BeforeUpdate)
    def updating(self, event: BeforeUpdate) -> None:
        if event.tracked in self._stepped or not self.steps:
            self.steps.append(self._next)
            self._stepped.clear()
        else:
            _merge(self.steps[-1], self._next)
        self._next, step = Step(), self.steps[-1]
        step.settings |= settings_of(event.optimizer, len(self._stepped))
        self._stepped.add(event.tracked)
        if not event.has_closure:
            self._note_first(event.tracked.tensors())  # those that no loss has reached yet
        # A fused step unscales by itself.
        scale = None if event.has_closure else getattr(event.optimizer, "grad_scale", None)
        self._note_gradients(step, event.tracked.tensors(), float(scale or 1))

    @on(AfterUpdate)
    def updated(self, event: AfterUpdate) -> None:
        self.steps[-1].weights |= self._weights(event.tracked.tensors())
        self._is_unsettled = True

    @on(Ended)
    def ended(self, event: Ended) -> None:
        if not self.loop.optimizers.stepping():
            self._settle()

    def name_of(self, tensor: Tensor) -> str:
        known = self._names.get(id(tensor))
        if known is None or known[0]() is not tensor:
            loose = sum(name.startswith("<") for _, name in self._names.values())
            known = self._names[id(tensor)] = weakref.ref(tensor), f"<tensor {loose + 1}>"
        return known[1]

    def buffers_now(self, models: Iterable[Model]) -> dict[str, Digest]:
        found: dict[str, Digest] = {}
        for model in models:
            for name, kind, tensor in model.tree.tensors():
                if kind == "buffer" and not nn.parameter.is_lazy(tensor):
                    _add(found, join(self.labels[model], name), tensor)
        return found

    def _entered_compiled(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if is_compiled(module) and unwrap(module) is not module and torch.is_grad_enabled():
            self.is_compiled = True
            if self.loop.uses.running() is None and not private.in_backward():
                self._settle()
                if args:
                    self._given(args, {})

    def _only_validates(self) -> bool:
        current = self.loop.passes.current
        return bool(current) and all(each.role == "validation" for each in current)

    def _given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """What comes from another model is no data."""
        given = ((n, t) for n, t in named_tensors((args, kwargs)) if t.is_leaf and has_values(t))
        data = [(name, t) for name, t in given if t.untyped_storage() not in self._made]
        for number, (name, tensor) in enumerate(data[:_MOST_TENSORS], start=1):
            self._note_precision(tensor, "")
            _add(self._next.inputs, name or f"input {number}", tensor, rows=True)

    def _take_from(self, queue: deque[BatchDrawn], followed: LoaderPass) -> None:
        """A resumed loop may skip batches, which then only look as if they were fetched ahead."""
        ahead = followed.ahead if followed.is_trainers or followed.ahead == 1 else 0
        while len(queue) > ahead + 1:
            queue.popleft()
        if len(queue) > (0 if followed.is_trainers else ahead):
            self._take(queue.popleft())

    def _take(self, drawn: BatchDrawn) -> None:
        if drawn.of not in self.trained:
            self._next.follows_cut |= bool(self.trained) and self.trained[-1].was_cut
            self.trained.append(drawn.of)
            dataset: Any = drawn.of.loader.dataset
            self.samples = len(dataset) if drawn.indices else None
        self._next.indices += [each for each in drawn.indices or () if type(each) is int]
        for number, (name, tensor) in enumerate(named_tensors(drawn.batch)[:_MOST_TENSORS], 1):
            _add(self._next.drawn, name or f"item {number}", tensor, rows=True)

    def _meet(self, model: Model) -> None:
        if model not in self.labels:
            label = (model.variable or model.type).rpartition(".")[2]
            taken = label in self.labels.values()
            self.labels[model] = f"{label} {len(self.labels) + 1}" if taken else label
        if model in self._met and (self.steps or self._next.losses):
            return
        self.is_compiled |= model.is_compiled
        parameters = model.parameters()
        for name, tensor in parameters.items():
            self._names[id(tensor)] = weakref.ref(tensor), join(self.labels[model], name)
        if self.in_full and model not in self._met:
            self.buffers |= self.buffers_now([model])
        self._met.add(model)
        if self.loop.running_pass:  # by now, a script has loaded and initialised them
            self._note_first(parameters.values())

    def _note_first(self, tensors: Iterable[Tensor]) -> None:
        fresh = [tensor for tensor in tensors if self.name_of(tensor) not in self.first]
        self.first |= self._weights(fresh)

    def _note_precision(self, tensor: Tensor, made_by: str) -> None:
        own = tensor.dtype if tensor.is_floating_point() else None
        dtypes = filter(None, (own, autocast_dtype(tensor.device.type)))
        family = "conv" if "Conv" in made_by else "matmul"
        is_tf32 = float32_runs_as(tensor.device, family) != "float32"
        self.eps = max(self.eps, _TF32 * is_tf32, *(torch.finfo(each).eps for each in dtypes))

    def _note_gradients(self, step: Step, tensors: Iterable[Tensor], scale: float = 1.0) -> None:
        for tensor in (t for t in tensors if self._is_deep and t.grad is not None):
            gradient: Any = tensor.grad
            if found := digest(gradient if scale == 1 else gradient / scale, sample=True):
                self._note_precision(gradient, "")
                step.gradients[self.name_of(tensor)] = found

    def _weights(self, tensors: Iterable[Tensor]) -> dict[str, Digest]:
        found = ((t, digest(t, sample=True)) for t in (tensors if self._is_deep else ()))
        return {self.name_of(tensor): each for tensor, each in found if each}

    def _settle(self) -> None:
        """What a script does to its weights after a step, or in place of one, is its update too."""
        if not self._is_unsettled:
            return
        self._is_unsettled = False
        if self.loop.optimizers.stepping():
            self.steps[-1].weights |= self._weights(self._alive(self.steps[-1].weights))
            return
        now = self._weights(self._alive(self._next.gradients))
        before = self.first | (self.steps[-1].weights if self.steps else {})
        if not self._is_deep or any(now[name] != before.get(name) for name in now):
            self.steps.append(replace(self._next, weights=now))
            self._next = Step()

    def _alive(self, names: dict[str, Digest]) -> Iterator[Tensor]:
        found = (reference() for reference, name in self._names.values() if name in names)
        return (tensor for tensor in list(found) if tensor is not None)


def settings_of(optimizer: Optimizer, number: int) -> dict[str, Setting]:
    """Such as `lr`, or `optimizer 2, group 3, lr`."""
    owner = f"optimizer {number + 1}, " * bool(number)
    found: dict[str, Setting] = {f"{owner}the class": type(optimizer).__name__}
    for at, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            name = owner + f"group {at + 1}, " * bool(at) + key
            if key not in _NO_SETTINGS and (setting := as_setting(value)) is not None:
                found[name] = setting
    return found


def as_setting(value: Any) -> Setting | None:
    if isinstance(value, bool | str):
        return str(value)
    if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1):
        return float(value)
    if isinstance(value, tuple | list) and all(isinstance(v, int | float) for v in value):
        return str(tuple(round(float(each), 9) for each in value))
    return None


def _add(found: dict[str, Digest], name: str, tensor: Tensor, *, rows: bool = False) -> None:
    if joined := digest(tensor, found.get(name), rows=rows):
        found[name] = joined


def _merge(step: Step, later: Step) -> None:
    """A second optimizer's part of a step, as the generator's is in a GAN."""
    for own, more in ((step.drawn, later.drawn), (step.inputs, later.inputs)):
        own |= {f"{name}, again" if name in own else name: each for name, each in more.items()}
    step.calls = step.calls | later.calls | step.calls
    step.indices += later.indices
    step.losses += later.losses


@from_loop
def record(seen: Records) -> Record:
    """Where there is one model, its names go without the variable's."""
    prefix = next(iter(seen.labels.values())) if len(seen.labels) == 1 else None

    def short(named: dict[str, Any]) -> dict[str, Any]:
        return {name.removeprefix(f"{prefix}."): each for name, each in named.items()}

    steps = [step for step in seen.steps if step.weights]
    if steps[1:] and steps[-1].settings.keys() < steps[-2].settings.keys():
        steps.pop()  # the watch ended before its other optimizers had their turn
    return Record(
        start=short(seen.first),
        buffers=short(seen.buffers),
        last_buffers=short(seen.buffers_now(seen.labels)),
        types=short(seen.types),
        steps=[
            replace(s, calls=short(s.calls), gradients=short(s.gradients), weights=short(s.weights))
            for s in steps
        ],
        samples=seen.samples,
        eps=seen.eps,
        is_compiled=seen.is_compiled,
        unseeded=torch.initial_seed() == seen.seed,
    )
