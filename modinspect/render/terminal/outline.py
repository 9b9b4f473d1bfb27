"""The lines that join a tree's rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Node = TypeVar("Node")

# Deeper rows give their level as a number: lines that long would leave no room for names.
_MOST_GUIDES = 16


def outline(
    roots: Sequence[Node], children: Callable[[Node, int], Sequence[Node]]
) -> Iterator[tuple[Node, str, str]]:
    """Each node in order, with the guide for its own line and the guide for lines below it."""
    pending = [(node, 0, "", True) for node in reversed(roots)]
    while pending:
        node, depth, above, last = pending.pop()
        if depth > _MOST_GUIDES:
            branch, trunk = f"{above}[{depth}] ", above
        elif depth:
            branch, trunk = above + ("└ " if last else "├ "), above + ("  " if last else "│ ")
        else:
            branch = trunk = ""
        inside = children(node, depth)
        yield node, branch, trunk + ("│ " if inside else "")
        pending += [(child, depth + 1, trunk, not i) for i, child in enumerate(reversed(inside))]
