"""Dotted names, such as `layers.3.fc` and `heads['a'].weight`."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

_INDEX = re.compile(r"(?<![^.])\d+(?![^.\[])|(?<=\[)[^\]]*")
_STEP = re.compile(r"[.\[]")
_COPY = {"ema", "swa", "polyak", "average", "averaged", "shadow", "momentum", "teacher"}
# These need a word for a network beside them: a target is also what a model predicts, or a
# language, and `avg` is also a kind of pooling.
_AMBIGUOUS = {"target", "targ", "avg"}
_NETWORK = re.compile(r"net(work)?s?|model|q\w*|dqn|critics?|actor|policy|encoder|value|vf")
_FIXED = {*_AMBIGUOUS, "tgt", "old", "ref", "reference", "frozen", "fixed"}


def join(outer: str, inner: str) -> str:
    """Either may be empty, as the root's fqn is."""
    return f"{outer}.{inner}" if outer and inner else outer or inner


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def nearest(name: str, places: Container[str]) -> str:
    """The name or its longest dotted prefix that is among `places`, or else the root's."""
    while name and name not in places:
        name = parent(name)
    return name


def ancestors(name: str) -> Iterator[str]:
    """`a` and `a.b` for `a.b.c`."""
    return (name[:index] for index, character in enumerate(name) if character == ".")


def all_ancestors(names: Iterable[str]) -> set[str]:
    owners = set(map(parent, names)) - {""}
    return owners.union(*map(ancestors, owners))


def lineage(name: str) -> Iterator[str]:
    """`a`, `a.b`, `a.b[0]` for `a.b[0]`."""
    yield from (name[: step.start()] for step in _STEP.finditer(name))
    yield name


def pattern(name: str) -> str:
    """`layers.*.fc` and `heads[*]`: what the same name in every layer has in common."""
    return _INDEX.sub("*", name)


def common_start(names: Iterable[Sequence[str]]) -> list[str]:
    """The parts that all these split names begin with."""
    columns = zip(*names, strict=False)
    return [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, columns)]


def words_of(name: str) -> set[str]:
    """Of the last part: `net` and `d` for `gan.netD`."""
    return {w.lower() for w in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.rpartition(".")[2])}


def names_a_copy(name: str, *, loosely: bool = False) -> bool:
    """As `ema` and `target_net` do. A name only ever supports what flow or structure has shown.

    `loosely` takes any word for something fixed, also in `target_head`.
    """
    words = words_of(name)
    is_network = words <= _AMBIGUOUS or any(map(_NETWORK.fullmatch, words))
    plainly = words & _COPY or (words & _AMBIGUOUS and is_network)
    return bool(plainly or (loosely and words & _FIXED))


def names_an_average(name: str) -> bool:
    """In any of its parts, as `self.ema.module.fc.weight` does."""
    return any(names_a_copy(part) or "avg" in words_of(part) for part in name.split("."))


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    return list(groups_by(items, key).values())


def groups_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
