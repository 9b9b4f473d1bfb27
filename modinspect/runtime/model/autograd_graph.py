"""Walking the autograd graph, and what it says of where a tensor came from."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from modinspect.runtime import private

# Operators that move, copy or cast values, and compute nothing.
_MOVING = re.compile(
    r"(Unsafe)?View|Reshape(Alias)?|Permute|Transpose|T|Squeeze|Unsqueeze|Expand|Slice|Select"
    r"|Index(Select)?|MaskedSelect|Gather|Clone|ToCopy|Alias|Cat|Stack|Split(WithSizes)?|Unbind"
    r"|AsStrided|Upsample\w+"
)


def node_of(tensor: Tensor | None) -> Any:
    """Its `grad_fn`. To read that raises for a view from under `no_grad` whose base has changed."""
    try:
        return getattr(tensor, "grad_fn", None)
    except RuntimeError:
        return None


def is_broadcast(node: Any) -> bool:
    """The one node with which DataParallel copies all weights to all its devices."""
    return type(node).__name__ == "BroadcastBackward"


def earlier_nodes(node: Any) -> list[Any]:
    """For DataParallel's copy of a weight, that is the weight's own node."""
    return [_past_broadcast(earlier, slot) for earlier, slot in node.next_functions]


def weight_behind(tensor: Tensor) -> Tensor:
    """The weight of which this is DataParallel's copy, or else the tensor itself."""
    if not is_broadcast(node := node_of(tensor)):
        return tensor
    return getattr(_past_broadcast(node, tensor.output_nr), "variable", tensor)


def _past_broadcast(node: Any, slot: int) -> Any:
    if not is_broadcast(node):
        return node
    weights = node.next_functions
    return weights[slot % len(weights)][0]


def nodes_between(
    outputs: Iterable[Tensor], first_number: int = 0, boundary: Iterable[Any] = ()
) -> Iterator[Any]:
    """The nodes behind `outputs`, back to the `boundary` nodes or to older ones than a number."""
    seen = {None, *boundary}
    pending = list(map(node_of, outputs))
    while pending:
        node = pending.pop()
        if node in seen or node is None or type(node) is private.AccumulateGrad:
            continue
        seen.add(node)
        if private.sequence_number(node) >= first_number:
            yield node
            pending.extend(earlier for earlier, _ in node.next_functions)


def leaves_of(nodes: Iterable[Any]) -> list[Tensor]:
    """The tensors into whose `grad` these nodes feed directly."""
    earlier = (each for node in nodes for each, _ in node.next_functions)
    return [each.variable for each in earlier if type(each) is private.AccumulateGrad]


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
