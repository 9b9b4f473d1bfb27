"""Walking the autograd graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from modinspect.runtime import private


def nodes_between(
    outputs: Iterable[Tensor], first_number: int = 0, boundary: Iterable[Any] = ()
) -> Iterator[Any]:
    """The nodes behind `outputs`, back to the `boundary` nodes or to older ones than a number."""
    seen = {None, *boundary}
    pending = [tensor.grad_fn for tensor in outputs]
    while pending:
        node = pending.pop()
        if node in seen or node is None or type(node) is private.AccumulateGrad:
            continue
        seen.add(node)
        if private.sequence_number(node) >= first_number:
            yield node
            pending.extend(earlier for earlier, _ in node.next_functions)
