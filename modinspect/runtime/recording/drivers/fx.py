"""Graphs from torch.fx and torch.export, whose nodes remember the modules they came from."""

import inspect
from collections.abc import Callable, Set
from functools import partial, wraps
from typing import Any, NamedTuple, cast

from torch import fx, nn

from modinspect.names import join
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.recording.drivers.regions import enter_region, in_line, leave_region
from modinspect.runtime.recording.recorder import Recorder

_REGION_EDGES = (enter_region, leave_region)


class Scope(NamedTuple):
    """One call of a module that the graph has inlined. `key` tells repeated calls apart."""

    key: str
    fqn: str
    type: str


def scopes_of(node: fx.Node) -> tuple[Scope, ...]:
    """The calls that a node was made in, outermost first, without the root."""
    stack = node.meta.get("nn_module_stack") or {}
    scopes = [
        Scope(key, fqn, getattr(cls, "__name__", None) or str(cls).rpartition(".")[2])
        for key, (fqn, cls) in stack.items()
        if fqn and not fqn.startswith("_empty_nn_module_stack")
    ]
    if node.op == "call_module":
        # That module really is called, and hooks see it.
        return tuple(scope for scope in scopes if scope.fqn != node.target)
    return tuple(scopes)


class ScopedInterpreter(fx.Interpreter):
    """Runs a graph node by node, entering and leaving the inlined calls on the way."""

    def __init__(
        self, recorder: Recorder, fqn: str, module: fx.GraphModule, state: Set[str] = frozenset()
    ) -> None:
        """`state` names the nodes that are parameters, buffers or their new values."""
        super().__init__(module, graph=in_line(module))
        self._state = state
        self.extra_traceback = False
        self._recorder = recorder
        self._fqn = fqn
        self._opens: dict[fx.Node, list[_Span]] = {}
        self._closes: dict[fx.Node, list[_Span]] = {}
        for span in _spans(self.graph):
            self._opens.setdefault(span.nodes[0], []).append(span)
            self._closes.setdefault(span.nodes[-1], []).insert(0, span)

    def run(self, *args: Any, **_: Any) -> Any:
        # The module's own graph knows how its inputs and outputs are nested.
        nesting = cast(fx.GraphModule, self.module).graph
        try:
            return nesting.process_outputs(
                super().run(*nesting.process_inputs(*args), enable_io_processing=False)
            )
        finally:
            for node, context in reversed(self.env.items()):
                if node.target is enter_region:  # still open, after an error
                    leave_region(context)

    def run_node(self, node: fx.Node) -> Any:
        for span in self._opens.get(node, ()):
            inputs = tuple(self.env[source] for source in span.inputs(self._state))
            self._recorder.enter(join(self._fqn, span.scope.fqn), span.scope.type, inputs, {})
        self.env[node] = super().run_node(node)
        for span in self._closes.get(node, ()):
            self._recorder.exit(tuple(self.env[result] for result in span.outputs(self._state)))
        return self.env[node]


class _Span(NamedTuple):
    scope: Scope
    nodes: list[fx.Node]

    def inputs(self, state: Set[str]) -> list[fx.Node]:
        inside = set(self.nodes)
        sources = (source for node in self.nodes for source in node.all_input_nodes)
        outside = (source for source in dict.fromkeys(sources) if source not in inside)
        return [node for node in outside if node.op != "get_attr" and node.name not in state]

    def outputs(self, state: Set[str]) -> list[fx.Node]:
        inside = set(self.nodes)
        used = [node for node in self.nodes if not inside.issuperset(node.users)]
        return [node for node in used if node.name not in state] or self.nodes[-1:]


def _spans(graph: fx.Graph) -> list[_Span]:
    spans: list[_Span] = []
    opened: list[_Span] = []
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr", "output") or node.target in _REGION_EDGES:
            continue
        scopes = scopes_of(node)
        kept = 0
        while kept < min(len(scopes), len(opened)) and opened[kept].scope == scopes[kept]:
            kept += 1
        opened[kept:] = [_Span(scope, []) for scope in scopes[kept:]]
        spans += opened[kept:]
        for span in opened:
            span.nodes.append(node)
    return spans


class Program(nn.Module):
    """The root of a module tree rebuilt around a graph. It runs only while it is watched."""

    interpreter: Callable[[fx.GraphModule, Set[str]], fx.Interpreter]


def watch(recorder: Recorder, tree: Tree) -> None:
    """Interpret the tree's graphs in place of their code. The state guard undoes it."""
    parts = set(map(id, tree.graph_parts))
    for module in tree.instances((Program, fx.GraphModule)):
        if isinstance(module, Program):
            module.interpreter = partial(ScopedInterpreter, recorder, tree.fqn(module))
        elif id(module) not in parts and any(map(scopes_of, in_line(module).nodes)):
            vars(module)["forward"] = _interpreted(module, recorder, tree.fqn(module))


def _interpreted(module: fx.GraphModule, recorder: Recorder, fqn: str) -> Any:
    signature = inspect.signature(module.forward)

    def forward(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return ScopedInterpreter(recorder, fqn, module).run(*bound.args, *bound.kwargs.values())

    return wraps(module.forward)(forward)
