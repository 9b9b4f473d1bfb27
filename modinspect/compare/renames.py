"""Which of the names that went are the names that came."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice

from modinspect.names import common_start, groups_by, pattern
from modinspect.report.changes import Change

Parts = tuple[str, ...]
Rewrite = tuple[Parts, Parts]  # a run of a name's parts, and what replaced it
Shapes = Mapping[str, Hashable]  # the shape of each tensor, by its name
_Held = dict[Parts, dict[str, Hashable]]  # module -> attribute -> shape

# Replacements tried for one run of parts. The bound keeps the search linear.
_TRIES = 8
_SUFFIX = re.compile(r"(?<=_)\d+")  # as in layer_3


class Renames:
    """`new_name` has the name in `after` of each tensor of `before` that was renamed.

    `partner` also has those that kept their name.

    Modules are matched, not tensors: two biases of one size are no sign of a rename. What is
    ambiguous is left unpaired. `known` are pairs that other evidence, such as values, has settled.
    """

    def __init__(self, before: Shapes, after: Shapes, known: Mapping[str, str] = {}) -> None:
        self.new_name: dict[str, str] = {}
        self._pairs: dict[tuple[str, ...], list[tuple[str, str]]] = defaultdict(list)
        self._replacements: dict[Parts, dict[Parts, None]] = defaultdict(dict)
        gone = {name: shape for name, shape in before.items() if name not in after}
        came = {name: shape for name, shape in after.items() if name not in before}

        def accept(old: str, new: str, rewrite: Rewrite) -> None:
            self.new_name[old] = new
            kind = tuple(_SUFFIX.sub("*", pattern(".".join(run))) for run in rewrite)
            self._pairs[kind].append((old, new))
            del gone[old], came[new]

        def learn(old: Parts, new: Parts) -> None:
            rewrite = _rewrite(old, new)
            if not any(part.isdecimal() for part in rewrite[0]):
                self._replacements[rewrite[0]][rewrite[1]] = None
            accept(".".join(old), ".".join(new), rewrite)

        for name, partner in known.items():
            learn(tuple(name.split(".")), tuple(partner.split(".")))
        for old, new in _moved_tensors(_by_module(gone), _by_module(came)):
            learn(old, new)
        # The rest of a renamed subtree may have changed in other ways too.
        for name in list(gone):
            if found := self._apply(name, came.__contains__):
                accept(name, *found)
        kept = (name for name in before if name not in gone)
        self.partner = {name: self.new_name.get(name, name) for name in kept}

    def prefixes(self) -> tuple[tuple[str, str], ...]:
        """Each start of a name that changed, and what replaced it, as in `("enc.", "body.")`.

        Where the last part changed too, these are the whole names.
        """
        return tuple(dict.fromkeys(_starts(old, new) for old, new in self.new_name.items()))

    def follow(self, fqn: str, exists: Callable[[str], bool]) -> str:
        """The name that a module has now."""
        found = None if exists(fqn) else self._apply(fqn, exists)
        return found[0] if found else fqn

    def _apply(self, name: str, exists: Callable[[str], bool]) -> tuple[str, Rewrite] | None:
        parts = tuple(name.split("."))
        for start in range(len(parts) if self._replacements else 0):
            for end in range(start, len(parts) + 1):
                old = parts[start:end]
                for new in islice(self._replacements.get(old, ()), _TRIES):
                    if exists(candidate := ".".join(parts[:start] + new + parts[end:])):
                        return candidate, (old, new)
        return None

    def changes(self) -> Iterator[Change]:
        for pairs in self._pairs.values():
            old, new = zip(*pairs, strict=True)
            yield Change(kind="renamed", names=old + new, message=_describe(pairs))


def _starts(old: str, new: str) -> tuple[str, str]:
    ending = len(".".join(common_start([old.split(".")[::-1], new.split(".")[::-1]])))
    return old[: len(old) - ending], new[: len(new) - ending]


def _by_module(shapes: Shapes) -> _Held:
    held: _Held = defaultdict(dict)
    for name, shape in shapes.items():
        *module, attribute = name.split(".")
        held[tuple(module)][attribute] = shape
    return held


def _moved_tensors(gone: _Held, came: _Held) -> Iterator[tuple[Parts, Parts]]:
    """Pair modules that hold the same shapes: those whose names end alike go first."""
    for module in [module for module in gone if module in came]:
        old, new = gone.pop(module), came.pop(module)
        if sorted(map(str, old.values())) == sorted(map(str, new.values())):
            # Renamed attributes, such as gamma and beta.
            olds, news = (sorted(held, key=lambda a: (str(held[a]), a)) for held in (old, new))
            yield from (((*module, a), (*module, b)) for a, b in zip(olds, news, strict=True))

    olds_by_contents, news_by_contents = (_by_contents(held) for held in (gone, came))
    for contents, old_modules in olds_by_contents.items():
        for source, target in _pair(old_modules, news_by_contents.get(contents, [])):
            yield from (((*source, name), (*target, name)) for name in gone[source])


def _by_contents(held: _Held) -> dict[Hashable, list[Parts]]:
    return groups_by(held, lambda module: frozenset(held[module].items()))


def _pair(olds: list[Parts], news: list[Parts]) -> Iterator[tuple[Parts, Parts]]:
    """Two groups pair up, in order, only if they have the same size: else it is a guess."""
    for likeness in _likenesses(olds, news):
        if not olds or not news:
            return
        partners = groups_by(news, likeness)
        paired: dict[Parts, Parts] = {}
        for common, group in groups_by(olds, likeness).items():
            if len(group) == len(others := partners.get(common, [])):
                paired.update(_in_order(group, others))
        yield from paired.items()
        taken = set(paired.values())
        olds, news = [m for m in olds if m not in paired], [m for m in news if m not in taken]


def _likenesses(olds: list[Parts], news: list[Parts]) -> Iterator[Callable[[Parts], Hashable]]:
    """Ways in which two modules' names may be alike, the most telling first."""
    for length in range(min(max(map(len, side), default=0) for side in (olds, news)), 0, -1):
        yield partial(_ending, length, True)
        yield partial(_ending, length, False)
    known = set().union(*olds) & set().union(*news)
    yield lambda module: tuple(dict.fromkeys(filter(known.__contains__, module)))
    yield _numbers
    yield lambda module: None


