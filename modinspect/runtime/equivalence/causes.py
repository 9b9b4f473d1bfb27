"""Why two calls give different outputs, in sentences."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from modinspect.compare.movement import measure, whole
from modinspect.report.inventory import Entry
from modinspect.runtime.architecture.operations import LAYOUT
from modinspect.runtime.architecture.settings import settings_of
from modinspect.runtime.equivalence.closeness import Tolerance
from modinspect.runtime.equivalence.forward_pass import Called, ForwardPass, Ran
from modinspect.runtime.equivalence.matches import Match, Weights, mark_of
from modinspect.runtime.equivalence.pairing import paired_in_turn
from modinspect.runtime.equivalence.sides import Side
from modinspect.text import shape_text, some

_IS_TURNED = "is the other's transpose"
_TRANSPOSED = f"The weight {_IS_TURNED}."
# These only rearrange values, which two right models often do in different ways.
_MOVES = {
    "transpose", "permute", "movedim", "swapaxes", "split", "unbind", "cat", "stack", "getitem",
    "slice", "select", "narrow",
}  # fmt: skip

_size = attrgetter("elements")


class Causes:
    def __init__(
        self,
        models: tuple[Side, Side],
        runs: tuple[ForwardPass, ForwardPass],
        weights: tuple[Weights, Weights],
        agrees: dict[Match, bool],
        tolerance: Tolerance,
    ) -> None:
        self._weights, self._tolerance, self._agrees = weights, tolerance, agrees
        self._modules = [model.tree.by_name for model in models]
        self._entries = [{e.name: e for held in side.values() for e in held} for side in weights]
        self._method = models[0].options.method
        self._spelled_alike = models[0].loaded.fixed_mode == models[1].loaded.fixed_mode
        edges = {(call, False) for match in agrees for call in match.firsts}
        edges |= {(call, True) for match in agrees for call in match[:2]}
        # What ran before each edge of a paired call, since the last such edge.
        self._stretches: dict[tuple[Called, bool], list[Ran]] = {}
        self._passed_over: dict[tuple[Called, bool], list[str]] = {}  # layers without a partner
        for run, held in zip(runs, weights, strict=True):
            start, lone = 0, list[str]()
            for call, is_exit, end in run.edges:
                if (call, is_exit) in edges:
                    self._stretches[call, is_exit], start = run.operations[start:end], end
                    self._passed_over[call, is_exit] = list(dict.fromkeys(lone))
                    lone = []
                elif is_exit and call.is_leaf and held.get(call.fqn):
                    lone.append(call.fqn)

    def before(self, match: Match, start: str = "Its inputs differ.") -> str:
        """For calls whose inputs differ, though everything before them agrees."""
        old, new = match.firsts
        around = self.settings(old.parent, new.parent) if old.parent and new.parent else []
        found = (
            self._weights_read(old, new, is_exit=False)
            or self._lone_layers(old, new, is_exit=False, place="Just before it")
            or _resized(old, new)
            or self.operators(old, new, is_exit=False, place="Just before it")
            or ["What leads up to it works on other tensors, or in another order."]
        )
        owner = (old.parent and old.parent.fqn) or "the root"
        return " ".join([start, *found, *[f"In {owner}, {some(around, 2)}."] * bool(around)])

    def shows_before(self, match: Match) -> bool:
        return bool(self.operators(*match.firsts, is_exit=False, place=""))

    def inside(self, match: Match, *, acts_transposed: bool) -> list[str]:
        """For calls that differ on the same inputs. Empty where nothing can be seen."""
        old, new, firsts, part = match
        if part:
            where = f"{part.start} to {part.start + part.length - 1}"
            return [f"The difference is in features {where} of {'AB'[part.side]}'s fused layer."]
        if match.is_chain and (settings := self.settings(*firsts)):
            return [f"The setting {text}." for text in settings]
        if match.is_chain:
            side = int(firsts[0] is old)
            chain = f"{(old, new)[side].type} after {firsts[side].type}"
            return [
                f"Only {'AB'[side]} runs {chain}: the other lacks it, or has folded it wrongly."
            ]
        if acts_transposed:
            return [_TRANSPOSED]
        found = [f"The setting {text}." for text in self.settings(old, new)]
        both_leaves = old.is_leaf and new.is_leaf
        own = self._tensors(old, new) if both_leaves else ()
        found += [*own] or self._weights_read(old, new, is_exit=True)
        place = "In it" if old.is_leaf or new.is_leaf else "After its last paired call"
        operators = self.operators(old, new, is_exit=True, place=place)
        if not (old.is_leaf or new.is_leaf):
            operators = self._lone_layers(old, new, is_exit=True, place=place) or operators
        if both_leaves and old.type != new.type and operators and not found:
            return [f"A has {old.type} where B has {new.type}."]
        return found if found and (old.is_leaf or new.is_leaf) else found + operators

    def settings(self, old: Called, new: Called) -> list[str]:
        was, now = (
            settings_of(modules.get(call.fqn), self._method)
            for modules, call in zip(self._modules, (old, new), strict=True)
        )
        return [
            f"{name} is {json.dumps(value)} in A and {json.dumps(now[name])} in B"
            for name, value in was.items()
            if now.get(name, value) not in (value, [value] * 2) and value != [now[name]] * 2
        ]

    def explains_by_transpose(self, call: Called, given: Tensor, error: Tensor) -> bool:
        """Whether B's output is off by just what multiplying by the transpose would add.

        Stored values cannot tell: two classes may keep one matrix in opposite ways.
        """
        entry = next(iter(self._weights[0].get(call.fqn, ())), None)
        if not (entry and entry.shape == given.shape[-1:] * 2 and given.numel() == error.numel()):
            return False
        weight = torch.from_numpy(whole(entry)).float()
        shift = (given.cpu().float() @ (weight - weight.T)).flatten()
        error = error.cpu().float().flatten()
        return bool(min((error - shift).norm(), (error + shift).norm()) < 0.1 * shift.norm())

    def operators(self, old: Called, new: Called, *, is_exit: bool, place: str) -> list[str]:
        """The most telling difference that does not also lead up to a call that agrees."""
        differences = self._differences(old, new, is_exit=is_exit)
        return [f"{place}, {text}." for text in differences if text not in self._harmless][:1]

    def _lone_layers(self, old: Called, new: Called, *, is_exit: bool, place: str) -> list[str]:
        sides = zip("AB", (self._passed_over[call, is_exit] for call in (old, new)), strict=True)
        lone = "; ".join(f"{some(names, 3)} in {side}" for side, names in sides if names)
        return [f"{place} come layers that have no partner: {lone}."] * bool(lone)

    @cached_property
    def _harmless(self) -> set[str]:
        agreeing = [match for match, agrees in self._agrees.items() if agrees]
        edges = [(m.firsts, False) for m in agreeing] + [(m[:2], True) for m in agreeing]
        return {text for calls, end in edges for text in self._differences(*calls, is_exit=end)}

    def _differences(self, old: Called, new: Called, *, is_exit: bool) -> Iterator[str]:
        sides = self._stretches[old, is_exit], self._stretches[new, is_exit]
        was, now = ([r for r in side if r.name not in _MOVES | LAYOUT] for side in sides)
        spelled = str if self._spelled_alike else _fractions
        yield from _only([r.name for r in was], [r.name for r in now])
        if [r.name for r in was] == [r.name for r in now]:
            for one, other in zip(was, now, strict=True):
                for shapes in zip(one.shapes, other.shapes, strict=False):
                    # The same values, split in another way, as into other heads.
                    if len({(len(s), s.numel()) for s in shapes}) == 1 and len({*shapes}) == 2:
                        first, second = map(shape_text, shapes)
                        yield f"{one.name} takes {first} in A and {second} in B"
        moves = ([r for r in side if r.name in _MOVES] for side in sides)
        for olds, news in ((was, now), moves):
            shared = {r.name for r in olds} & {r.name for r in news}
            yield from _only(
                [f"{r.name}({spelled(r.settings)})" for r in olds if r.name in shared],
                [f"{r.name}({spelled(r.settings)})" for r in news if r.name in shared],
            )
        yield from _only(*([r.name for r in side if r.name in _MOVES] for side in sides))

    def _tensors(self, old: Called, new: Called) -> Iterator[str]:
        olds, news = (w.get(c.fqn, []) for w, c in zip(self._weights, (old, new), strict=True))
        pairs = _paired(olds, news, (_attribute, _size))
        for was, now in pairs:
            how, turned = self._moved(was, now)
            if how:
                yield f"The {_attribute(was)} {how}."
            elif turned and old.type == new.type:
                yield _TRANSPOSED
        for side, held in enumerate((olds, news)) if pairs or old.type == new.type else ():
            lone = (entry for entry in held if all(entry is not pair[side] for pair in pairs))
            if names := [_attribute(entry) for entry in lone if entry.kind == "parameter"]:
                yield f"Only {'AB'[side]} has the {some(names)}."

    def _weights_read(self, old: Called, new: Called, *, is_exit: bool) -> list[str]:
        """Of the weights that no paired call covers, such as a table of positions."""
        olds, news = (
            [held[n] for n in dict.fromkeys(n for r in ran for n in r.weights) if n in held]
            for held, ran in zip(
                self._entries, (self._stretches[c, is_exit] for c in (old, new)), strict=True
            )
        )
        # Only where both read the same sizes is it safe to pair them by size.
        alike = sorted(map(_size, olds)) == sorted(map(_size, news))
        pairs = _paired(olds, news, (lambda entry: entry.name, _size)[: 1 + alike])
        moves = [(was, now, *self._moved(was, now)) for was, now in pairs]
        # Two classes may keep every matrix in opposite ways.
        opposite = any(turned and was.shape != now.shape for was, now, _, turned in moves)
        leaves = is_exit and old.is_leaf and new.is_leaf
        return [
            f"{' ↔ '.join(dict.fromkeys((was.name, now.name)))} {how or _IS_TURNED}."
            for was, now, how, turned in moves
            if how or (turned and not opposite and not leaves)
        ][:2]

    def _moved(self, was: Entry, now: Entry) -> tuple[str | None, bool]:
        """How two weights differ, if they do, and whether one had to be transposed."""
        measured = measure(was, now)
        if measured is None:
            return f"is {shape_text(was.shape)} in A and {shape_text(now.shape)} in B", False
        moved, turned = measured
        size = moved.relative if moved.relative is not None else moved.changed
        if moved.non_finite:
            return "is not finite on one side", turned
        if size <= self._tolerance.rtol / 4:
            return None, turned
        if np.array_equal(np.sort(whole(was), None), np.sort(whole(now), None)):
            return "holds the same values in another order", turned
        return f"differs by up to {moved.max_abs or 0:.2g}", turned


def paired_weights(olds: list[Entry], news: list[Entry]) -> list[tuple[Entry, Entry]]:
    """Of two paired calls: by name and size, and then by their values."""
    keys = (lambda entry: (_attribute(entry), _size(entry)), lambda e: mark_of(e) or id(e))
    return _paired(olds, news, keys)


def _paired(
    olds: list[Entry], news: list[Entry], keys: Iterable[Callable[[Entry], object]]
) -> list[tuple[Entry, Entry]]:
    tests = (lambda was, now, key=key: key(was) == key(now) for key in keys)
    return [(olds[i], news[j]) for i, j in paired_in_turn(olds, news, tests).items()]


def _only(olds: list[str], news: list[str]) -> list[str]:
    only = {"A": Counter(olds) - Counter(news), "B": Counter(news) - Counter(olds)}
    parts = [f"only {side} runs {some(list(names))}" for side, names in only.items() if names]
    return [", and ".join(parts)] if parts else []


def _resized(old: Called, new: Called) -> list[str]:
    shapes = [call.inputs[call.main_input].shape for call in (old, new) if call.inputs]
    if len({shape.numel() for shape in shapes}) < 2:
        return []
    return [f"It is given {shape_text(shapes[0])} in A and {shape_text(shapes[1])} in B."]


def _attribute(entry: Entry) -> str:
    return entry.name.rpartition(".")[2]


def _fractions(settings: str) -> str:
    """A graph spells its arguments in full and by position. Its floats can still be compared."""
    values = (word.rpartition("=")[2] for word in settings.split(", "))
    return ", ".join(value for value in values if "." in value or "e-" in value)
