"""lint's experiments, on the script's real batch. They run only once the script has stopped."""

import logging
from collections.abc import Collection

import torch.distributed as dist
from msgspec.structs import replace

from modinspect.errors import OwnFault
from modinspect.facts import CannotCheck, NotAsked
from modinspect.facts.behaviour import BatchLayout
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.nested import dtype_name
from modinspect.runtime.model.session import has_group
from modinspect.runtime.model.tree import unwrap
from modinspect.runtime.probes.examination import examine
from modinspect.runtime.probes.runs import StepSource
from modinspect.runtime.recording.drivers.data_parallel import spreads
from modinspect.runtime.watching.batches import Batch
from modinspect.runtime.watching.results import Results, SeenModel
from modinspect.settings.options import Options

_PART = "modinspect_part"

log = logging.getLogger("modinspect")


def leave_group() -> None:
    """One rank experiments alone. A collective must then fail, and not wait for the others."""
    if has_group():
        dist.destroy_process_group()


def experimented(results: Results, options: Options, sources: Collection[StepSource]) -> Results:
    trained = {each.model.type for each in results.models if each.model.has_backward}

    def tried(watched: SeenModel) -> SeenModel:
        model = watched.model
        why: Exception
        if results.script_failed:
            why = CannotCheck("the script did not get through its steps")
        elif not model.has_backward and model.type in trained:
            why = NotAsked("it is a copy of a model that trains")
        elif model.hidden or model.engine is not None:
            why = CannotCheck(next(iter(model.hidden.values()), "DeepSpeed has hooks on the model"))
        elif model.is_sharded:
            why = CannotCheck("a sharded model cannot run again on one rank")
        elif model.batch is None:
            why = CannotCheck(f"no call of {model.type} could be repeated")
        else:
            try:
                return _run_again(watched, model.batch, options, sources) if sources else watched
            except Exception as error:
                log.debug("", exc_info=True)
                why = CannotCheck(OwnFault(error), asked=True)
        found = {source.gives: why for source in sources} | watched.seen.found
        return replace(watched, seen=replace(watched.seen, found=found))

    return replace(results, models=tuple(map(tried, results.models)))


def _run_again(
    watched: SeenModel, batch: Batch, options: Options, sources: Collection[StepSource]
) -> SeenModel:
    model, layout = watched.model, watched.seen.found[BatchLayout]
    if isinstance(layout, Exception):
        raise layout
    options = replace(
        options,
        stats=False,
        autocast=batch.autocast and dtype_name(batch.autocast),
        causal=options.causal or layout.causal,
    )
    if batch.module is not model.root:
        # As a method of the model, so that all that is found has the model's names.
        vars(model.root)[_PART] = lambda *args, **kwargs: batch.module(*args, **kwargs)
        options, part = replace(options, method=_PART), model.tree.fqn(batch.module)
        note = f"The script calls only parts of {model.type}. The experiments ran on {part}."
        watched = replace(watched, trace=replace(watched.trace, notes=(*watched.trace.notes, note)))
    inputs = batch.inputs
    for wrapper in model.wrappers:
        if type(wrapper).__module__.startswith("opacus.") and hasattr(wrapper, "remove_hooks"):
            wrapper.remove_hooks()  # they refuse a second backward pass without a step
        if spreads(wrapper) and unwrap(wrapper) is batch.module:  # one device holds only its share
            args, kwargs = wrapper.scatter(inputs.args, inputs.kwargs, wrapper.device_ids)
            inputs = replace(inputs, args=args[0], kwargs=kwargs[0])
    for tensor in watched.trained:
        tensor.requires_grad_()  # a GAN may have been stopped with one network frozen
    loaded = Loaded.of(model.root, "module")
    again, trace = examine(loaded, options, inputs, sources, layout.batch_axis)
    if cause := (trace.error or "").partition("\n")[0]:
        why = CannotCheck(f"run again, {cause}", asked=cause.startswith("modinspect failed"))
        again.found.update((n, why) for n, f in again.found.items() if type(f) is CannotCheck)
    return replace(watched, seen=replace(watched.seen, found=again.found | watched.seen.found))
