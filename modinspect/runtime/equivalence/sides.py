"""One of the two models of a comparison, and the ways in which it is run."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from msgspec.structs import replace

from modinspect.errors import InspectError
from modinspect.names import lineage
from modinspect.report.inventory import Entry
from modinspect.runtime import private
from modinspect.runtime.equivalence.forward_pass import ForwardPass
from modinspect.runtime.equivalence.values import Values, returned_by
from modinspect.runtime.inputs.signature import signature_of
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.tree import Tree, unwrap
from modinspect.runtime.private import compiler
from modinspect.runtime.private.watching import is_compiled
from modinspect.runtime.step import Step, differentiating
from modinspect.settings.options import Options

Result = TypeVar("Result")

# How an exported program, its `module()` and onnxruntime refuse a size that they have declared.
_DECLARED = re.compile(
    r"was exported for the shape|Guard failed|Expected input at \*args|invalid dimensions for input"
)


class RunFailed(InspectError):
    """The model raised on these inputs."""

    @property
    def size_is_fixed(self) -> bool:
        return bool(_DECLARED.search(str(self.__cause__)))


class Side:
    def __init__(self, name: str, loaded: Loaded, options: Options) -> None:
        self.name, self.loaded = name, loaded
        self.options = replace(options, mode=options.mode or "eval", backward=False)
        self.tree = Tree(loaded.module)
        if options.fake or loaded.weightless(self.tree):
            raise InspectError(f"--outputs compares values, and {name} was built without any.")
        loaded.method(options.method)
        self.signature = signature_of(unwrap(loaded.module), options.method)
        self.is_compiled = any(map(is_compiled, (*self.tree.wrappers, *self.tree.modules)))
        self.input_dtype: torch.dtype | None = None  # for floats, if it refuses them as they are
        self.takes_flat_inputs = False  # only the tensors, by position
        self.first_pass: ForwardPass  # once it has accepted some inputs

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        return self.loaded.inventory().entries

    @property
    def stored_dtypes(self) -> set[str]:
        """Those of the weights in its file, which loading may have widened."""
        stored = self.loaded.stored.entries if self.loaded.stored else ()
        found = {str(e.dtype) for e in stored if e.kind != "buffer" and len(e.shape or ()) > 1}
        return found - {"uint8"}  # older models store their causal mask so

    def weights_by_call(self, run: ForwardPass) -> dict[str, list[Entry]]:
        """The largest first. Those of a module that is never called go to the call around it."""
        called, weights = {call.fqn for call in run.calls}, defaultdict(list)
        for entry in sorted(self.entries, key=lambda entry: -entry.elements):
            owner = next((n for n in reversed([*lineage(entry.name)]) if n in called), "")
            if entry.read and entry.shape and all(entry.shape):
                weights[owner].append(entry)
        return weights

    def accept(self, inputs: Inputs) -> None:
        """Run on them as they are or, if that fails, with floats in the dtype of its weights."""
        self.input_dtype = None
        try:
            self.first_pass = self.run(inputs)
        except RunFailed:
            floats = (t.dtype for _, _, t in self.tree.tensors() if t.is_floating_point())
            self.input_dtype = next(floats, torch.float32)
            self.first_pass = self.run(inputs)

    def adapted(self, inputs: Inputs) -> Inputs:
        if dtype := self.input_dtype:
            inputs = inputs.mapped(lambda t: t.to(dtype) if t.is_floating_point() else t)
        if self.takes_flat_inputs:
            return replace(inputs, args=tuple(inputs.tensors()), kwargs={})
        return inputs

    def run(self, inputs: Inputs, *, backward: bool = False, **observers: Any) -> ForwardPass:
        """Uncompiled, with its calls and operators watched."""
        watched = partial(ForwardPass, **observers)
        return self.in_step(inputs, watched, backward=backward, compiled=False)

    def returns(self, inputs: Inputs, *, compiled: bool = True) -> Values:
        def values(step: Step, prepared: Inputs) -> Values:
            return returned_by(step.call(prepared)).copied()

        return self.in_step(inputs, values, compiled=compiled)

    def in_step(
        self,
        inputs: Inputs,
        work: Callable[[Step, Inputs], Result],
        *,
        backward: bool = False,
        compiled: bool = True,
    ) -> Result:
        """Do `work` on prepared inputs, in a step where what is compiled runs compiled."""
        loaded = self.loaded
        if compiled and self.tree.wrappers and self.is_compiled:
            # DataParallel and DDP stay out of it, as in every other run.
            outermost = next((w for w in self.tree.wrappers if is_compiled(w)), loaded.module)
            if unwrap(outermost) is unwrap(loaded.module):
                loaded = replace(loaded, module=outermost, through_wrappers=True)
        knew = loaded.module in differentiating
        options = replace(self.options, backward=backward or knew)
        with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
            step = stack.enter_context(Step(loaded, options))
            if compiled and private.compiler_is_loaded():
                stack.enter_context(torch.compiler.set_stance("default"))
                stack.enter_context(compiler.never_giving_up())
                if self.is_compiled:
                    stack.enter_context(compiler.drawing_as_eager_does())
            result = work(step, step.prepare(self.adapted(inputs)))
        if step.error and not knew and loaded.module in differentiating:
            return self.in_step(inputs, work, backward=backward, compiled=compiled)
        if step.error:
            message = "\n".join(filter(None, (f"{self.name}: {step.error}", inputs.advice)))
            raise RunFailed(message) from step.exception
        return result
