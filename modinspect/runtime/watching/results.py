"""What a watch hands over: for each model, all that the rules and the views need."""

import logging
import re
import traceback
from collections.abc import Callable, Collection
from functools import partial
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from modinspect.errors import describe
from modinspect.names import grouped
from modinspect.report.behaviour import Behaviour, Broadcast, LossInput
from modinspect.report.inventory import Inventory
from modinspect.report.loop import Loop, OptimizerInfo, ParameterGroup, Place
from modinspect.report.observations import Observations, Question
from modinspect.report.trace import Trace
from modinspect.runtime import private
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.source import user_line
from modinspect.runtime.probes import examine
from modinspect.runtime.recording.recording import uncalled
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import Events
from modinspect.runtime.watching.evidence import NO_BACKWARD, Findings
from modinspect.runtime.watching.gradients import gradients_of
from modinspect.runtime.watching.models import Model, titles
from modinspect.runtime.watching.optimizers import Tracked
from modinspect.runtime.watching.strays import as_trained
from modinspect.runtime.watching.watcher import Watcher
from modinspect.settings.options import Options
from modinspect.text import plural, shape_text, some

# Watching answers these. The others need an experiment.
WATCHED: Collection[Question] = ("cycles", "held", "gradients", "loss_inputs", "broadcasts")
_OF_BACKWARD: Collection[Question] = ("gradients", "loss_inputs", "broadcasts")
EXPERIMENTS = tuple(question for question in get_args(Question) if question not in WATCHED)

log = logging.getLogger("modinspect")


class SeenModel(Struct, frozen=True, kw_only=True):
    title: str
    model: Model
    inventory: Inventory
    trace: Trace
    seen: Observations
    loop: Loop
    place: Place | None  # for a finding that has no line in the user's code
    trained: tuple[Tensor, ...]  # the parameters that got a gradient
    settle: Callable[[Observations], Observations]  # corrects what is said of unregistered things
    gradient_norms: dict[str, float | None]


class Results(Struct, frozen=True, kw_only=True):
    models: tuple[SeenModel, ...]
    optimizers: tuple[OptimizerInfo, ...]
    steps: int
    error: str | None  # if there is a model, it is on one of the traces too


def results_of(
    watcher: Watcher, *, failure: BaseException | str | None = None, rank_seconds: float
) -> Results:
    """Call once the hooks are off. `failure` is what ended the script, if it ended badly."""
    events = watcher.events
    watcher.recorder.raise_fault()
    with private.unwatched():
        events.take_stock(set())
        error, failed = _failure(watcher, failure)
        events.had_its_chance = error is None
        events.uses.forget(force=True)
        events.uses.close()
        models = sorted(events.models.distinct(), key=lambda model: not model.has_backward)
        replicas = events.replicas
        heard = {}
        if replicas.store is not None:
            own = replicas.own(models, events.ledger, events.steps.taken, error)
            heard = replicas.exchange(own, min(rank_seconds, 3) if error else rank_seconds)
            theirs = (f"On rank {n}: {rank.error}" for n, rank in heard.items() if n and rank.error)
            error = "\n".join(filter(None, (error, *theirs))) if not replicas.rank else error
        if not models:
            return Results(models=(), optimizers=(), steps=events.steps.taken, error=error)
        findings = Findings(events, models)
        if heard:
            findings.compare_ranks(heard)
        named = titles(models)
        failed = failed if failed in models else findings.main
        return Results(
            models=tuple(
                _seen(model, named[model], events, findings, error if model is failed else None)
                for model in models
            ),
            optimizers=tuple(_described(each, named) for each in events.optimizers.distinct()),
            steps=events.steps.taken,
            error=error or None,
        )


