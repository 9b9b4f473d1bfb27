"""The answer to lint's question about gradients, from the script's own backward passes."""

import re
from collections import defaultdict

from torch import Tensor

from modinspect.names import ancestors, lineage, parent
from modinspect.report.observations import Cut, Gradients
from modinspect.runtime.model.source import names_in_methods
from modinspect.runtime.model.tree import is_container
from modinspect.runtime.probes.experiment import is_own_code
from modinspect.runtime.probes.idle import IdleParts
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.cuts import Reason
from modinspect.runtime.watching.events import Events
from modinspect.runtime.watching.models import Model

_NO_USE = re.compile("init|reset|optimizer|param|load|save|freeze")  # in the name of a method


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
    awaited = [top for top in dict.fromkeys(tops.values()) if _is_mentioned(model, top)]
    deciding = events.cuts.deciding & model.tree.names.keys()
    called = [model.tree.names[key][0] for key in model.called & model.tree.names.keys()]
    parts = IdleParts(model.tree, entries.keys() - set(never), called)
    idle = {name: parts.by_design(name) for name in never if len(never) < len(judged)}
    found = Gradients(
        idle={name: why for name, why in idle.items() if why is not None and why.reason == "copy"},
        unread=tuple(name for name in unread if tops[name] not in awaited),
        cuts=tuple(
            Cut(cause=cause, fqn=fqn, operator=operator, place=place, names=tuple(names))
            for (cause, fqn, operator, place), names in cuts.items()
        ),
        sometimes=tuple(n for n, e in judged.items() if 0 < e.steps_with_gradient < e.steps),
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


def _is_mentioned(model: Model, fqn: str) -> bool:
    """Whether a method other than the constructor, or the script, may use it at another time."""
    modules = dict(model.tree.named)
    holder, attribute = modules.get(parent(fqn)), fqn.rpartition(".")[2]
    if holder is None or attribute.isdecimal():
        return False
    if is_container(holder):
        return True  # chosen by a key, such as the head of each task
    methods = names_in_methods(type(holder))
    using = (names for method, names in methods.items() if not _NO_USE.search(method))
    called = rf"\b(?!self\b)\w+\.{re.escape(attribute)}\("
    return any(attribute in names for names in using) or bool(stack.find_line(called, None))
