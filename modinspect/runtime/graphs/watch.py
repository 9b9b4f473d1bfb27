"""The edits made to a GraphModule, as they happen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace
from torch import fx

from modinspect.report.graph import Edit
from modinspect.runtime.graphs.comparison import compare, state_of
from modinspect.runtime.graphs.tags import fqn_of, tags_of
from modinspect.runtime.private import graphs as private


@contextmanager
def watch_graph(gm: fx.GraphModule) -> Iterator[list[Edit]]:
    """Yield a list that grows by an edit for each node created, erased or replaced.

    What torch has no hook for, such as assigning to `node.target`, is added on leaving.
    """
    if not isinstance(gm, fx.GraphModule):
        raise TypeError(f"watch_graph takes a torch.fx.GraphModule, not {type(gm).__name__}")
    with GraphWatch(gm) as watch:
        yield watch.edits


class GraphWatch:
    """`origins` has, for a node that came without tags, those of the node that it stands for."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._graph = module, module.graph
        self._before = [state_of(node) for node in module.graph.nodes]
        self.edits: list[Edit] = []
        self.origins: dict[fx.Node, dict[str, Any]] = {}
        self._expected = {node: state_of(node) for node in module.graph.nodes}
        self._created: dict[fx.Node, int] = {}  # the index of its edit
        self._by_name: dict[str, fx.Node] = {}
        # Functions, as deepcopy would follow a bound method into this whole object.
        self._hooks: dict[str, Callable[..., None]] = {
            "create_node": lambda node: self._on_create(node),
            "erase_node": lambda node: self._on_erase(node),
            "replace": lambda old, new, user: self._on_replace(old, new, user),
            "deepcopy": lambda copy: self._unhook(copy),
        }

    def __enter__(self) -> "GraphWatch":
        for event, hook in self._hooks.items():
            private.hooks(self._module, event).append(hook)
        return self

    def __exit__(self, *exception: object) -> None:
        self._unhook(self._module)
        if self._module.graph is not self._graph:
            self.compare_with(self._module.graph)
            return
        live = dict.fromkeys(self._graph.nodes)
        for node in live:
            if node not in self._expected and node not in self._created:
                self._on_create(node)
        for node, expected in list(self._expected.items()):
            if node not in live:
                self._on_erase(node)
            elif (now := state_of(node)).label != expected.label or now.inputs != expected.inputs:
                self.edits.append(Edit(action="replace", node=node.name, fqn=self._fqn(node)))
        for node in reversed(self._created):
            self._settle(node)

    def compare_with(self, graph: fx.Graph) -> None:
        """Give up what the hooks saw, for the difference between the first graph and this one."""
        edits, origins = compare(self._before, graph)
        self.origins = {n: origins[n.name].tags for n in graph.nodes if n.name in origins}
        self._created = {}
        self.edits[:] = edits
        nodes = {node.name: node for node in graph.nodes}
        for index, edit in reversed(list(enumerate(edits))):
            if edit.action == "create":
                self._created[nodes[edit.node]] = index
                self._settle(nodes[edit.node])

    def _unhook(self, module: fx.GraphModule) -> None:
        for event, hook in self._hooks.items():
            hooks = private.hooks(module, event)
            hooks[:] = [other for other in hooks if other is not hook]

    def _on_create(self, node: fx.Node) -> None:
        self._created[node], self._by_name[node.name] = len(self.edits), node
        self.edits.append(Edit(action="create", node=node.name, fqn=fqn_of(node)))

    def _on_erase(self, node: fx.Node) -> None:
        self._settle(node)
        self._expected.pop(node, None)
        self.edits.append(Edit(action="erase", node=node.name, fqn=self._fqn(node)))

    def _on_replace(self, old: fx.Node, new: str, user: fx.Node) -> None:
        """Called for each user, and when a node is renamed."""
        if user in self._expected:
            inputs = self._expected[user].inputs
            inputs[:] = [new if name == old.name else name for name in inputs]
        if (heir := self._by_name.get(new)) and heir not in self.origins:
            self.origins[heir] = self._tags(old)
            self._settle(heir)
        edit = Edit(action="replace", node=old.name, fqn=self._fqn(old), by=new)
        if self.edits[-1:] != [edit]:
            self.edits.append(edit)

    def _settle(self, node: fx.Node) -> None:
        """A node gets its `meta` and its users only after the hook has seen it made."""
        if node not in self._created:
            return
        if "fqn" not in self._tags(node):
            near = (self._tags(other) for other in self._neighbours(node))
            self.origins[node] = next((tags for tags in near if "fqn" in tags), {})
        index = self._created[node]
        self.edits[index] = replace(self.edits[index], fqn=self._fqn(node))

    def _neighbours(self, node: fx.Node) -> list[fx.Node]:
        """A helper of a new node belongs with that node. Otherwise, with what it reads."""
        helped = [user for user in node.users if user in self._created]
        return [*helped, *node.all_input_nodes, *node.users]

    def _tags(self, node: fx.Node) -> dict[str, Any]:
        fqn = fqn_of(node)
        return self.origins.get(node, {}) | tags_of(node) | ({} if fqn is None else {"fqn": fqn})

    def _fqn(self, node: fx.Node) -> str | None:
        return self._tags(node).get("fqn")
