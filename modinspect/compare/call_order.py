"""What differs between two orders of calls."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from modinspect.names import ancestors, groups_by, pattern
from modinspect.report.changes import Change


def count_changes(
    before: Sequence[str], after: Sequence[str], reported: set[str]
) -> Iterator[Change]:
    """Modules called more or less often, other than the `reported` ones that came or went."""
    old, new = Counter(before), Counter(after)
    changed = {fqn: (old[fqn], new[fqn]) for fqn in old | new if old[fqn] != new[fqn]}
    told = reported | changed.keys()
    outermost = (fqn for fqn in changed if fqn not in reported and told.isdisjoint(ancestors(fqn)))
    for (was, now), names in groups_by(outermost, changed.__getitem__).items():
        message = f"called {_times(now)}, was {_times(was)}" if was else "newly called"
        yield Change(
            kind="call-order", names=tuple(names), message=message if now else "no longer called"
        )


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def order_changes(before: Sequence[str], after: Sequence[str]) -> Iterator[Change]:
    """Where the calls that both runs make come in another order."""
    old, new = Counter(before), Counter(after)
    before, after = ([fqn for fqn in run if old[fqn] == new[fqn]] for run in (before, after))
    groups: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    # A reordered stretch starts at a difference, and ends once both runs have made the same calls.
    ahead: Counter[str] = Counter()
    for was, now in zip(before, after, strict=True):
        if was != now and not ahead:
            groups[pattern(was), pattern(now)].append((was, now))
        for fqn, step in ((was, 1), (now, -1)):
            ahead[fqn] += step
            if not ahead[fqn]:
                del ahead[fqn]
    for swaps in groups.values():
        was, now = swaps[0]
        more = f" ({len(swaps):,} such places)" if len(swaps) > 1 else ""
        yield Change(
            kind="call-order",
            names=tuple(dict.fromkeys(fqn for swap in swaps for fqn in swap)),
            message=f"{now or 'the root'} is now called before {was or 'the root'}{more}",
        )
