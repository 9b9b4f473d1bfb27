import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

from modinspect.facts.loads import KeptState
from modinspect.facts.training import Alias
from modinspect.names import ancestors, names_a_copy, parent
from modinspect.report.inventory import Entry
from modinspect.rules.rule import Facts, Fault, Faults, rule
from modinspect.text import plural

# In translation, the target is a language, and may well share its layers with the source.
_SOURCE = re.compile(r"(^|[._])(source|src)", re.IGNORECASE)


@rule("warning", yields_to=("storage-only-tie",), reads=("values",))
def aliased_copy(
    facts: Facts, aliases: tuple[Alias, ...] = (), kept: tuple[KeptState, ...] = ()
) -> Faults:
    """An EMA, target, teacher or best model is the live model, or shares its memory.

    It then follows every update at once: the average averages nothing, and the target moves with
    the network that chases it. `self.ema = self.net`, `copy.copy` and `ema.data = p.data` all do
    this. It shows in a checkpoint too, whose sections then share their storages. `run` also
    finds it between a script's variables, and in a `state_dict()` that is kept for later while
    training goes on; one that is saved or copied at once is fine.

    Make the copy with `copy.deepcopy`, and update it with `copy_` or `lerp_`.

    A copy is known by its name, and counts only if all its weights are shared, so a teacher with a
    head of its own on a shared backbone is fine. So are declared ties. A checkpoint that lists one
    model under two ordinary names is a note, as is a wrapper that only holds the live model.

    Example:

      + import copy
      +
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = nn.Linear(8, 8)
      -         self.ema = self.net
      +         self.ema = copy.deepcopy(self.net).requires_grad_(False)

            def forward(self, x):
                return self.net(x)
    """
    yield from _among_variables(aliases)
    if facts.seen.main == facts.report.target:
        yield from _among_states(kept)
    stored, sections = facts.stored, []
    if stored is not None and stored.companions:
        sections = [stored.section or "", *(c.key for c in stored.companions if c.role == "model")]
        entries = stored.all_models(("model", "average", "data"))
    else:
        entries = facts.inventory.entries
    names = (name for entry in entries for name in ancestors(entry.name))
    copies = [name for name in dict.fromkeys(names) if names_a_copy(name)]
    if not copies and len(sections) < 2:
        return
    shared = _Shared(entries, [*facts.inventory.declared_ties, *facts.config.ties])
    for copy in copies:
        if pairs := shared.take(copy):
            yield _fault(copy, pairs)
    for section in sections[1:]:
        if pairs := shared.take(section):
            yield Fault(
                subjects=(section,),
                message=f"{section} is the same model as {_original(section, pairs)}, in the same "
                "storages.",
                fix="If it is meant to be an earlier state, clone its tensors when it is taken.",
                severity="note",
            )


def _among_variables(aliases: Sequence[Alias]) -> Faults:
    """A model may well have two variables. It is a fault where only one is named as a copy."""
    copies = [each for each in aliases if each.as_best or names_a_copy(each.variable)]
    live = next((each.variable for each in aliases if each not in copies), None)
    for alias in copies:
        if live and alias.place:
            yield Fault(
                subjects=(),
                message=f"`{alias.variable}` shares all its weights with `{live}`, so it is not a "
                "copy: it changes with every update.",
                fix="Make it with copy.deepcopy"
                + ("." if alias.as_best else ", and update it with copy_() or lerp_()."),
                place=alias.place,
            )


def _among_states(kept: Sequence[KeptState]) -> Faults:
    for state in kept:
        if state.restored_at:
            harm = "Loading it at {}:{} restores nothing.".format(*state.restored_at)
        elif state.is_in_series and not state.was_read:
            harm = "All that this line has kept are the same."
        elif state.as_best and not state.was_read:
            harm = "It ends as the last weights, and not the best."
        else:
            continue
        yield Fault(
            subjects=(),
            message=f"This state_dict(), taken after {plural(state.step, 'step')}, shares the "
            f"model's memory and changed with the next update. {harm}",
            fix="Keep copy.deepcopy(model.state_dict()).",
            place=state.place,
        )


Pairs = list[tuple[Entry, Entry]]


class _Shared:
    def __init__(self, entries: Sequence[Entry], ties: Sequence[Sequence[str]]) -> None:
        declared = {name for tie in ties for name in tie}
        self._weights = [e for e in entries if e.view and e.shape and 0 not in e.shape]
        self._taken: set[str] = set()
        self._by_memory: defaultdict[Hashable, list[Entry]] = defaultdict(list)
        for entry in self._weights:
            if entry.name not in declared:
                self._by_memory[entry.view, entry.shape].append(entry)

    def take(self, copy: str) -> Pairs:
        """Each tensor of the copy with the one outside that it is, if they all have one."""
        inside = [entry for entry in self._weights if entry.name.startswith(f"{copy}.")]
        inside = [entry for entry in inside if entry.kind != "buffer"] or inside
        pairs = []
        for entry in inside:
            same = self._by_memory.get((entry.view, entry.shape), ())
            outside = (other for other in same if not other.name.startswith(f"{copy}."))
            other = next((other for other in outside if other.name not in self._taken), None)
            if other is None or entry.name in self._taken or _SOURCE.search(other.name):
                return []
            pairs.append((entry, other))
        if all(other.trainable is False for _, other in pairs):
            return []  # what never moves needs no copy
        self._taken.update(entry.name for entry in inside)
        return pairs


def _original(copy: str, pairs: Pairs) -> str:
    entry, other = pairs[0]
    inside = entry.name.removeprefix(copy)
    return other.name.removesuffix(inside) if other.name.endswith(inside) else parent(other.name)


def _fault(copy: str, pairs: Pairs) -> Fault:
    entry, other = pairs[0]
    same_layout = f".{other.name}".endswith(entry.name.removeprefix(copy))
    # A helper may register the live model as its child, and keep the averages out of sight.
    only_holds = not same_layout and entry.identity is not None and entry.identity == other.identity
    return Fault(
        subjects=(copy,),
        message=f"{copy} shares all its weights with {_original(copy, pairs) or 'the model'}, so "
        "it is no copy: it changes with every update.",
        fix="Make it with copy.deepcopy, and update it with copy_() or lerp_().",
        owner=parent(copy),
        severity="note" if only_holds else None,
        traces_to=tuple(entry.name for entry, _ in pairs),
    )
