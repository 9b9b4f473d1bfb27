"""One recorded forward and backward pass, which leaves the model as it was."""

import logging
import re
import traceback
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import Tensor, nn

from modinspect.errors import InspectError, describe
from modinspect.gc_control import collector_paused
from modinspect.report.inventory import Inventory
from modinspect.report.trace import Run, Trace
from modinspect.runtime import private
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model import fake, parallel
from modinspect.runtime.model.guard import Guard
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import map_tensors, plain_objects
from modinspect.runtime.model.randomness import seeded
from modinspect.runtime.model.session import has_group
from modinspect.runtime.model.source import names_in_methods, user_line
from modinspect.runtime.model.tree import Tree, type_name
from modinspect.runtime.recording.backward import BackwardPass, backward_roots
from modinspect.runtime.recording.drivers import control_flow, data_parallel
from modinspect.runtime.recording.recorder import Frame
from modinspect.runtime.recording.recording import Recording, uncalled
from modinspect.runtime.recording.traffic import Traffic
from modinspect.runtime.step import conditions
from modinspect.runtime.step.among_ranks import among_ranks
from modinspect.settings.options import Options

log = logging.getLogger("modinspect")

_CPU = torch.device("cpu")
_WITHOUT_AUTOGRAD = re.compile("does not require grad|not have been used in the graph")
# Models whose forward was seen to take a gradient itself, as force fields and PINNs do.
differentiating: WeakSet[nn.Module] = WeakSet()


