"""What a watch hands over: for each model, all that the rules and the views need."""

import logging
import re
import traceback
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from modinspect.errors import InspectError, OwnFault, describe
from modinspect.facts import Need, Observations, Place
from modinspect.facts.strays import ReadStrays
from modinspect.paths import shown
from modinspect.report.inventory import Inventory
from modinspect.report.loop import OptimizerInfo, ParameterGroup
from modinspect.report.trace import Trace
from modinspect.runtime import private
from modinspect.runtime.events import Ended
from modinspect.runtime.events.bus import fact_from
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.source import user_line
from modinspect.runtime.probes.examination import examine
from modinspect.runtime.probes.left_behind import left_behind
from modinspect.runtime.recording.recording import uncalled
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.children import unseen_training
from modinspect.runtime.watching.loop import Loop
from modinspect.runtime.watching.models import Model
from modinspect.runtime.watching.optimizers import Tracked
from modinspect.runtime.watching.rehearsal.reach import Reach, reach_of
from modinspect.runtime.watching.replicas import Replicas
from modinspect.runtime.watching.watcher import Watcher
from modinspect.settings.options import Options
from modinspect.text import name_ranks, plural, shape_text

_THREAD = "The script trains in another thread, which cannot be watched. Train in the main thread."
_SILENT = "No word came from {}, which died or hangs."

log = logging.getLogger("modinspect")


class SeenModel(Struct, frozen=True, kw_only=True):
    title: str
    model: Model
    inventory: Inventory
    trace: Trace
    seen: Observations
    trained: tuple[Tensor, ...]  # the parameters that got a gradient
    gradient_norms: dict[str, float | None]


class Results(Struct, frozen=True, kw_only=True):
    models: tuple[SeenModel, ...]
    optimizers: tuple[OptimizerInfo, ...]
    steps: int
    error: str | None  # if there is a model, it is on one of the traces too
    script_failed: bool  # False if the error is only ours
    reach: Reach
    stopped: str | None = None


def results_of(
    watcher: Watcher, *, failure: BaseException | str | None = None, rank_seconds: float
) -> Results:
    """Call once the hooks are off. `failure` is what ended the script, if it ended badly."""
    loop, replicas = watcher.loop, watcher.bus.add(Replicas)
    with private.unwatched():
        error, failed = _failure(watcher, failure)
        watcher.attempt(loop.take_stock, set())
        watcher.attempt(loop.uses.close)
        loop.name_models()
        loop.bus.send(Ended())
        ours = _own_failure(watcher)
        loop.cut_short = bool(error or ours or watcher.was_captured)
        if not loop.steps.passes and not (error or ours):
            error = _THREAD if watcher.stepped_in_other_thread else unseen_training(watcher.starts)
        if replicas.store is not None:
            seconds = min(rank_seconds, 3) if error or ours else rank_seconds
            watcher.attempt(replicas.exchange, error or ours, seconds)
            heard = replicas.heard.items()
            theirs = (f"On rank {n}: {rank.error}" for n, rank in heard if n and rank.error)
            silent = [n for n in range(replicas.world_size) if n not in replicas.heard]
            gone = _SILENT.format(name_ranks(silent)) if error and silent else None
            error = "\n".join(filter(None, (gone, error, *theirs))) if not replicas.rank else error
        reach = reach_of(loop.passes, "error" if error or ours else watcher.ending)
        optimizers = watcher.attempt(_optimizers, loop) if loop.titles else None
        results = Results(
            models=(),
            optimizers=optimizers or (),
            steps=loop.steps.taken,
            error="\n".join(filter(None, (error, _own_failure(watcher)))) or None,
            script_failed=bool(error),
            reach=reach,
        )
        if not loop.titles:
            return results
        main = next(iter(loop.titles))
        failed = failed if failed in loop.titles else main
        whole = [source for source in watcher.sources if Model not in source.takes]
        common = {source.gives: fact_from(source.fact, loop, main) for source in whole}
        seen = {
            m: _seen(m, watcher, common, results.error if m is failed else None)
            for m in loop.titles
        }
        if isinstance(failure, Exception) and (strays := left_behind(failed.tree, failure)):
            seen[failed].seen.found[ReadStrays] = strays
        return replace(results, models=tuple(seen.values()))


def _own_failure(watcher: Watcher) -> str | None:
    if (fault := watcher.fault or watcher.recorder.fault) is None:
        return None
    log.debug("", exc_info=fault)
    return str(fault if isinstance(fault, InspectError) else OwnFault(fault))


