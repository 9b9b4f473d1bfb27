"""Runs of identical blocks, such as `layers.0 … layers.31 ×32`."""

import re
from collections.abc import Hashable, Iterator, Sequence

from msgspec import Struct

LEAST_RUN = 3

_NUMBER = re.compile(r"(?<![0-9])(?:0|[1-9][0-9]{0,8})(?![0-9])")
_INDEX = re.compile(r"(?<![^.])(?:0|[1-9][0-9]{0,8})(?![^.])")


def run_label(first: str, last: str, times: int) -> str:
    """What follows the first name of a run: the end of the last name, and how many there are."""
    if first == last:
        return f" ×{times:,}"
    parts, others = last.split("."), first.split(".")
    differs = next((i for i, part in enumerate(parts) if [part] != others[i : i + 1]), 0)
    start = max(0, differs - parts[differs].isdigit())
    return f" … {'.'.join(parts[start:])} ×{times:,}"


def step(before: str, after: str) -> tuple[int, int] | None:
    """Which number in a name changed and by how much; None if anything else did."""
    if before == after:
        return 0, 0
    if _NUMBER.split(before) != _NUMBER.split(after):
        return None
    pairs = zip(_NUMBER.findall(before), _NUMBER.findall(after), strict=True)
    changes = [(place, int(b) - int(a)) for place, (a, b) in enumerate(pairs) if a != b]
    return changes[0] if len(changes) == 1 else None


def runs(names: Sequence[str], keys: Sequence[Hashable]) -> Iterator[range]:
    """Split a sequence into single items, and runs with one key whose names count up or down."""
    start = 0
    while start < len(names):
        end = start + 1
        if end < len(names) and keys[end] == keys[start]:
            stride = step(names[start], names[end])
            while (
                stride is not None
                and abs(stride[1]) <= 1
                and end < len(names)
                and keys[end] == keys[start]
                and step(names[end - 1], names[end]) == stride
            ):
                end += 1
        if end - start < LEAST_RUN:
            end = start + 1
        yield range(start, end)
        start = end


class Fold(Struct, frozen=True):
    """The heading of a run of blocks. The rows of its first block follow, one level in."""

    first: str
    last: str
    times: int
    rows: list[int]  # of all its blocks


def fold_rows(names: Sequence[str], keys: Sequence[Hashable]) -> Iterator[tuple[int, int | Fold]]:
    """Dotted names as (level, row or heading). Blocks fold when all their rows have equal keys."""
    pending: list[tuple[int, int, list[int] | Fold]] = [(0, 0, list(range(len(names))))]
    while pending:
        level, offset, rows = pending.pop()
        if isinstance(rows, Fold):
            yield level, rows
        elif len(rows) < LEAST_RUN:
            yield from ((level, row) for row in rows)
        else:
            for prefix, block, fold in reversed(_blocks(names, keys, rows, offset)):
                pending.append((level + bool(fold), len(prefix), block))
                if fold:
                    pending.append((level, 0, fold))


def _blocks(
    names: Sequence[str], keys: Sequence[Hashable], rows: list[int], offset: int
) -> list[tuple[str, list[int], Fold | None]]:
    """Rows grouped by their names up to the first index after `offset`."""
    found: list[tuple[str, list[int], Fold | None]] = []
    containers: dict[str, dict[int, list[int]]] = {}
    for row in rows:
        if index := _INDEX.search(names[row], offset):
            container = containers.setdefault(names[row][: index.start()], {})
            container.setdefault(int(index[0]), []).append(row)
        else:
            found.append((names[row], [row], None))
    for stem, container in containers.items():
        # By number, as a file may list its names alphabetically: 1, 10, 11, 2.
        prefixes = [f"{stem}{number}" for number in sorted(container)]
        blocks = [container[number] for number in sorted(container)]
        contents = [
            frozenset((names[row][len(prefix) :], keys[row]) for row in block)
            for prefix, block in zip(prefixes, blocks, strict=True)
        ]
        for run in runs(prefixes, contents):
            every = [row for i in run for row in blocks[i]]
            fold = Fold(prefixes[run[0]], prefixes[run[-1]], len(run), every)
            found.append((prefixes[run[0]], blocks[run[0]], fold if len(run) > 1 else None))
    return sorted(found, key=lambda item: item[1][0])