def _ending(length: int, numbered: bool, module: Parts) -> Hashable:
    return module[-length:], numbered and _numbers(module)


def _numbers(module: Parts) -> tuple[tuple[int, str], ...]:
    """The layer numbers, in a form that sorts `2` before `10`."""
    return tuple((len(part), part) for part in module if part.isdecimal())


def _in_order(olds: list[Parts], news: list[Parts]) -> Iterable[tuple[Parts, Parts]]:
    """By layer number, then as the models have them, unless a format has sorted the names."""
    if len(olds) > 1:
        if olds == sorted(olds) or news == sorted(news):
            olds, news = sorted(olds), sorted(news)
        olds, news = sorted(olds, key=_numbers), sorted(news, key=_numbers)
    return zip(olds, news, strict=True)


def _rewrite(old: Parts, new: Parts) -> Rewrite:
    ending = len(common_start([old[::-1], new[::-1]]))
    old, new = old[: len(old) - ending], new[: len(new) - ending]
    start = len(common_start([old, new]))
    return old[start:], new[start:]


def _describe(pairs: list[tuple[str, str]]) -> str:
    if len(pairs) == 1:
        return f"{pairs[0][0]} → {pairs[0][1]}"
    olds, news = ([name.split(".") for name in side] for side in zip(*pairs, strict=True))
    old, new = (".".join([*common_start(side), "*"]) for side in (olds, news))
    if all(a[len(old) - 1 :] == b[len(new) - 1 :] for a, b in pairs):
        return f"{old} → {new} ({len(pairs):,} tensors)"
    return f"{pairs[0][0]} → {pairs[0][1]}, and {len(pairs) - 1:,} more in the same way"
