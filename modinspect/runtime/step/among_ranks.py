"""What a step needs around it once there is a process group."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from modinspect.errors import InspectError
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model import parallel, session
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.private import FakeTensor
from modinspect.runtime.private import distributed as private
from modinspect.runtime.recording import collectives
from modinspect.runtime.recording.recorder import Recorder
from modinspect.runtime.recording.traffic import Traffic
from modinspect.settings.options import Options

_NEVER_REDUCED = (
    "DDP did not reduce the gradients. It waits for every trainable parameter to get one: "
    "`modinspect lint` names those that do not."
)


class _Running(Protocol):
    recorder: Recorder
    notes: list[str]
    ran_backward: bool


@contextmanager
def among_ranks(step: _Running, tree: Tree, loaded: Loaded, options: Options) -> Iterator[Traffic]:
    ours = session.current
    parallel.refuse_first_fsdp(tree)
    # A caller's own DDP is left alone: their other ranks may not be inspecting it.
    ddps = list(filter(private.is_ddp, tree.wrappers)) if ours else []
    if options.fake:
        _refuse_real_shards(tree, under_ddp=bool(ddps))
    reducing = loaded.through_wrappers and ddps and not any(map(parallel.has_reduced, ddps))
    traffic = Traffic(step.recorder)
    with ExitStack() as stack:
        stack.enter_context(parallel.fsdp_at_rest(loaded.module, tree))
        if ours and ours.lockstep:
            stack.enter_context(ours.lockstep.step(step))
        for ddp in ddps:
            stack.enter_context(parallel.reducing(ddp) if reducing else parallel.stepped_over(ddp))
        stack.enter_context(collectives.watching(traffic.note))
        yield traffic
        if reducing and step.ran_backward and not traffic.has_backward():
            step.notes.append(_NEVER_REDUCED)


def _refuse_real_shards(tree: Tree, *, under_ddp: bool) -> None:
    for _, kind, tensor in tree.tensors():
        held = private.is_dtensor(tensor) or (under_ddp and kind == "parameter")
        if held and not isinstance(private.local_part(tensor), FakeTensor):
            raise InspectError(
                "--fake cannot replace the weights of a model that is already distributed. "
                "Name the function that builds it, as in model.py:build."
            )
