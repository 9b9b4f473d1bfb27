"""The hooks around a training loop. None of them changes a value, or lets an error of ours out."""

import os
import sys
import weakref
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from modinspect.runtime import private
from modinspect.runtime.events import FunctionRan
from modinspect.runtime.events.bus import Collector
from modinspect.runtime.events.functions import Functions, fuses
from modinspect.runtime.model.capture import is_capturing
from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.private.watching import is_last_step_hook
from modinspect.runtime.private.wrappers import groups_before_deepspeed
from modinspect.runtime.recording.recorder import Frame
from modinspect.runtime.recording.recording import Recording
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.backward import Pass
from modinspect.runtime.watching.children import NeverFollowed, Starts, noting_children
from modinspect.runtime.watching.events import ModelCalled
from modinspect.runtime.watching.loop import Loop, LoopSource
from modinspect.runtime.watching.optimizers import Tracked, ids_in
from modinspect.runtime.watching.rehearsal.director import Director
from modinspect.runtime.watching.rehearsal.reach import Ending
from modinspect.runtime.watching.replicas import Replicas
from modinspect.runtime.watching.wrapped import wrap_subscribed

Result = TypeVar("Result")

_watching: "weakref.WeakSet[Watcher]" = weakref.WeakSet()
_shared = ExitStack()  # since watches need not end in the order that they began


class _Stepping(NamedTuple):
    """An optimizer's `step` while it runs. With a closure, the backward pass is inside it."""

    tracked: Tracked
    frame: FrameType
    has_closure: bool


