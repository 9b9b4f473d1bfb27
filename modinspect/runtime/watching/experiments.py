"""lint's experiments, on the script's real batch. They run only once the script has stopped."""

import logging
from collections.abc import Collection

import torch.distributed as dist
from msgspec.structs import replace

from modinspect.errors import describe
from modinspect.report.observations import Question
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.nested import dtype_name
from modinspect.runtime.model.session import has_group
from modinspect.runtime.probes import examine
from modinspect.runtime.watching.results import EXPERIMENTS, SeenModel
from modinspect.settings.options import Options

_PART = "modinspect_part"

log = logging.getLogger("modinspect")


def leave_group() -> None:
    """One rank experiments alone. A collective must then fail, and not wait for the others."""
    if has_group():
        dist.destroy_process_group()


def experimented(
    watched: SeenModel, options: Options, questions: Collection[Question]
) -> SeenModel:
    model, asked = watched.model, [question for question in EXPERIMENTS if question in questions]
    if model.is_sharded:
        return without_experiments(watched, "a sharded model cannot run again on one rank")
    if (batch := model.batch) is None:
        return without_experiments(watched, f"no call of {model.type} could be repeated")
    options = replace(
        options,
        stats=False,
        autocast=batch.autocast and dtype_name(batch.autocast),
        causal=options.causal or model.predicts_next_token,
    )
    if batch.module is not model.root:
        # As a method of the model, so that all that is found has the model's names.
        vars(model.root)[_PART] = lambda *args, **kwargs: batch.module(*args, **kwargs)
        options, part = replace(options, method=_PART), model.tree.fqn(batch.module)
        note = f"The script calls only parts of {model.type}. The experiments ran on {part}."
        watched = replace(watched, trace=replace(watched.trace, notes=(*watched.trace.notes, note)))
    for tensor in watched.trained:
        tensor.requires_grad_()  # a GAN may have been stopped with one network frozen
    try:
        found, trace = examine(Loaded.of(model.root, "module"), options, batch.inputs, asked)
    except Exception as error:
        log.debug("", exc_info=True)
        return without_experiments(watched, f"running it again failed: {describe(error)}")
    cause = (trace.error or "").partition("\n")[0]
    unanswered = {q: f"run again, {cause}" if cause else why for q, why in found.unanswered.items()}
    seen = watched.seen
    found = replace(
        found,
        unanswered=seen.unanswered | unanswered,
        gradients=seen.gradients,
        held=seen.held,
        behaviour=replace(
            found.behaviour,
            loss_inputs=seen.behaviour.loss_inputs,
            broadcasts=seen.behaviour.broadcasts,
            # The experiment put the whole model in train mode, and the script may not.
            moving_norms=tuple(n for n in found.behaviour.moving_norms if n in model.active),
            zero_gradients=found.behaviour.zero_gradients if model.has_backward else (),
        ),
        without_ddp=seen.without_ddp,
        ddp_told=seen.ddp_told,
    )
    return replace(watched, seen=watched.settle(found))


def without_experiments(watched: SeenModel, reason: str) -> SeenModel:
    unanswered = watched.seen.unanswered | dict.fromkeys(EXPERIMENTS, reason)
    return replace(watched, seen=replace(watched.seen, unanswered=unanswered))
