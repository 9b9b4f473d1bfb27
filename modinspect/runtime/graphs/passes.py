"""Running a user's pass on a captured graph, and checking what is left of the model."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor, fx

from modinspect.errors import InspectError, describe
from modinspect.names import groups_by
from modinspect.report.graph import Check, Edit
from modinspect.runtime.graphs.capture import Captured
from modinspect.runtime.graphs.outputs import Outputs, difference, outputs_of
from modinspect.runtime.graphs.tags import fqn_of
from modinspect.runtime.graphs.watch import GraphWatch
from modinspect.runtime.loading.code import attribute, import_source, user_code
from modinspect.runtime.model.equality import identical
from modinspect.runtime.model.imports import imports_for
from modinspect.runtime.model.randomness import seeded
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.private import FakeTensor
from modinspect.settings.options import Options
from modinspect.settings.targets import Code

Pass = Callable[[fx.GraphModule], fx.GraphModule]


def load_pass(code: Code) -> Pass:
    """The user's function, made to return the GraphModule that it left or built."""
    spec = f"{code.source}:{code.name}"
    imports = imports_for(code.source)
    with imports:
        function = attribute(import_source(code.source), code)
    if not callable(function):
        raise InspectError(f"--pass {spec} is {type(function).__name__}, not a function.")

    def run(module: fx.GraphModule) -> fx.GraphModule:
        with imports, user_code(f"The pass {spec}"):
            result = function()(module) if isinstance(function, type) else function(module)
            result = getattr(result, "graph_module", result)  # torch's PassResult
            if isinstance(result, fx.Graph) and result is not module.graph:
                return fx.GraphModule(module, result)
        # In-place passes often return whether, or how often, they changed something.
        if result is None or isinstance(result, int | list | fx.Graph):
            return module
        if not isinstance(result, fx.GraphModule):
            raise InspectError(
                f"The pass {spec} returned {type(result).__name__}. "
                "Edit the GraphModule in place, or return a new one."
            )
        return result

    return run


def apply_pass(
    transform: Pass, captured: Captured, options: Options
) -> tuple[fx.GraphModule, list[Edit], Check]:
    module, graph = captured.module, captured.module.graph
    expected, error = outputs_of(module, captured, options)
    if error is not None:
        raise InspectError(f"The graph does not run even before the pass. {error}")
    reads, code = _Reads(module), module.code

    with GraphWatch(module) as watch, seeded(options.seed):
        result = transform(module)
    if result is not module and result.graph is not graph:
        watch.compare_with(result.graph)
    for node, tags in watch.origins.items():
        node.meta = tags | node.meta

    found: Outputs = []
    try:
        result.graph.lint()
        result.recompile()
    except Exception as broken:
        error = describe(broken).splitlines()[0]  # the rest is the graph
    else:
        found, error = outputs_of(result, captured, options)
    problem = f"the graph no longer runs. {error}" if error else difference(expected, found, code)
    after = _Reads(result)
    check = Check(
        outputs_match=False if problem else None if captured.run.fake else True,
        difference=problem,
        lost_parameters=tuple(name for name in reads.parameters if not after.has(name, reads)),
        lost_ties=tuple(names for names in reads.ties if after.splits(names, reads)),
    )
    return result, watch.edits, check


class _Reads:
    """The tensors that a graph reads, and which modules' operators read each."""

    def __init__(self, module: fx.GraphModule) -> None:
        named = list(Tree(module).tensors())
        self.held = {name: tensor for name, _, tensor in named}
        parameters = {id(tensor) for _, kind, tensor in named if kind == "parameter"}
        self.tensors: dict[str, Tensor] = {}
        self.readers: dict[int, set[str | None]] = {}
        for node in module.graph.nodes:
            for name, tensor in _read_by(module, node).items():
                self.tensors[name] = tensor
                readers = [node] if node.op == "call_module" else _readers(node)
                self.readers.setdefault(id(tensor), set()).update(map(fqn_of, readers))
        self.parameters = {n: t for n, t in self.tensors.items() if id(t) in parameters}
        self._parameter_ids = {id(tensor) for tensor in self.parameters.values()}
        names = groups_by(self.held, lambda name: id(self.held[name]))
        self.ties = [(*each,) for key, each in names.items() if each[1:] and key in self.readers]

    def has(self, name: str, before: "_Reads") -> bool:
        """Under its name, as after a deep copy, or as the same object under another."""
        return name in self.parameters or id(before.parameters[name]) in self._parameter_ids

    def splits(self, names: tuple[str, ...], before: "_Reads") -> bool:
        """Whether the names are now separate tensors, or some of the readers have their own."""
        held = {id(self.held[name]) for name in names if name in self.held}
        if len(held) > 1:
            return True
        original = before.held[names[0]]
        readers = self.readers.get(held.pop() if held else id(original))
        if not readers:
            return False  # lost as a whole, or moved as a whole
        fresh = (t for name, t in self.tensors.items() if name not in before.held)
        if any(_is_copy(tensor, original) for tensor in fresh):
            return True
        return None not in readers and len(readers) < len(before.readers[id(original)])


def _readers(node: fx.Node) -> list[fx.Node]:
    """Through what is made of the tensor alone, such as a cast that a pass has put in."""
    found = list(node.users)
    for user in found:
        if len(user.all_input_nodes) == 1:
            found += user.users
    return found


def _read_by(module: fx.GraphModule, node: fx.Node) -> dict[str, Tensor]:
    if node.op not in ("get_attr", "call_module") or not node.users:
        return {}
    try:
        value: Any = attrgetter(str(node.target))(module)
    except AttributeError:
        return {}  # the run has said so
    if node.op == "call_module":
        return {name: tensor for name, _, tensor in Tree(value, str(node.target)).tensors()}
    return {str(node.target): value} if isinstance(value, Tensor) else {}


def _is_copy(tensor: Tensor, original: Tensor) -> bool:
    if tensor is original or isinstance(original, FakeTensor):
        return False
    return tensor.dtype == original.dtype and identical(tensor, original)
