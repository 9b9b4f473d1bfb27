"""What the autograd graph says of where a tensor came from."""

import re
from collections.abc import Iterator
from typing import Any

# Operators that move, copy or cast values, and compute nothing.
_MOVING = re.compile(
    r"(Unsafe)?View|Reshape(Alias)?|Permute|Transpose|T|Squeeze|Unsqueeze|Expand|Slice|Select"
    r"|Index(Select)?|MaskedSelect|Gather|Clone|ToCopy|Alias|Cat|Stack|Split(WithSizes)?|Unbind"
    r"|AsStrided|Upsample\w+"
)


def kind(node: Any) -> str:
    """`Softmax` for a SoftmaxBackward0, and nothing for no node."""
    return "" if node is None else type(node).__name__.partition("Backward")[0]


def inputs_of(node: Any) -> Iterator[Any]:
    return (earlier for earlier, _ in node.next_functions if earlier is not None)


def moves_behind(node: Any) -> Iterator[Any]:
    """This node and those behind it, up to the first that computes something."""
    while node is not None:
        yield node
        node = next(inputs_of(node), None) if is_move(node) else None


def producer(node: Any) -> Any:
    """The node that computed the values, however they were reshaped, picked or cast since."""
    return [None, *moves_behind(node)][-1]


def is_move(node: Any) -> bool:
    return bool(_MOVING.fullmatch(kind(node)))
