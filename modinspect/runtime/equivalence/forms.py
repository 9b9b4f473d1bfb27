"""`--as compiled`, `--as exported` and `--as onnx`: the form of a model that will ship."""

import inspect
import io
import logging
import re
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from itertools import takewhile
from pathlib import Path
from traceback import FrameSummary, StackSummary
from types import CodeType
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, fx, jit, nn

from modinspect.errors import InspectError, describe
from modinspect.paths import shown
from modinspect.report.changes import GraphBreak
from modinspect.runtime.equivalence.onnx_model import load_onnx, named_as, need_onnx
from modinspect.runtime.equivalence.sides import Side
from modinspect.runtime.equivalence.values import returned_by
from modinspect.runtime.loading import Loaded
from modinspect.runtime.loading.exported import from_program
from modinspect.runtime.model.guard import Guard
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.randomness import seeded
from modinspect.runtime.model.source import is_users_file, user_line
from modinspect.runtime.model.tree import unwrap
from modinspect.runtime.private import compiler
from modinspect.runtime.step import conditions
from modinspect.settings.options import Form

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_DONE = {"compiled": "compiled", "exported": "exported", "onnx": "exported to ONNX"}


def in_form(side: Side, form: Form, inputs: Inputs, *, any_size: bool) -> Side:
    """Of a side that has run on these inputs."""
    root = unwrap(side.loaded.module)
    if isinstance(root, jit.ScriptModule) or side.loaded.format in ("pt2", "onnx"):
        raise InspectError(f"--as {form} needs Python code, and {side.name} is a graph already.")
    if form == "compiled":
        made = _compiled(side, root)
    else:
        graph = replace(_graph(side, form, inputs, any_size=any_size), imports=side.loaded.imports)
        made = Side(side.name, graph, replace(side.options, method="forward"))
        made.takes_flat_inputs = True
    made.input_dtype, made.first_pass = side.input_dtype, side.first_pass
    return made


def _compiled(side: Side, root: nn.Module) -> Side:
    if side.options.method != "forward":
        raise InspectError("--as compiled compiles forward, and cannot go with --method.")
    for code in _methods(side):
        compiler.forget_compiled(code)  # what is cached would show no graph breaks
    module: Any = torch.compile(root)
    return Side(side.name, replace(side.loaded, module=module), side.options)


def _graph(side: Side, form: Form, inputs: Inputs, *, any_size: bool) -> Loaded:
    if form == "onnx":
        need_onnx("onnx", "onnxruntime", "onnxscript")
    with explaining(side.name, form), _silenced():
        program, output_names = _exported(side, side.adapted(inputs), any_size=any_size)
        if form == "exported":
            return from_program(program)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.onnx")
            torch.onnx.export(program, (), path, dynamo=True, verbose=False)
            return load_onnx(path, output_names)


def _exported(
    side: Side, inputs: Inputs, *, any_size: bool
) -> tuple[torch.export.ExportedProgram, list[str | None]]:
    """With every size left open that the code allows. Also the names of its outputs."""
    method, tensors = side.loaded.method(side.options.method), inputs.tensors()
    places, names = {id(tensor): at for at, tensor in enumerate(tensors)}, list[str | None]()

    class Flat(nn.Module):
        """Takes and returns only tensors, which is all that an exporter can describe."""

        def forward(self, *tensors: Tensor) -> Any:
            passed = inputs.mapped(lambda t: tensors[places[id(t)]])
            outputs = returned_by(method(*passed.args, **passed.kwargs)).outputs
            names[:] = [name for name, _ in outputs]
            return named_as(outputs)

    # With the root's own tables, every module and weight keeps its name.
    compiler.share_tables(flat := Flat(), unwrap(side.loaded.module))
    device = side.loaded.device(side.tree, side.options)
    examples = tuple(t.to(device if inputs.movable else t.device, copy=True) for t in tensors)
    with ExitStack() as stack:
        stack.enter_context(side.loaded.imports)
        stack.callback(Guard(side.tree).restore)
        stack.enter_context(seeded(side.options.seed + 1))
        stack.enter_context(conditions.in_mode(side.tree, training=side.options.mode == "train"))
        if any_size:
            sizes = tuple(dict.fromkeys(range(t.dim()), torch.export.Dim.AUTO) for t in examples)
            with suppress(Exception):
                return torch.export.export(flat, examples, dynamic_shapes=(sizes,)), names
        return torch.export.export(flat, examples), names


@contextmanager
def _silenced() -> Iterator[None]:
    """The exporters print the whole graph before they raise."""
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        yield


@contextmanager
def explaining(name: str, form: Form) -> Iterator[None]:
    """Turns a failure into an error that names the line of the model that is in the way."""
    try:
        yield
    except Exception as error:
        chain: list[BaseException] = [error]
        while (cause := chain[-1].__cause__) is not None and cause not in chain:
            chain.append(cause)
        line = next(filter(None, map(_line_of, reversed(chain))), None)
        reason = describe(chain[-1]).split("\n")[0]
        at = f"\n  at {line}" if line else ""
        raise InspectError(f"{name} cannot be {_DONE[form]}: {reason}{at}") from error


def _line_of(error: BaseException) -> str | None:
    """A compiler fails long after the line ran. The node that it worked on remembers it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = (frame.f_locals.get(name) for frame in reversed(frames) for name in ("node", "n"))
    texts = [node.stack_trace or "" for node in nodes if isinstance(node, fx.Node)]
    stacks = [
        StackSummary.from_list([(file, int(line), "", "") for file, line in _FRAME.findall(text)])
        for text in (*texts, str(error))
    ]
    stacks.append(traceback.extract_tb(error.__traceback__))
    return next(filter(None, map(user_line, stacks)), None)


@contextmanager
def noting_graph_breaks(side: Side, found: list[GraphBreak]) -> Iterator[None]:
    known = len(compiler.graph_breaks())
    yield
    methods = _methods(side)
    for each in compiler.graph_breaks()[known:]:
        stack = list(reversed(each.user_stack))
        owners = (fqns for f in stack for code, fqns in methods.items() if _holds(code, f))
        frame = next((f for f in stack if is_users_file(f.filename)), stack[0] if stack else None)
        place = f"{shown(frame.filename)}:{frame.lineno}" if frame else "?"
        if all(other.place != place for other in found):
            reason = each.reason.strip().split("\n")[0]
            found.append(GraphBreak(modules=tuple(next(owners, [""])), place=place, reason=reason))


def _methods(side: Side) -> dict[CodeType, list[str]]:
    """The code of each method that the model's classes define, and the modules that have it."""
    by_class: dict[type, list[str]] = {}
    for module in side.tree.modules:
        for cls in takewhile(lambda cls: cls is not nn.Module, type(module).__mro__):
            by_class.setdefault(cls, []).append(side.tree.fqn(module))
    return {
        inspect.unwrap(function).__code__: fqns
        for cls, fqns in by_class.items()
        for function in vars(cls).values()
        if inspect.isfunction(function) and inspect.isfunction(inspect.unwrap(function))
    }


def _holds(code: CodeType, frame: FrameSummary) -> bool:
    lines = (line for _, _, line in code.co_lines())
    return code.co_filename == frame.filename and frame.lineno in lines
