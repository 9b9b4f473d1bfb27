"""FSDP and DDP keep state from step to step. Each inspected step starts and ends without any."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

from torch import Tensor

from modinspect.errors import InspectError, describe
from modinspect.runtime.distributed import private
from modinspect.runtime.tree import Tree

_reduced: WeakSet[Any] = WeakSet()


def stand_ins(tree: Tree) -> dict[int, Tensor]:
    """By id, each gathered parameter that FSDP runs with, and the sharded one that it stands for."""
    sharded = filter(private.is_fsdp, tree.modules)
    return {key: own for module in sharded for key, own in private.fsdp_stand_ins(module).items()}


def refuse_first_fsdp(tree: Tree) -> None:
    if any(map(private.is_first_fsdp, tree.wrappers)):
        raise InspectError(
            "FullyShardedDataParallel flattens the parameters, which hides their names and shapes. "
            "Shard with torch.distributed.fsdp.fully_shard, or inspect the model unwrapped."
        )


@contextmanager
def fsdp_at_rest(tree: Tree) -> Iterator[None]:
    """Without a backward pass the root stays gathered, and after an error anything may."""
    modules = list(filter(private.is_fsdp, tree.modules))
    try:
        for module in modules:
            private.start_fsdp(module)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise InspectError(f"FSDP cannot run this model: {describe(error)}") from error
    for module in modules:
        module.reshard()
    try:
        yield
    finally:
        for module in modules:
            private.rest_fsdp(module)


def has_reduced(ddp: Any) -> bool:
    return ddp in _reduced


@contextmanager
def ddp_reducing_once(tree: Tree, went_backward: Callable[[], bool]) -> Iterator[None]:
    """After one backward pass DDP is stepped over.

    Its second step would rebuild the buckets, or raise about the unused parameter that lint has yet
    to name.
    """
    wrappers = list(filter(private.is_ddp, tree.wrappers))
    with ExitStack() as stack:
        for ddp in wrappers:
            stack.callback(private.rest_ddp, ddp)
            if has_reduced(ddp):
                vars(ddp)["forward"] = ddp.module
                stack.callback(vars(ddp).pop, "forward")
        yield
    if went_backward():
        _reduced.update(wrappers)