def _seen(model: Model, watcher: Watcher, common: dict[Need, Any], error: str | None) -> SeenModel:
    loop, loaded = watcher.loop, Loaded.of(model.root, "module")
    seen, main = examine(loaded, Options(), None, ())[0], next(iter(loop.titles))
    own = {
        s.gives: fact_from(s.fact, loop, model) for s in watcher.sources if s.gives not in common
    }
    seen = replace(
        seen,
        found=seen.found | common | own,
        main=loop.titles[main],
        of_whole_loop=frozenset(common),
        built_at=_built_at(model),
        files=tuple(map(shown, stack.running_files())),
        without_ddp=model.ddp is None,
        ddp_told=bool(model.ddp and (model.ddp.find_unused_parameters or model.ddp.static_graph)),
        untrained=not model.has_backward,
        hidden=model.hidden,
    )
    entries = loop.entries_of(model)
    reached = {id(e.tensor) for e in entries.values() if (e.passes or e.steps_with_gradient)}
    inventory = model.inventory or loaded.inventory()
    if loop.steps.passes and "parameters" not in model.hidden:
        # A GAN may have frozen one network for the moment, while the other steps.
        rows = (
            replace(row, has_grad=True, trainable=True)
            if row.identity in reached
            else replace(row, has_grad=False)
            for row in inventory.entries
        )
        inventory = replace(inventory, entries=tuple(rows))

    steps, notes = loop.steps, []
    if model is main and watcher.was_captured:
        notes.append("The script captured its step in a graph. Only the steps before were seen.")
    elif model is main and steps.passes and steps.taken < steps.wanted and not watcher.fault:
        notes.append(
            f"The script took {steps.taken:,} of the {plural(steps.wanted, 'step')} wanted."
        )
    if model.is_compiled:
        notes.append("This model is compiled, and ran uncompiled while it was watched.")
    called = {model.tree.names[key][0] for key in model.called & model.tree.names.keys()}
    trace = replace(
        model.trace or Trace(),
        uncalled=() if error else uncalled(model.tree, called),
        error=error or None,
        notes=tuple(notes),
    )
    return SeenModel(
        title=loop.titles[model],
        model=model,
        inventory=inventory,
        trace=trace,
        seen=seen,
        trained=tuple(e.tensor for e in entries.values() if e.passes),
        gradient_norms={n: e.norm for n, e in entries.items() if e.norm is not None},
    )


def _built_at(model: Model) -> Place | None:
    """The line that first assigns the model's variable, or else the line that calls it."""
    name = re.escape((model.variable or "").rpartition(".")[2])
    lines = stack.matching_lines(rf"^\s*(self\.)?{name}\s*=[^=].*\(") if name else []
    return next(iter(lines), model.called_at)


def _failure(
    watcher: Watcher, failure: BaseException | str | None
) -> tuple[str | None, Model | None]:
    """The message, and the model in whose call it happened."""
    if not isinstance(failure, BaseException):
        return failure, None
    log.debug("", exc_info=failure)
    frame = watcher.recorder.failed_call(failure)
    order = watcher.failed_pass.owners if watcher.failed_pass else []
    how = "failed in backward" if order else "failed"
    frame, cause = frame or (order[-1] if order else None), describe(failure)
    model = watcher.loop.uses.keep_failure(frame, cause, order) if frame else None
    where = "The script"
    if model and frame:
        where = ".".join(filter(None, (model.type, model.tree.names.get(frame.source, [""])[0])))
    line = user_line(traceback.extract_tb(failure.__traceback__))
    return f"{where} {how}: {cause}" + (f"\n  at {line}" if line else ""), model


def _optimizers(loop: Loop) -> tuple[OptimizerInfo, ...]:
    homes = loop.homes()
    return tuple(_described(each, homes) for each in loop.optimizers.distinct())


def _described(tracked: Tracked, homes: dict[int, tuple[str, str]]) -> OptimizerInfo:
    models = dict.fromkeys(homes[id(t)][0] for t in tracked.tensors() if id(t) in homes)
    variables = {} if tracked.ids <= homes.keys() else stack.variable_names()

    def name_of(tensor: Tensor) -> str:
        if id(tensor) not in homes:
            return variables.get(id(tensor), f"<{shape_text(tensor.shape)}>")
        title, name = homes[id(tensor)]
        return f"{title}.{name}" if len(models) > 1 else name

    file, line = tracked.place or (None, None)
    return OptimizerInfo(
        type=tracked.type,
        groups=tuple(
            ParameterGroup(lr=lr, weight_decay=decay, names=tuple(map(name_of, tensors)))
            for lr, decay, tensors in tracked.groups
        ),
        models=tuple(models),
        steps=tracked.steps,
        file=file,
        line=line,
    )