class Watcher:
    """Between `start` and `end`, it feeds `loop`. It calls `on_enough` after the last step.

    After an error of ours nothing more is recorded, since the records may no longer fit together.
    The watch then ends at the next backward pass or step, and what came before is judged.
    """

    def __init__(
        self,
        steps: int,
        on_enough: Callable[[], None],
        sources: Collection[LoopSource],
        *,
        stats: bool = False,
    ) -> None:
        self._recording = Recording(new_roots=True, keep_failures=True)
        self.recorder = self._recording.recorder
        self.loop = Loop(self._recording, steps, stats=stats)
        self.bus, self.sources = self.loop.bus, sources
        self.starts: Starts = NeverFollowed()
        self.failed_pass: Pass | None = None
        self.fault: Exception | None = None  # the error of ours that ended it
        self.calls = 0
        self.stepped_in_other_thread = False  # whose backward passes no function mode of ours sees
        self._thread = get_ident()
        self.is_on = self.was_captured = False
        self.ending: Ending = "own"
        self.director: Director | None = None
        self.direction = Director  # the kind that a rehearsal gets
        self.lets_compile = False  # then no function is seen, and no call inside compiled code
        self._on_enough = on_enough
        self._functions = Functions(self.bus, self._backward)
        self._stepping: list[_Stepping] = []
        self._is_in_engine = False
        self._hooks = ExitStack()

    def start(self) -> None:
        self.recorder.listeners += [self.bus, self]
        for kind in (Replicas, *(kind for source in self.sources for kind in source.takes)):
            if issubclass(kind, Collector):
                self.bus.add(kind)
        self._hooks.push(self.bus.undo)
        self.bus.subscribe(ModelCalled, self._meet_engine)
        wrap_subscribed(self.bus, self.loop.patches)
        if not _watching:
            if not self.lets_compile:
                _shared.enter_context(torch.compiler.set_stance("force_eager"))
            _shared.enter_context(noting_children(self.starts))
        self._hooks.enter_context(self._recording)
        self._hooks.enter_context(self.loop.passes.following())
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._after_steps = register_optimizer_step_post_hook(_weakly(self._after_step))
        self._follow_compiled() if self.lets_compile else self._functions.start()
        self.is_on = True
        _watching.add(self)

    def _follow_compiled(self) -> None:
        """The compiler would trace into a function mode, and into an optimizer's hooks."""
        self._functions.paused_for = self
        for hook in (Watcher._before_step, Watcher._after_step, _weakly(self._after_step)):
            private.never_compile(hook)

        def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
            return self._backward(original, args, kwargs)

        for name in ("backward", "grad"):
            self.loop.patches.around(torch.autograd, name, torch.compiler.disable(backward))

    def end(self) -> Callable[[], None]:
        """Take the hooks off. Return what to call later, for one that cannot come off yet."""
        self.is_on = False
        # The collectors are to hear of the end, also after a fault.
        self.fault, self.recorder.fault = self.fault or self.recorder.fault, None
        self.attempt(self._hooks.close)
        _watching.discard(self)
        if not _watching:
            _shared.close()
        self._functions.end()
        self._stepping.clear()
        handle, functions = self._after_steps, self._functions
        if is_last_step_hook(handle.id):
            handle.remove()

        def finish() -> None:
            handle.remove()
            functions.end()

        return finish

    def release(self) -> None:
        """Let go of the script's objects now. The records refer to each other in cycles."""
        for model in self.loop.models.all:
            vars(model).clear()
        self.recorder.listeners.clear()
        self.recorder.clear()
        self.bus.clear()
        vars(self.loop).clear()
        self.failed_pass = self.fault = self.recorder.fault = None

    def attempt(self, work: Callable[..., Result], *args: Any, **kwargs: Any) -> Result | None:
        """Our own work. Its error never reaches the script, and gives None."""
        try:
            if not (self.is_on and self.recorder.fault):
                with private.unwatched(), torch.no_grad():
                    return work(*args, **kwargs)
        except Exception as error:
            self.recorder.blame_observer(error)
        return None

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.calls += 1
        if self._functions.paused_for is self._stepping:
            self._functions.resume(self._stepping)  # the step runs a model, or has raised
        if fuses(self.bus.module_of(frame)):
            self._functions.pause(frame)

    def exited(self, frame: Frame, output: Any) -> None:
        self._functions.resume(frame)

    def _backward(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        accumulates = function.__name__ != "grad"
        if self._is_unseen(trains=accumulates):
            return function(*args, **kwargs)
        inputs = None if accumulates else kwargs.get("inputs", args[1:2])
        # A gradient penalty differentiates by the input, and trains nothing by itself.
        trains = accumulates or any(isinstance(t, nn.Parameter) for t in all_tensors(inputs))
        backward = None
        if trains and self.loop.running_pass is None:
            if self.director and self.attempt(self.director.is_past_the_end):
                self.have_enough()
            backward = self.attempt(self.loop.before_pass, args[:1], accumulates=accumulates)
        if backward is None:
            return function(*args, **kwargs)
        self.failed_pass = backward
        try:
            result = function(*args, **kwargs)
        finally:
            backward.close()
            self.loop.running_pass = None
        self.failed_pass = None
        self.attempt(self.loop.after_pass, backward, result, inputs)
        self._see_if_enough()
        return result

    def _meet_engine(self, event: ModelCalled) -> None:
        """DeepSpeed steps the script's optimizer on copies, once for each group. It is one step."""
        engine = event.use.model.engine
        if engine is not None and (groups := groups_before_deepspeed(engine)) is not None:
            tracked = self.loop.optimizers.of(engine.basic_optimizer)
            if tracked.stands_for is None:
                tracked.stands_for = groups
                tracked.read()
                step = partial(self._engine_step, engine.optimizer, engine.basic_optimizer)
                self.loop.patches.around(engine.optimizer, "step", step)

    def _engine_step(
        self, outer: Any, inner: Optimizer, step: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self.attempt(self.loop.before_step, inner)
        self._is_in_engine = True
        self._functions.pause(outer)
        try:
            result = step(*args, **kwargs)
        finally:
            self._functions.resume(outer)
            self._is_in_engine = False
        if getattr(outer, "overflow", False):
            self.loop.steps.overflows += 1
        else:
            self.attempt(self.loop.gradients_are_ready, inner, has_closure=False)
            self.attempt(self.loop.stepped, inner)
        self._see_if_enough()
        return result

    def _is_unseen(self, *, trains: bool) -> bool:
        """The replays of captured training call no hook, so the watch ends after the capture."""
        if not is_capturing():
            self._end_if_blind()
            return not self.is_on
        if trains and not self.was_captured:
            self.was_captured = True
            self.bus.subscribe(FunctionRan, self._end_if_blind)
        return True

    def _end_if_blind(self, *_: object) -> None:
        if (self.was_captured or self.recorder.fault) and self.is_on and not private.in_backward():
            self.have_enough()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # A fault does not end the watch here: torch is going through these hooks.
        if self._is_in_engine or self.recorder.fault or self._is_unseen(trains=True):
            return
        self.stepped_in_other_thread |= get_ident() != self._thread
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        self.attempt(self._begin_step, optimizer, sys._getframe(1), has_closure=has_closure)
        if self._stepping and not self._stepping[-1].has_closure:
            self._functions.pause(self._stepping)  # a step calls many functions, and none matters

    def _begin_step(self, optimizer: Optimizer, frame: FrameType, *, has_closure: bool) -> None:
        self._forget_failed_steps()
        if any(step.tracked.ids & ids_in(optimizer) for step in self._stepping):
            return  # it is the inner part of another, as in Lookahead or ZeRO
        if bool(getattr(optimizer, "found_inf", False)):
            return  # a GradScaler tells a fused optimizer to skip this step
        self._stepping.append(_Stepping(self.loop.before_step(optimizer), frame, has_closure))
        if not has_closure:
            self.loop.gradients_are_ready(optimizer, has_closure=False)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self.recorder.fault:
            self._end_if_blind()
        if not self._stepping or self._stepping[-1].frame is not sys._getframe(2):
            return
        step = self._stepping.pop()
        self._functions.resume(self._stepping)
        if step.has_closure:
            self.attempt(self.loop.gradients_are_ready, optimizer, has_closure=True)
        self.attempt(self.loop.stepped, optimizer)
        self._see_if_enough()

    def _see_if_enough(self) -> None:
        if self.is_on and self.attempt(self._is_enough):
            self.have_enough()

    def _is_enough(self) -> bool:
        self._forget_failed_steps()
        is_busy = self._stepping or private.in_backward() or self.loop.uses.running()
        return not is_busy and (self.director or self.loop.steps).are_enough()

    def have_enough(self) -> None:
        self.ending = "enough"
        self._on_enough()

    def _forget_failed_steps(self) -> None:
        """A step that raised has called no hook at its end."""
        self._stepping[:] = [step for step in self._stepping if step.frame in stack.frames()]


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """This hook may have to stay until the block ends, and must not keep the records alive."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any) -> None:
        if alive := reference():
            alive(*args)

    return call


def _leave_forked_child() -> None:
    """A DataLoader's worker is not watched."""
    for watcher in list(_watching):
        watcher.end()()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)
