"""What differs between two snapshots. What one side cannot tell is not a difference."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import prod

from modinspect.compare.architecture import module_changes, unseen_architecture
from modinspect.compare.call_order import count_changes, order_changes
from modinspect.compare.renames import Renames
from modinspect.compare.snapshot import Snapshot, Tensor
from modinspect.names import all_ancestors, ancestors, grouped, pattern
from modinspect.report.changes import Change
from modinspect.text import shape_text

# Whether two names of one side hold different values, which proves that they are not tied.
Differ = Callable[[str, str], bool]

_ALWAYS_SAVED_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def compare(
    before: Snapshot,
    after: Snapshot,
    differ: tuple[Differ | None, Differ | None] = (None, None),
    renames: Renames | None = None,
) -> tuple[Change, ...]:
    renames = renames or Renames(before.shapes, after.shapes)
    forward, backward = renames.partner, {new: old for old, new in renames.partner.items()}
    removed, added = _missing(before, after, forward), _missing(after, before, backward)
    went, came = _whole_subtrees(removed, forward), _whole_subtrees(added, backward)
    untied = _split_ties(before, after, forward, differ[1])
    tied = _split_ties(after, before, backward, differ[0])
    changes = (
        *renames.changes(),
        *_presence_changes("removed", removed, went, before),
        *_presence_changes("added", added, came, after),
        *_tensor_changes(before, after, forward),
        *(
            Change(
                kind="untied",
                names=tuple(forward[name] for name in names),
                message="were tied, now separate",
            )
            for names in untied
        ),
        *(Change(kind="tied", names=names, message="were separate, now tied") for names in tied),
        *_call_changes(before, after, renames, went | came),
    )
    follow = partial(renames.follow, exists=(after.modules or {}).__contains__)
    return (*changes, *module_changes(before, after, follow, changes))


def blind_spots(before: Snapshot, after: Snapshot) -> tuple[str, ...]:
    """What one side knows and the other cannot tell, as sentences."""
    notes = []
    if (before.calls is None) != (after.calls is None):
        notes.append(
            "Call order and what the calls compute were not compared: only one side was run."
        )
    elif before.calls is not None and not _run_alike(before, after):
        notes.append(
            "The two runs differ in mode or kind of model, so only the order of the calls "
            "that both make was compared."
        )
    both_ways = (before, after), (after, before)
    if any(one.ties and not other.knows_every_tie for one, other in both_ways):
        notes.append("One side does not record every tie, so a cut shows only in different values.")
    if _knows_trainability(before) != _knows_trainability(after):
        notes.append("What is trainable was not compared: one side does not record it.")
    if unseen := sum(len(_format_extras(one, other)) for one, other in both_ways):
        notes.append(
            f"Buffers and constants that only one side's format may hold were left out: {unseen:,}."
        )
    return (*notes, *unseen_architecture(before, after))


def _knows_trainability(snapshot: Snapshot) -> bool:
    return any(t.trainable is not None and t.kind == "parameter" for t in snapshot.tensors.values())


def _format_extras(one: Snapshot, other: Snapshot) -> set[str]:
    """The names that `other` may lack though its model is the same."""
    alike = one.source == other.source
    has_constants = alike and any(t.kind == "constant" for t in other.tensors.values())

    def is_extra(attribute: str, tensor: Tensor) -> bool:
        if tensor.kind == "constant":  # tracing and export make them from plain attributes
            return not has_constants
        if tensor.kind == "buffer" and other.source == "weights":  # it may be non-persistent
            return not alike and attribute not in _ALWAYS_SAVED_BUFFERS
        return not alike and attribute == "_extra_state"

    return {
        name
        for name, tensor in one.tensors.items()
        if name not in other.tensors and is_extra(name.rpartition(".")[2], tensor)
    }


def _missing(one: Snapshot, other: Snapshot, name_there: dict[str, str]) -> list[str]:
    # A format without ties stores a tied tensor under one of its names.
    dropped_aliases = {
        name
        for tie in (() if other.knows_every_tie else one.ties or ())
        if any(name in name_there for name in tie.names)
        for name in tie.names
    }
    excused = dropped_aliases | _format_extras(one, other)
    return [name for name in one.tensors if name not in name_there and name not in excused]


def _whole_subtrees(missing: list[str], kept: Iterable[str]) -> set[str]:
    return all_ancestors(missing) - all_ancestors(kept) if missing else set()


def _presence_changes(
    kind: str, names: list[str], subtrees: set[str], side: Snapshot
) -> Iterator[Change]:
    def place(name: str) -> str:
        return pattern(next((a for a in ancestors(name) if a in subtrees), name))

    for group in grouped(names, place):
        tensors = [side.tensors[name] for name in group]
        if len(group) == 1:
            shape = "lazy" if tensors[0].shape is None else shape_text(tensors[0].shape)
            message = f"{shape} {tensors[0].dtype or ''}".strip()
        else:
            elements = sum(prod(t.shape) for t in tensors if t.shape is not None)
            message = f"{len(group):,} tensors, {elements:,} elements"
        yield Change(kind=kind, names=tuple(group), message=message)


def _tensor_changes(before: Snapshot, after: Snapshot, partner: dict[str, str]) -> list[Change]:
    groups = defaultdict(list)
    for old_name, name in partner.items():
        old, new = before.tensors[old_name], after.tensors[name]
        if _known_to_differ(old.shape, new.shape):
            groups["shape", f"{shape_text(old.shape)} → {shape_text(new.shape)}"].append(name)
        if _known_to_differ(old.dtype, new.dtype):
            groups["dtype", f"{old.dtype} → {new.dtype}"].append(name)
        if (old.trainable, new.trainable) == (True, False):
            groups["frozen", "no longer trainable"].append(name)
        if (old.trainable, new.trainable) == (False, True):
            groups["unfrozen", "now trainable"].append(name)
    changes = [Change(kind=k, names=tuple(names), message=m) for (k, m), names in groups.items()]
    return sorted(changes, key=lambda c: ("shape", "dtype", "frozen", "unfrozen").index(c.kind))


def _known_to_differ(old: object, new: object) -> bool:
    return old is not None and new is not None and old != new


def _split_ties(
    one: Snapshot, other: Snapshot, name_there: dict[str, str], differ: Differ | None
) -> Iterator[tuple[str, ...]]:
    """The ties of one side whose names are not all tied on the other."""
    shared = {name: tie.names[0] for tie in other.ties or () for name in tie.names}
    for tie in one.ties or ():
        names = tuple(name for name in tie.names if name in name_there)
        parts = {shared.get(name_there[name], name_there[name]): name_there[name] for name in names}
        if len(parts) < 2:
            continue
        first, *rest = parts.values()
        if other.knows_every_tie or (
            differ and tie.relation != "overlap" and any(differ(first, name) for name in rest)
        ):
            yield names


def _run_alike(before: Snapshot, after: Snapshot) -> bool:
    """Another mode may take other branches, and a graph has no calls that do nothing."""
    return (before.source, before.mode) == (after.source, after.mode)


def _varying(snapshot: Snapshot) -> set[str]:
    return {fqn for fqn, module in (snapshot.modules or {}).items() if module.varies}


def _call_changes(
    before: Snapshot, after: Snapshot, renames: Renames, reported: set[str]
) -> Iterator[Change]:
    if before.calls is None or after.calls is None:
        return
    called = set(after.calls)
    now = {fqn: renames.follow(fqn, called.__contains__) for fqn in set(before.calls)}
    unsure = _varying(before) ^ _varying(after)
    calls, later = (
        [fqn for fqn in side if not fqn or unsure.isdisjoint(("", *ancestors(fqn)))]
        for side in ([now[fqn] for fqn in before.calls], after.calls)
    )
    # Wrapping a model both renames it and adds calls: the rename has said so.
    if _run_alike(before, after) and not renames.new_name:
        yield from count_changes(calls, later, reported)
    yield from order_changes(calls, later)
