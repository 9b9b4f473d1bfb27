"""Dotted names."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile


def ancestors(name: str) -> Iterator[str]:
    """`a` and `a.b` for `a.b.c`."""
    return (name[:index] for index, character in enumerate(name) if character == ".")


def all_ancestors(names: Iterable[str]) -> set[str]:
    owners = {name.rpartition(".")[0] for name in names} - {""}
    return owners.union(*map(ancestors, owners))


def pattern(name: str) -> str:
    """`layers.*.fc` for `layers.3.fc`: what the same change in every layer has in common."""
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))


def common_start(names: Iterable[Sequence[str]]) -> list[str]:
    """The parts that all these split names begin with."""
    columns = zip(*names, strict=False)
    return [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, columns)]
