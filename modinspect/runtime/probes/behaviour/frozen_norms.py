"""Finds BatchNorm layers that are frozen, and still update their statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

from modinspect.runtime import private
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.probes.experiment import is_batch_norm
from modinspect.runtime.probes.first_step import trainable
from modinspect.runtime.probes.runs import Runs
from modinspect.runtime.step import Step


@contextmanager
def watching(step: Step, prepared: Inputs) -> Iterator[list[object]]:
    moving: list[object] = []
    yield moving
    called = {frame.fqn for frame in step.recorder.frames}
    for norm in filter(is_batch_norm, step.tree.modules) if trainable(step) else ():
        weights = [t for _, t in private.own_parameters(norm).items() if t is not None]
        frozen = weights and not any(tensor.requires_grad for tensor in weights)
        tracks = getattr(norm, "track_running_stats", False) and getattr(norm, "momentum", 0) != 0
        if frozen and tracks and norm.training and step.tree.fqn(norm) in called:
            moving.append(norm)


def answer(runs: Runs) -> tuple[str, ...]:
    first = runs.ran("train")
    root = first.step.tree.modules[0]
    # By now each is in its own mode again. One in eval inside a training model was put there.
    return tuple(
        first.step.tree.fqn(norm)
        for norm in first.observed["moving_norms"]
        if norm.training or not root.training
    )