class Step:
    """Inside the block the model is seeded, in its mode and recorded, with no old gradients.

        with Step(loaded, options) as step:
            output = step.forward(inputs)
            step.backward(output)

    An error in the model does not raise: it ends up in `error`, and on the failing call.
    """

    def __init__(self, loaded: Loaded, options: Options, in_eval: Sequence[Any] = ()) -> None:
        """The modules `in_eval` are in eval mode whatever the model is in."""
        self._in_eval = in_eval
        self.loaded = loaded
        self.options = options
        self.tree = Tree(loaded.module)
        self._recording = Recording([self.tree], method=options.method, keep_failures=True)
        self.recorder, self.names = self._recording.recorder, self._recording.names
        self.control_flow = control_flow.AsPython()
        self.fake_mode: Any = None
        self.exception: BaseException | None = None
        self.error: str | None = None
        self.failed_frame: Frame | None = None
        self.backward_order: tuple[int, ...] = ()
        self.ran_backward = False
        self.notes = self._recording.notes
        self._moved_lengths = False
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self.device = self.loaded.device(self.tree, self.options)
        faked = self.options.fake or self.loaded.weightless(self.tree)
        if faked and not conditions.is_present(self.device):
            self.notes.append(f"There is no {self.device} here, so the shapes are those on a CPU.")
            self.device = _CPU
        with ExitStack() as stack:
            stack.enter_context(self.loaded.imports)
            self.traffic = stack.enter_context(self._among_ranks())
            stack.enter_context(collector_paused())
            stack.enter_context(torch.inference_mode(False))
            self._guard = Guard(self.tree, values=not faked)
            stack.callback(self._restore)
            # Not the inputs' seed: equal draws would make the cotangent a copy of the input.
            stack.enter_context(seeded(self.options.seed + 1, _CPU if faked else self.device))
            if self.options.mode and self.loaded.fixed_mode:
                self.notes.append(
                    "--mode has no effect: this graph keeps the mode it was saved in."
                )
            elif self.options.mode:
                training = self.options.mode == "train"
                stack.enter_context(conditions.in_mode(self.tree, training=training))
            if self.options.dtype:
                stack.enter_context(conditions.cast_to(self.tree, self.options.dtype))
            for module in self._in_eval:
                module.training = False
            self._training = getattr(self.tree.modules[0], "training", None)
            if faked:
                self.fake_mode = fake.swap_in_fakes(self._guard.modules, self.device)
            tables = map(private.own_buffers, self.tree.modules)
            self._buffers = [(t, t.copy()) for t in tables if type(t) is dict and t]
            stack.enter_context(torch.enable_grad())
            # On an accelerator, a gradient that forward asks for would run on another thread.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(conditions.differentiable_rnns(self.tree, self.device))
            for wrapper in filter(data_parallel.spreads, self.tree.wrappers):
                stack.enter_context(parallel.stepped_over(wrapper))
            if branches := control_flow.is_used(self.tree):
                stack.enter_context(self.control_flow)
            stack.enter_context(conditions.unfused(uncompiled=branches))
            stack.enter_context(self._recording)
            if self.fake_mode is not None:
                stack.enter_context(fake.running(self.fake_mode))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def prepare(self, inputs: Inputs) -> Inputs:
        """Private copies of the inputs, on the model's device: forward may write to them."""

        def copy(tensor: Tensor) -> Tensor:
            if isinstance(tensor, nn.Parameter):
                self._guard.note_objects([tensor])  # it may be the model's own, so it is no copy
                return tensor
            fresh = tensor.detach() if not tensor.is_meta else tensor
            if self.fake_mode is not None:
                fresh = fake.as_fake(self.fake_mode, fresh, self.device)
            if self.options.dtype and fresh.is_floating_point():
                fresh = fresh.to(getattr(torch, self.options.dtype))
            may_be_lengths = fresh.dim() == 1 and not fresh.is_floating_point()
            self._moved_lengths |= may_be_lengths and inputs.movable and self.device != _CPU
            fresh = fresh.to(self.device if inputs.movable else fresh.device, copy=True)
            return fresh.requires_grad_().clone() if tensor.requires_grad else fresh

        args, kwargs = map_tensors(copy, (inputs.args, inputs.kwargs))
        self._guard.note_objects(list(plain_objects((args, kwargs))))
        return Inputs(args=args, kwargs=kwargs)

    def forward(self, inputs: Inputs) -> Any:
        return self.call(self.prepare(inputs))

    def call(self, prepared: Inputs) -> Any:
        """Run the model on these very tensors."""
        method = self.loaded.method(self.options.method)
        root = self.tree.modules[0]
        tracked = self.options.backward or self.loaded.module in differentiating
        tracked = tracked or conditions.fuses_without_grad(self.tree)
        precision = conditions.autocast(self.device, self.options.autocast)
        lengths = conditions.LengthsOnCpu() if self._moved_lengths else nullcontext()
        try:
            with torch.set_grad_enabled(tracked), precision, lengths:
                if self.options.method == "forward" and not _bypasses_hooks(type(root)):
                    return method(*prepared.args, **prepared.kwargs)
                self.recorder.enter("", type_name(root), prepared.args, prepared.kwargs, id(root))
                output = method(*prepared.args, **prepared.kwargs)
                self.recorder.exit(output)
                return output
        except (Exception, SystemExit) as error:
            self.recorder.exit_until(None, error)
            self._fail(error, self.recorder.failed_call(error), "failed")
            if not tracked and _WITHOUT_AUTOGRAD.search(str(error)):
                differentiating.add(self.loaded.module)
            return None
        finally:
            self.recorder.raise_fault()

    def backward(
        self,
        output: Any,
        start: tuple[list[Tensor], list[Tensor]] | None = None,
        *,
        keep_graph: bool = True,
    ) -> None:
        """`start` has the tensors to begin at and their cotangents, if not the usual ones."""
        if self.error is not None or not self.options.backward:
            return
        roots, cotangents = start or backward_roots(output)
        if not roots:
            self.notes.append("No output depends on a trainable tensor, so backward did not run.")
            return
        backward = BackwardPass(self.recorder, self._guard.clear_gradient)
        try:
            # Among ranks, a second pass to find a failure would issue lone collectives.
            with (
                backward.watching_nodes(roots) if self.traffic is not None else nullcontext(),
                self._guard.optimizers.idle(),
            ):
                backward.run(roots, cotangents, keep_graph)
        except (Exception, SystemExit) as error:
            self.recorder.exit_until(None, error)
            frame = self.recorder.failed_call(error)
            node = backward.failing_node(roots, cotangents)
            if node is not None:
                self.backward_order = backward.order(last_node=node)
            self._fail(error, frame or (node and self.recorder.owner(node)), "failed in backward")
        else:
            self.ran_backward = True
            self.backward_order = backward.order()
        finally:
            self.recorder.raise_fault()

    def put_back_buffers(self) -> None:
        """Those that forward assigned to, ahead of the block's end."""
        for table, before in self._buffers:
            table.update(before)

    def inventory(self) -> Inventory:
        """Call inside the block, while the gradients of this step are still there."""
        self.put_back_buffers()  # a cache that forward has filled is not the model's size
        grew = len(self.names.by_id) > len(self.tree.modules)  # forward may build layers
        return self.loaded.inventory(None if grew else self.tree, gradients=self.ran_backward)

    def uncalled(self) -> tuple[str, ...]:
        return uncalled(self.tree, {frame.fqn for frame in self.recorder.frames})

    def trace(self, inputs: Inputs) -> Trace:
        """Call after the block, whose end may add notes."""
        mode = "train" if self._training else "eval"
        return Trace(
            calls=(self.traffic or self.recorder).calls(),
            backward=self.backward_order,
            uncalled=() if self.error else self.uncalled(),
            error=self.error and "\n".join(filter(None, (self.error, inputs.advice))),
            notes=(*inputs.notes, *self.notes),
            run=Run(
                mode=None if self.loaded.fixed_mode or self._training is None else mode,
                backward=self.ran_backward,
                fake=self.fake_mode is not None,
                guess=inputs.guess,
            ),
        )

    def label(self, frame: Frame | None) -> str:
        root = type_name(self.tree.modules[0])
        return f"{root}.{frame.fqn}" if frame and frame.fqn else root

    def _among_ranks(self) -> AbstractContextManager[Traffic | None]:
        if not has_group():
            return nullcontext()
        return among_ranks(self, self.tree, self.loaded, self.options)

    def _fail(self, error: BaseException, frame: Frame | None, how: str) -> None:
        log.debug("", exc_info=error)
        if isinstance(error, InspectError):
            raise error
        if describe(error) == "RuntimeError:":
            error.args = (self._guard.writes.last_message,)
        cause = fake.explain(error) if self.fake_mode is not None else describe(error)
        self.exception, self.failed_frame = error, frame
        line = user_line(traceback.extract_tb(error.__traceback__))
        self.error = f"{self.label(frame)} {how}: {cause}" + (f"\n  at {line}" if line else "")
        if frame is not None:
            frame.error = cause

    def _restore(self) -> None:
        if changed := self._guard.restore():
            self.notes.append(f"The model wrote to {', '.join(changed)}, which stays changed.")
            warnings.warn(self.notes[-1], RuntimeWarning, stacklevel=1)
        if lazy := [m for m in self._guard.lazy if id(m) in self.tree.names]:
            names = ", ".join(self.tree.fqn(module) or self.label(None) for module in lazy)
            self.notes.append(f"Lazy modules took their sizes from these inputs: {names}.")


def _bypasses_hooks(cls: type) -> bool:
    """A class may define `__call__` to go straight to its forward."""
    names = names_in_methods(cls).get("__call__")
    return names is not None and not any("call" in name for name in names)
