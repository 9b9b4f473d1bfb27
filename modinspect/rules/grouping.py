"""Gathering names, so that one fault is one finding."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator
from typing import TypeVar

from modinspect.rules.facts import Facts

Item = TypeVar("Item")

_INDEX = re.compile(r"(?<![^.])\d+(?![^.\[])|(?<=\[)[^\]]*")
_STEP = re.compile(r"[.\[]")


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def pattern(name: str) -> str:
    """`layers.*.fc` and `heads[*]`: what the same fault in every layer has in common."""
    return _INDEX.sub("*", name)


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def lineage(name: str) -> Iterator[str]:
    """`a`, `a.b`, `a.b[0]` for `a.b[0]`."""
    yield from (name[: step.start()] for step in _STEP.finditer(name))
    yield name


def caller_of(name: str, called: Container[str]) -> str:
    """The nearest module around a name that ran."""
    return next((fqn for fqn in reversed([*lineage(name)]) if fqn in called), "")


def by_subtree(facts: Facts, names: Collection[str]) -> list[tuple[str, list[str]]]:
    """The parameters, by the largest subtree in which all that are trainable are among them."""
    among = set(names)
    called = {call.fqn for call in facts.report.calls}
    # A frozen layer that runs is alive too, as is the backbone around a dead adapter.
    rows = (row for row in facts.report.tensors if row.name not in among)
    frozen = called.difference(map(parent, names))
    others = (row.name for row in rows if row.trainable or parent(row.name) in frozen)
    alive = {step for name in others for step in lineage(name)}
    tops = {name: next(step for step in lineage(name) if step not in alive) for name in names}
    groups = grouped(names, lambda name: pattern(tops[name]))
    return [(tops[group[0]], group) for group in groups]
