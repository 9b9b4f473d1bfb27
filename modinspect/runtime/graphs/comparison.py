"""The edits that lead from one graph to another, where no hook saw them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch import fx

from modinspect.report.graph import Edit
from modinspect.runtime.graphs.tags import fqn_of, tags_of


class NodeState(NamedTuple):
    """A node as it was at one time. `label` is all that it does, but for which nodes it reads."""

    name: str
    op: str
    label: Hashable
    inputs: list[str]
    fqn: str | None
    tags: dict[str, Any]


def state_of(node: fx.Node) -> NodeState:
    leaves: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), leaves.append)
    constants = tuple(None if isinstance(leaf, fx.Node) else repr(leaf) for leaf in leaves)
    label = (node.op, node.target, constants, tuple(node.kwargs))
    inputs = [leaf.name for leaf in leaves if isinstance(leaf, fx.Node)]
    return NodeState(node.name, node.op, label, inputs, fqn_of(node), tags_of(node))


def compare(before: list[NodeState], graph: fx.Graph) -> tuple[list[Edit], dict[str, NodeState]]:
    """The edits, and for each name in `graph` the earlier node that it is, or stands in for."""
    after = [state_of(node) for node in graph.nodes]
    old = {node.name: node for node in before}
    same = _Matching(before, after).same
    replaced: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for node in after:
        if node.name in same:
            for was, now in zip(old[same[node.name]].inputs, node.inputs, strict=True):
                if same.get(now) != was:
                    replaced[now][was] = None

    origins = {now: old[next(iter(names))] for now, names in replaced.items()}
    origins |= {now: old[was] for now, was in same.items()}
    edits = []
    for node in after:
        if node.name not in same and node.op == "output":
            edits.append(Edit(action="replace", node=node.name, fqn=node.fqn))
        elif node.name not in same:
            fqn = origins[node.name].fqn if node.fqn is None and node.name in origins else node.fqn
            edits.append(Edit(action="create", node=node.name, fqn=fqn))
        for was in replaced.get(node.name, ()):
            edits.append(Edit(action="replace", node=was, fqn=old[was].fqn, by=node.name))
    kept = set(same.values())
    gone = (node for node in before if node.name not in kept and node.op != "output")
    edits += [Edit(action="erase", node=node.name, fqn=node.fqn) for node in gone]
    return edits, origins


class _Matching:
    """Pairs nodes by what they do and where they stand, since a rebuilt graph renumbers names.

    It spreads along edges from the nodes that are sure: inputs and attributes.
    """

    def __init__(self, before: list[NodeState], after: list[NodeState]) -> None:
        self._old, self._new = ({node.name: node for node in side} for side in (before, after))
        self._old_users, self._new_users = _users(before), _users(after)
        self.same: dict[str, str] = {}  # new name -> old name
        self._taken: set[str] = set()

        self._pair_exact(before, after)
        self._spread([(was, now) for now, was in self.same.items()])
        # What is still apart is the output, or lies between two changes. Names are the last clue.
        for name in reversed(self._new):
            if name in self._old and self._pair(name, name):
                self._spread([(name, name)])

    def _pair_exact(self, before: list[NodeState], after: list[NodeState]) -> None:
        """The same operator on the same arguments, all the way back."""
        waiting: defaultdict[Hashable, list[str]] = defaultdict(list)
        for node in reversed(before):
            waiting[node.label, *node.inputs].append(node.name)
        for node in after:
            if names := waiting.get((node.label, *map(self.same.get, node.inputs))):
                twin = node.name if node.name in names else names[-1]
                names.remove(twin)
                self._pair(twin, node.name)

    def _spread(self, pending: list[tuple[str, str]]) -> None:
        while pending:
            was, now = pending.pop()
            pending += [pair for pair in self._neighbours(was, now) if self._pair(*pair)]

    def _neighbours(self, was: str, now: str) -> Iterator[tuple[str, str]]:
        yield from zip(self._old[was].inputs, self._new[now].inputs, strict=True)
        for place, users in self._old_users[was].items():
            others = [name for name in self._new_users[now][place] if name not in self.same]
            yield from zip([n for n in users if n not in self._taken], others, strict=False)

    def _pair(self, was: str, now: str) -> bool:
        if was in self._taken or now in self.same or self._old[was].label != self._new[now].label:
            return False
        self.same[now] = was
        self._taken.add(was)
        return True


def _users(nodes: list[NodeState]) -> dict[str, dict[Hashable, list[str]]]:
    """For each node, its users by their label and the argument that it is to them."""
    users: dict[str, dict[Hashable, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node in nodes:
        for position, name in enumerate(node.inputs):
            users[name][node.label, position].append(node.name)
    return users
