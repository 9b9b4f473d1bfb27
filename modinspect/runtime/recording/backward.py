"""Running the backward pass, and putting calls in its order."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modinspect.runtime import private
from modinspect.runtime.model.autograd_graph import leaves_of, nodes_between
from modinspect.runtime.model.nested import all_tensors, named_tensors
from modinspect.runtime.recording.recorder import Frame, Recorder


def backward_roots(output: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Where the backward pass starts, and the cotangent of each: the loss, or every output."""
    loss = loss_in(output)
    if isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1:
        return [loss], [torch.ones_like(loss)]
    # Not `output.sum()`: after a LayerNorm or a softmax, its gradient is exactly zero.
    sources = loss if any(t.requires_grad for t in all_tensors(loss)) else output
    roots = [tensor for tensor in all_tensors(sources) if tensor.requires_grad]
    return roots, [_cotangent(root) for root in roots]


def loss_in(output: Any) -> Any:
    with suppress(KeyError, AttributeError):
        return output.get("loss") if isinstance(output, Mapping) else output.loss
    return None


def named_losses(output: object) -> list[Tensor]:
    return [tensor for name, tensor in named_tensors(output) if name and "loss" in name]


def _cotangent(output: Tensor) -> Tensor:
    if output.layout in (torch.strided, torch.jagged):
        return torch.randn_like(output)
    return output.detach().clone()  # the same sparsity pattern


class _Start(torch.autograd.Function):
    """One scalar over all the roots. Its node runs first, and hands out the cotangents."""

    @staticmethod
    def forward(ctx: Any, begin: Callable[[], list[Tensor]], *roots: Tensor) -> Tensor:
        ctx.begin = begin
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.begin()


def _run_backward(
    roots: list[Tensor], begin: Callable[[], list[Tensor]], keep_graph: bool = True
) -> None:
    start = _Start.apply(begin, *roots)  # type: ignore[no-untyped-call]
    with torch.autograd.set_multithreading_enabled(False):
        # The model may hold part of the graph, which must outlive this pass.
        start.backward(retain_graph=keep_graph)


class BackwardPass:
    """Asks autograd once for the order that it plans, rather than hooking every node.

    A reentrant checkpoint runs a task of its own, which that plan does not list. Only its nodes
    are hooked, as they are recomputed.
    """

    def __init__(self, recorder: Recorder, on_leaf: Callable[[Tensor], None]) -> None:
        self._recorder = recorder
        self._on_leaf = on_leaf
        self._task = -1
        self._planned: list[Any] = []
        self._outer_node: Any = None
        self._started: list[Any] = []
        self._nested: defaultdict[Any, list[Frame | None]] = defaultdict(list)
        self._recomputing: list[int] = []

    def run(self, roots: list[Tensor], cotangents: list[Tensor], keep_graph: bool = True) -> None:
        def begin() -> list[Tensor]:
            self._task = private.graph_task_id()
            nodes, leaf = private.planned_nodes()[1:], private.AccumulateGrad  # after _Start's own
            self._planned += [node for node in nodes if type(node) is not leaf]
            for tensor in [node.variable for node in nodes if type(node) is leaf]:
                self._on_leaf(tensor)
            return cotangents

        with self._recorder.listening(self):
            _run_backward(roots, begin, keep_graph)

    def order(self, last_node: Any = None) -> tuple[int, ...]:
        """Call ids, each where the first node of its own or of a call inside it ran."""
        ids: dict[int, None] = {}
        for frame in dict.fromkeys(self._owners(last_node)):
            if frame is None or frame.id in ids:
                continue
            fresh = []
            while frame is not None and frame.id not in ids:
                fresh.append(frame.id)
                frame = frame.parent
            while fresh:
                ids[fresh.pop()] = None
        return tuple(ids)

    def failing_node(self, roots: list[Tensor], cotangents: list[Tensor]) -> Any:
        """After a failure. Unless nodes were watched the first time, this runs backward again."""
        if not self._started:
            frames, nested = len(self._recorder.frames), self._nested
            self._nested = defaultdict(list)
            with self.watching_nodes(roots), suppress(Exception, SystemExit):
                _run_backward(roots, lambda: cotangents)
                self._started.clear()
            del self._recorder.frames[frames:]
            self._nested = nested
        return self._started[-1] if self._started else None

    @contextmanager
    def watching_nodes(self, roots: list[Tensor]) -> Iterator[None]:
        with ExitStack() as hooks:
            for node in nodes_between(roots):
                hooks.enter_context(
                    node.register_prehook(lambda _, n=node: self._started.append(n))
                )
            yield

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if private.graph_task_id() == self._task:
            self._outer_node = private.running_node()
        self._recomputing.append(private.next_sequence_number())

    def exited(self, frame: Frame, output: Any) -> None:
        first = self._recomputing.pop()
        if not self._recomputing:
            for node in nodes_between(all_tensors(output), first):
                node.register_prehook(partial(self._ran_nested, self._recorder.owner(node)))
                for leaf in leaves_of([node]):
                    self._on_leaf(leaf)

    def _ran_nested(self, frame: Frame | None, gradients: Any) -> None:
        self._nested[self._outer_node].append(frame)

    def _owners(self, last_node: Any) -> Iterable[Frame | None]:
        nodes = self._planned
        if last_node is not None and last_node in nodes:
            nodes = nodes[: nodes.index(last_node) + 1]
        owners = self._recorder.owners(nodes)
        if not self._nested:
            return owners
        pairs = zip(nodes, owners, strict=True)
        return [frame for node, owner in pairs for frame in (owner, *self._nested.get(node, ()))]
