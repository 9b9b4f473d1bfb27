"""The answer to lint's question about gradients, from the script's own backward passes."""

import re
from collections import defaultdict

import torch
from torch import Tensor, nn

from modinspect.names import ancestors, lineage, parent
from modinspect.report.observations import Cut, Gradients
from modinspect.runtime.model.imports import module_of
from modinspect.runtime.model.source import names_in_methods
from modinspect.runtime.model.tree import is_container
from modinspect.runtime.probes.experiment import is_own_code
from modinspect.runtime.probes.idle import IdleParts
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.cuts import Reason
from modinspect.runtime.watching.events import Events
from modinspect.runtime.watching.models import Model


def gradients_of(model: Model, events: Events, excused: set[int]) -> tuple[Gradients, list[str]]:
    """Also the parts that no step has read, though the code has a use for them.

    Only what the script means to train is judged: a teacher that no optimizer holds is not.
    """
    entries = {
        name: events.ledger.entries[id(tensor)]
        for name, tensor in model.parameters().items()
        if id(tensor) in events.ledger.entries and id(tensor) not in excused and tensor.numel()
    }
    by_hand = not events.optimizers.all and any(entry.passes for entry in entries.values())
    judged = {n: e for n, e in entries.items() if e.steps or (by_hand and e.tensor.requires_grad)}
    never = [
        name
        for name, entry in judged.items()
        if model.used_with_grad and not (entry.passes or entry.steps_with_gradient)
        if not entry.has_moved()  # as an average of other weights does
    ]
    reasons = {name: _reason(model, events, name, judged[name].tensor) for name in never}
    cuts = defaultdict(list)
    for name, reason in reasons.items():
        if reason is not None:
            fqn = model.tree.names.get(reason.call, [""])[0]
            cuts[reason.cause, fqn, reason.operator, reason.place].append(name)
    unread = [name for name, reason in reasons.items() if reason is None]
    alive = {step for name in entries.keys() - unread for step in lineage(name)}
    tops = {name: next(s for s in lineage(name) if s not in alive) for name in unread}
    deciding = events.cuts.deciding & model.tree.names.keys()
    called = [model.tree.names[key][0] for key in model.called & model.tree.names.keys()]
    parts = IdleParts(model.tree, entries.keys() - set(never), called)
    first_in = {top: name for name, top in tops.items()}
    awaited = [top for top, name in first_in.items() if _may_be_used(model, parts, top, name)]
    optimizers = events.optimizers.all
    sometimes = {key for each in optimizers for key in each.with_gradient & each.without_gradient}
    idle = {name: parts.by_design(name) for name in never if len(never) < len(judged)}
    found = Gradients(
        idle={name: why for name, why in idle.items() if why is not None and why.reason == "copy"},
        unread=tuple(name for name in unread if tops[name] not in awaited),
        cuts=tuple(
            Cut(cause=cause, fqn=fqn, operator=operator, place=place, names=tuple(names))
            for (cause, fqn, operator, place), names in cuts.items()
        ),
        sometimes=tuple(n for n, e in judged.items() if id(e.tensor) in sometimes),
        twice=tuple(name for name, entry in judged.items() if entry.twice),
        deciding=frozenset(model.tree.names[key][0] for key in deciding),
    )
    return found, awaited


def _reason(model: Model, events: Events, name: str, tensor: Tensor) -> Reason | None:
    reason = events.cuts.reason(tensor)
    modules = dict(model.tree.named)
    owner = modules[parent(name)]
    if reason is None and model.is_sharded and id(owner) in model.called:
        return Reason("other", id(owner))  # forward read a gathered copy, which we do not follow
    # Whose design it is: a library's, as BERT's pooler is, or the user's own.
    around = (modules[fqn] for fqn in reversed(["", *ancestors(name)]))
    designer = next((m for m in around if not type(m).__module__.startswith("torch.")), model.root)
    spare = reason is not None and reason.cause == "discarded" and not is_own_code(designer)
    if reason is not None and (spare or reason.cause == "ignored"):
        return reason._replace(cause="ignored", call=id(designer))
    return reason


def _may_be_used(model: Model, parts: IdleParts, part: str, name: str) -> bool:
    """Whether the model's code, or the script, may read this part at another time."""
    modules = dict(model.tree.named)
    holder, key = modules[parent(part)], part.rpartition(".")[2]
    ways = {route.way for route in parts.routes_to(name)[1]}
    if key.isdecimal():
        return "argument" in ways
    if is_container(holder):
        # Its keys are picked at run time, as a task's head is, unless forward spells them out.
        spelled = names_in_methods(type(modules[parent(parent(part))])).get("forward", ())
        return key in spelled or not any(other in spelled for other in holder)
    if hasattr(torch, key) or hasattr(nn.functional, key):
        # `F.linear(...)` and `x.norm()` are no uses of a layer with that name.
        file = getattr(module_of(type(holder)), "__file__", None) or ""
        own = ways and stack.matching_lines(rf"\bself\.{key}\b(?!\s*=)", [file])
        return bool(own or stack.matching_lines(rf"\b{re.escape(model.variable or '_')}\.{key}\("))
    return bool(ways or stack.matching_lines(rf"\b(?!self\b)\w+\.{re.escape(key)}\("))
