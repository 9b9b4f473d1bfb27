"""TorchScript, where hooks see nothing: marker operators are put into each forward's graph."""

import io
import re
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, jit

from modinspect.errors import describe
from modinspect.runtime import private
from modinspect.runtime.model.attributes import attributes_of, set_script_attributes
from modinspect.runtime.model.tree import Tree, own_tensors, type_name
from modinspect.runtime.recording.naming import Names
from modinspect.runtime.recording.recorder import Recorder

# Tracing numbers repeated calls (forward1); scripting numbers overloads (forward__0).
_FORWARD = re.compile(r"forward(__)?\d*")
_ARITHMETIC = {"aten::add": 3, "aten::sub": 3, "aten::mul": 2, "aten::div": 2}  # their arguments

# hash of a running script object -> where its calls go, and the module that it stands for
_watched: dict[int, tuple[Recorder, str, Any]] = {}
_marked: "weakref.WeakSet[Any]" = weakref.WeakSet()


def load_marked(source: Any, device: str | None = None) -> jit.ScriptModule:
    """Markers take effect only in a module that has never run, so they go in on loading."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.*")
        module: jit.ScriptModule = private.load_script(source, map_location=device)
    _define_markers()
    classes = {}
    for inner in Tree(module).modules:
        _marked.add(inner)
        classes[private.script_class(inner)] = inner
    for inner in classes.values():
        for name, method in private.script_methods(inner).items():
            # A fork would make the order of calls vary from run to run.
            private.inline_forks(method.graph)
            _restore_numbers(method.graph)
            if _FORWARD.fullmatch(name):
                _mark(method.graph)
    return module


@contextmanager
def watch(recorder: Recorder, names: Names, tree: Tree, notes: list[str]) -> Iterator[None]:
    """Record inside the tree's scripted modules. The state guard undoes what this sets on them."""
    scripted = tree.instances(jit.ScriptModule)
    running: dict[int, tuple[Recorder, str, Any]] = {}
    covered: set[int] = set()
    for outer in scripted:
        if id(outer) in covered:
            continue
        inside = Tree(outer)
        covered.update(inside.names)
        where = tree.fqn(outer) or type_name(outer)
        if not hasattr(outer, "training"):
            notes.append(f"{where} is frozen: its layers are inlined, its weights are constants.")
        try:
            twin = outer if outer in _marked else _marked_copy(outer)
        except RuntimeError as error:
            notes.append(f"Calls inside {where} are not shown: {describe(error).splitlines()[0]}")
            continue
        for (_, module), (_, copy) in zip(inside.named, Tree(twin).named, strict=True):
            running[hash(private.script_core(copy))] = recorder, tree.fqn(module), module
            if copy is not module:
                _run_in_place_of(module, copy)
        names.hide(inside.modules)

    _watched.update(running)
    try:
        with private.optimized_execution(False) if scripted else nullcontext():
            yield
    finally:
        for key in running:
            del _watched[key]


def _marked_copy(module: jit.ScriptModule) -> jit.ScriptModule:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.*")
        private.save_script(module, buffer)
    buffer.seek(0)
    return load_marked(buffer)


def _run_in_place_of(module: Any, copy: Any) -> None:
    """The copy takes the original's tensors, so ties and gradients are the original's."""
    set_script_attributes(copy, attributes_of(module))
    vars(module).update(private.script_methods(copy))


def _restore_numbers(graph: Any) -> None:
    """Tracing stores Python's numbers as tensors, which would make `arange(8) * 0.5` float64.

    torch's optimizer turns them back, in these operators. It is off while we watch.
    """
    for kind, arguments in _ARITHMETIC.items():
        for node in graph.findAllNodes(kind):
            other = node.inputsAt(1).toIValue() if node.inputsSize() == arguments else None
            if isinstance(other, Tensor) and not other.dim():
                with graph.insert_point_guard(node):
                    node.replaceInput(1, graph.insertConstant(other.item()))


def _mark(graph: Any) -> None:
    module, *arguments = graph.inputs()
    first = next(iter(graph.nodes()), graph.return_node())
    _insert(graph, "modinspect::enter", module, arguments, before=first)
    _insert(graph, "modinspect::exit", module, list(graph.outputs()), before=graph.return_node())


def _insert(graph: Any, operator: str, module: Any, values: list[Any], before: Any) -> None:
    values = [part for value in values for part in _plain_parts(graph, value, before)]
    bundle = graph.create("prim::TupleConstruct", values).insertBefore(before)
    bundle.output().setType(private.script_tuple_type([value.type() for value in values]))
    graph.create(operator, [module, bundle.output()], 0).insertBefore(before)


def _plain_parts(graph: Any, value: Any, before: Any) -> list[Any]:
    """The parts of a value that can pass to Python: an instance of a script class cannot."""
    kind = value.type()
    if _is_plain(kind):
        return [value] if _holds_tensor(kind) else []
    if kind.kind() != "TupleType":
        return []
    unpack = graph.create("prim::TupleUnpack", [value], len(kind.elements())).insertBefore(before)
    for output, element in zip(unpack.outputs(), kind.elements(), strict=True):
        output.setType(element)
    return [part for output in unpack.outputs() for part in _plain_parts(graph, output, before)]


def _is_plain(kind: Any) -> bool:
    opaque = ("ClassType", "InterfaceType", "EnumType", "AnyType", "FutureType", "AwaitType")
    return kind.kind() not in opaque and all(map(_is_plain, kind.containedTypes()))


def _holds_tensor(kind: Any) -> bool:
    return kind.kind() == "TensorType" or any(map(_holds_tensor, kind.containedTypes()))


def _entered(core: Any, arguments: tuple[Any, ...]) -> None:
    if watched := _watched.get(hash(core)):
        recorder, fqn, module = watched
        # Tracing turns a tied weight into an argument of its second owner.
        own = {id(tensor) for tensor in own_tensors(module)}
        arguments = tuple(a for a in arguments if not (isinstance(a, Tensor) and id(a) in own))
        recorder.enter(fqn, type_name(module), arguments, {}, id(module))


def _exited(core: Any, results: tuple[Any, ...]) -> None:
    if watched := _watched.get(hash(core)):
        watched[0].exit(results)


@cache
def _define_markers() -> torch.library.Library:
    library = torch.library.Library("modinspect", "DEF")
    for name, kernel in (("enter", _entered), ("exit", _exited)):
        # Conservative alias analysis keeps dead-code removal from dropping the markers.
        library.define(f"{name}(Any module, Any values) -> ()", alias_analysis="CONSERVATIVE")
        for key in ("CompositeExplicitAutograd", private.KEY_ABOVE_MODES):
            library.impl(name, kernel, key)
    return library
