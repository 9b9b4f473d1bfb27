"""What a step needs around it once there is a process group."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from modinspect.errors import InspectError
from modinspect.runtime.distributed import collectives, session, wrappers
from modinspect.runtime.distributed.hollow import RealBookkeeping, is_hollow
from modinspect.runtime.distributed.traffic import Traffic
from modinspect.runtime.private import distributed as private

if TYPE_CHECKING:
    from modinspect.runtime.step import Step

_NEVER_REDUCED = (
    "DDP did not reduce the gradients. It waits for every trainable parameter to get one: "
    "`modinspect lint` names those that do not."
)


@contextmanager
def distributed_step(step: Step) -> Iterator[Traffic]:
    ours, tree = session.current, step.tree
    wrappers.refuse_first_fsdp(tree)
    # A caller's own DDP is left alone: their other ranks may not be inspecting it.
    ddps = list(filter(private.is_ddp, tree.wrappers)) if ours else []
    if step.options.fake:
        _refuse_real_shards(step, under_ddp=bool(ddps))
    reducing = step.loaded.through_wrappers and ddps and not any(map(wrappers.has_reduced, ddps))
    traffic = Traffic(step.recorder)
    with ExitStack() as stack:
        stack.enter_context(wrappers.fsdp_at_rest(step.loaded.module, tree))
        if ours and ours.lockstep:
            stack.enter_context(ours.lockstep.step(step))
        for ddp in ddps:
            stack.enter_context(wrappers.reducing(ddp) if reducing else wrappers.stepped_over(ddp))
        if reducing and step.options.fake:
            stack.enter_context(RealBookkeeping())
        stack.enter_context(collectives.watching(traffic.note))
        yield traffic
        if reducing and step.ran_backward and not traffic.has_backward():
            step.notes.append(_NEVER_REDUCED)


def _refuse_real_shards(step: Step, *, under_ddp: bool) -> None:
    for _, kind, tensor in step.tree.tensors():
        held = private.is_dtensor(tensor) or (under_ddp and kind == "parameter")
        if held and not is_hollow(tensor):
            raise InspectError(
                "--fake cannot replace the weights of a model that is already distributed. "
                "Name the function that builds it, as in model.py:build."
            )
