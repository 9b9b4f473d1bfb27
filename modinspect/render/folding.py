"""Runs of identical blocks, such as `layers.0 … layers.31 ×32`."""

import re
from collections.abc import Container, Hashable, Iterator, Sequence

from msgspec import Struct

from modinspect.names import grouped, parent

_LEAST_REPEATS = 3
_LEAST_TURNS = 4
_LONGEST_PERIOD = 16
_MOST_INDICES = 12  # of one name; each costs a pass over the rows
_MOST_BRACED = 3  # endings, such as weight and bias
_MOST_LISTED = 6  # numbers

_NUMBER = re.compile(r"(?<![0-9])(?:0|[1-9][0-9]{0,8})(?![0-9])")
_INDEX = re.compile(r"(?<![^.])(?:0|[1-9][0-9]{0,8})(?![^.])")
_ENDING = re.compile(r"(?<![0-9])[0-9]{1,9}(?=[._]|$)")


class Repeats(Struct, frozen=True):
    """Neighbours that repeat every `period` items. One item alone is a run too."""

    ids: Sequence[int]
    period: int = 1

    def lanes(self) -> list[Sequence[int]]:
        """The identical ones together: a, b, a, b has a lane of a and a lane of b."""
        return [self.ids[start :: self.period] for start in range(self.period)]


def runs(
    ids: Sequence[int], names: Sequence[str], keys: Sequence[Hashable], pairs: Container[int] = ()
) -> list[Repeats]:
    """Split `ids` where their keys repeat, and their names repeat or count evenly.

    It takes three to make a run, or two for the ids in `pairs`.
    """
    found, start = [], 0
    while start < len(ids):
        length, period = 1, 1
        least = 2 if ids[start] in pairs else _LEAST_REPEATS
        for tried in range(1, min(_LONGEST_PERIOD, (len(ids) - start) // least) + 1):
            if keys[start + tried] != keys[start]:
                continue
            repeats = _repeats(names, keys, start, tried)
            if repeats >= (least if tried == 1 else _LEAST_TURNS) and repeats * tried > length:
                length, period = repeats * tried, tried
                if repeats > _LONGEST_PERIOD or start + length == len(ids):
                    break
        found.append(Repeats(ids[start : start + length], period))
        start += length
    return found


def _repeats(names: Sequence[str], keys: Sequence[Hashable], start: int, period: int) -> int:
    strides: dict[int, tuple[int, int]] = {}
    for at in range(start + period, len(names)):
        stride = _step(names[at - period], names[at]) if keys[at] == keys[at - period] else None
        if stride is None or strides.setdefault(at % period, stride) != stride:
            return (at - start) // period
    return (len(names) - start) // period


def _step(before: str, after: str) -> tuple[int, int] | None:
    """Which number in a name changed and by how much; None if anything else did."""
    if before == after:
        return 0, 0
    if _NUMBER.split(before) != _NUMBER.split(after):
        return None
    pairs = zip(_NUMBER.findall(before), _NUMBER.findall(after), strict=True)
    changes = [(place, int(b) - int(a)) for place, (a, b) in enumerate(pairs) if a != b]
    return changes[0] if len(changes) == 1 else None


def run_label(first: str, last: str, times: int, in_turn: bool = False) -> str:
    """What follows the first name of a run: the end of the last name, and how many there are."""
    label = f" ×{times:,}" + " in turn" * in_turn
    if first == last:
        return label
    stride = abs((_step(first, last) or (0, 0))[1]) // (times - 1)
    if stride > 1 and not in_turn:
        label += f" in steps of {stride}"
    parts, others = last.split("."), first.split(".")
    differs = next((i for i, part in enumerate(parts) if [part] != others[i : i + 1]), 0)
    start = max(0, differs - parts[differs].isdigit())
    return f" … {'.'.join(parts[start:])}{label}"


class Fold(Struct, frozen=True):
    """The heading of a run of blocks. The rows of its first block follow, one level in."""

    first: str
    last: str
    times: int


FoldedRow = tuple[int, int | Fold]


def fold_rows(names: Sequence[str], keys: Sequence[Hashable]) -> Iterator[FoldedRow]:
    """Dotted names as (level, row or heading). Blocks fold when all their rows have equal keys."""

    def fold(rows: list[int], offset: int, level: int, indices: int) -> Iterator[FoldedRow]:
        if len(rows) < _LEAST_REPEATS or indices == _MOST_INDICES:
            yield from ((level, row) for row in rows)
            return
        for prefix, block, heading in _blocks(names, keys, rows, offset):
            if heading:
                yield level, heading
            yield from fold(block, len(prefix), level + bool(heading), indices + 1)

    return fold(list(range(len(names))), 0, 0, 0)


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
        for run in runs(range(len(blocks)), prefixes, contents):
            for lane in run.lanes():
                fold = Fold(prefixes[lane[0]], prefixes[lane[-1]], len(lane))
                found.append((fold.first, blocks[lane[0]], fold if len(lane) > 1 else None))
    return sorted(found, key=lambda item: item[1][0])


def starred(names: Sequence[str], keys: Sequence[Hashable]) -> list[tuple[int, str]]:
    """`layer*.fc.{weight,bias} ×12` for names with equal keys, wherever they are in the list.

    Each label comes with the place of the first name that it stands for.
    """
    alike = grouped(range(len(names)), lambda at: (_ENDING.sub("*", names[at]), keys[at]))

    def owners(like: list[int]) -> Hashable:
        return tuple(parent(names[at]) or names[at] for at in like), keys[like[0]]

    found = []
    for siblings in grouped(alike, owners):
        for together in [siblings] if len(siblings) <= _MOST_BRACED else zip(siblings):
            label, *others = (_with_stars([names[at] for at in like]) for like in together)
            if others:
                leaves = ",".join(name.rpartition(".")[2] for name in (label, *others))
                label = f"{parent(label)}.{{{leaves}}}"
            first = together[0]
            found.append((first[0], label + f" ×{len(first):,}" * (len(first) > 1)))
    return sorted(found)


def _with_stars(alike: Sequence[str]) -> str:
    """The first name, with a star for each number that differs among them.

    Where a star would hide which layers are meant, as in a Sequential, a few numbers are listed.
    """
    columns = list(zip(*map(_ENDING.findall, alike), strict=False))
    varying = [column for column in columns if len(set(column)) > 1]
    star = "*"
    if len(varying) == 1 and len(alike) <= _MOST_LISTED:
        numbers = sorted(map(int, varying[0]))
        if alike[0][0].isdigit() or numbers[-1] - numbers[0] >= len(numbers):
            star = "{" + ",".join(map(str, numbers)) + "}"
    marks = (star if column in varying else column[0] for column in columns)
    return _ENDING.sub(lambda _: next(marks, "*"), alike[0])