def _seen(
    model: Model, title: str, events: Events, findings: Findings, error: str | None
) -> SeenModel:
    loaded = Loaded.of(model.root, "module")
    seen, _ = examine(loaded, Options(), None, ())
    excused = {id(tensor) for each in findings.holds_wrong_tensors for tensor in each.tensors()}
    gradients, awaited = gradients_of(model, events, excused)

    def is_own(fault: LossInput | Broadcast) -> bool:
        return findings.home_of(fault.site.producer_id) is model

    # One output of the wrong shape is one fault, however many lines use it.
    broadcasts = grouped(
        filter(is_own, events.losses.broadcasts()),
        lambda fault: (fault.site.producer_id or fault.site.place, fault.result),
    )
    seen = replace(
        seen,
        gradients=gradients,
        behaviour=Behaviour(
            loss_inputs=tuple(filter(is_own, events.losses.loss_inputs())),
            broadcasts=tuple(min(alike, key=lambda b: b.site.place or ()) for alike in broadcasts),
        ),
        unanswered={} if events.steps.passes else dict.fromkeys(_OF_BACKWARD, NO_BACKWARD),
        without_ddp=model.ddp is None,
        ddp_told=bool(model.ddp and (model.ddp.find_unused_parameters or model.ddp.static_graph)),
    )
    entries = {n: events.ledger.entries.get(id(t)) for n, t in model.parameters().items()}
    reached = {id(e.tensor) for e in entries.values() if e and (e.passes or e.steps_with_gradient)}
    inventory = model.inventory or loaded.inventory()
    if events.steps.passes:
        # A GAN may have frozen one network for the moment, while the other steps.
        rows = (
            replace(row, has_grad=True, trainable=True)
            if row.identity in reached
            else replace(row, has_grad=False)
            for row in inventory.entries
        )
        inventory = replace(inventory, entries=tuple(rows))

    notes = _notes_on_the_run(events) if model is findings.main else []
    if awaited:
        notes.append(
            f"These steps did not use {some(awaited)}. Other code mentions that, so it may train "
            "later: raise --steps to be sure."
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
        title=title,
        model=model,
        inventory=inventory,
        trace=trace,
        seen=as_trained(seen, model, events),
        loop=findings.loop_of(model),
        place=_built_at(model),
        trained=tuple(e.tensor for e in entries.values() if e and e.passes),
        settle=partial(as_trained, model=model, events=events),
        gradient_norms={n: e.norm for n, e in entries.items() if e and e.norm is not None},
    )


def _built_at(model: Model) -> Place | None:
    """The line that first assigns the model's variable, or else the line that calls it."""
    name = re.escape((model.variable or "").rpartition(".")[2])
    lines = stack.matching_lines(rf"^\s*(self\.)?{name}\s*=[^=].*\(") if name else []
    return next(iter(lines), model.called_at)


def _notes_on_the_run(events: Events) -> list[str]:
    steps, notes = events.steps, []
    if steps.passes and steps.taken < steps.wanted:
        notes.append(
            f"The script took {steps.taken:,} of the {plural(steps.wanted, 'step')} wanted."
        )
    if events.nan_losses:
        notes.append(f"The loss was NaN in {events.nan_losses:,} of the backward passes.")
    if steps.passes and not events.saw_validation and events.depends_on_mode:
        notes.append(
            "No validation followed these steps, so a missing eval() or train() around it could "
            "not be seen. Raise --steps to get that far."
        )
    return notes


def _failure(
    watcher: Watcher, failure: BaseException | str | None
) -> tuple[str | None, Model | None]:
    """The message, and the model in whose call it happened."""
    if not isinstance(failure, BaseException):
        return failure, None
    log.debug("", exc_info=failure)
    chain, link = set(), failure
    while link is not None and id(link) not in chain:
        chain.add(id(link))
        link = link.__cause__ or link.__context__  # type: ignore[assignment]
    frame = next((f for raised, f in watcher.recorder.failures if id(raised) in chain), None)
    order = watcher.failed_pass.owners if watcher.failed_pass else []
    how = "failed in backward" if order else "failed"
    frame, cause = frame or (order[-1] if order else None), describe(failure)
    model = watcher.events.uses.keep_failure(frame, cause, order) if frame else None
    where = "The script"
    if model and frame:
        where = ".".join(filter(None, (model.type, model.tree.names.get(frame.source, [""])[0])))
    line = user_line(traceback.extract_tb(failure.__traceback__))
    return f"{where} {how}: {cause}" + (f"\n  at {line}" if line else ""), model


def _described(tracked: Tracked, named: dict[Model, str]) -> OptimizerInfo:
    homes: dict[int, tuple[str, str]] = {}
    for model, title in named.items():
        for name, tensor in model.parameters().items():
            homes.setdefault(id(tensor), (title, name))
    models = dict.fromkeys(homes[id(t)][0] for t in tracked.tensors() if id(t) in homes)
    variables: dict[int, str] = {}
    if not homes.keys() >= set(map(id, tracked.tensors())):
        variables = {id(value): name for name, value in reversed([*stack.variables()])}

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
