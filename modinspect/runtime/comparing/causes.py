"""Why two calls give different outputs, in sentences."""

import json
from collections import Counter
from collections.abc import Iterator
from math import prod

import numpy as np
import torch
from torch import Tensor

from modinspect.compare.movement import measure
from modinspect.report.inventory import Entry
from modinspect.runtime.comparing.closeness import Tolerance
from modinspect.runtime.comparing.matches import Match, Weights
from modinspect.runtime.comparing.runs import Called, Ran, Run
from modinspect.runtime.comparing.settings import settings_of
from modinspect.runtime.comparing.sides import Model
from modinspect.text import shape_text, some

_TRANSPOSED = "The weight is the other's transpose."


class Causes:
    def __init__(
        self,
        models: tuple[Model, Model],
        runs: tuple[Run, Run],
        weights: tuple[Weights, Weights],
        matches: list[Match],
        tolerance: Tolerance,
    ) -> None:
        self._weights, self._tolerance = weights, tolerance
        self._modules = [dict(model.tree.named) for model in models]
        self._method = models[0].options.method
        self._spelled_alike = models[0].loaded.fixed_mode == models[1].loaded.fixed_mode
        edges = {(call, False) for match in matches for call in match.firsts}
        edges |= {(call, True) for match in matches for call in match[:2]}
        # What ran before each edge of a paired call, since the last such edge.
        self._stretches: dict[tuple[Called, bool], list[Ran]] = {}
        self._passed_over: dict[Called, list[str]] = {}  # the layers there that have no partner
        for run, held in zip(runs, weights, strict=True):
            start, lone = 0, []
            for call, is_exit, end in run.edges:
                if (call, is_exit) in edges:
                    self._stretches[call, is_exit], start = run.operations[start:end], end
                    self._passed_over.setdefault(call, lone)
                    lone = []
                elif is_exit and call.is_leaf and held.get(call.fqn):
                    lone.append(call.fqn)

    def before(self, match: Match, start: str = "Its inputs differ.") -> str:
        """For calls whose inputs differ, though everything before them agrees."""
        old, new = match.firsts
        around = self.settings(old.parent, new.parent) if old.parent and new.parent else []
        found = [*self._operators(old, new, is_exit=False, place="Just before it")]
        sides = zip("AB", (self._passed_over[old], self._passed_over[new]), strict=True)
        if lone := [f"{some(names)} in {side}" for side, names in sides if names]:
            found = [f"Just before it come layers that have no partner: {'; '.join(lone)}."]
        found = found or ["The same operators lead up to it, on other tensors or in another order."]
        owner = (old.parent and old.parent.fqn) or "the root"
        return " ".join([start, *found, *[f"In {owner}, {some(around, 2)}."] * bool(around)])

    def shows_before(self, match: Match) -> bool:
        return any(self._operators(*match.firsts, is_exit=False, place=""))

    def inside(self, match: Match, *, acts_transposed: bool) -> list[str]:
        """For calls that differ on the same inputs. Empty where nothing can be seen."""
        old, new, firsts, part = match
        if part:
            where = f"{part.start} to {part.start + part.length - 1}"
            return [f"The difference is in features {where} of {'AB'[part.side]}'s fused layer."]
        if match.is_chain:
            side = int(firsts[0] is old)
            chain = f"{(old, new)[side].type} after {firsts[side].type}"
            return [
                f"Only {'AB'[side]} runs {chain}: the other lacks it, or has folded it wrongly."
            ]
        if acts_transposed:
            return [_TRANSPOSED]
        found = [f"The setting {text}." for text in self.settings(old, new)]
        found += self._tensors(old, new)
        place = "In it" if old.is_leaf and new.is_leaf else "After its last paired call"
        operators = [*self._operators(old, new, is_exit=True, place=place)]
        if old.is_leaf and new.is_leaf and old.type != new.type and operators and not found:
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
        if not (entry and entry.read and given.dim() and given.numel() == error.numel()):
            return False
        if entry.shape != (given.shape[-1],) * 2:
            return False
        weight = torch.from_numpy(np.concatenate(list(entry.read()))).float().view(entry.shape)
        shift = (given.cpu().float() @ (weight - weight.T)).flatten()
        error = error.cpu().float().flatten()
        return bool(min((error - shift).norm(), (error + shift).norm()) < 0.1 * shift.norm())

    def _tensors(self, old: Called, new: Called) -> Iterator[str]:
        olds, news = (
            list(w.get(c.fqn, ())) for w, c in zip(self._weights, (old, new), strict=True)
        )
        pairs = []
        for key in (_attribute, lambda entry: prod(entry.shape or ())):
            for was in list(olds):
                if now := next((entry for entry in news if key(entry) == key(was)), None):
                    pairs.append((was, now))
                    olds, news = (
                        [e for e in olds if e is not was],
                        [e for e in news if e is not now],
                    )
        for was, now in pairs:
            name, measured = _attribute(was), measure(was, now)
            if measured is None:
                one, other = shape_text(was.shape), shape_text(now.shape)
                yield f"The {name} is {one} in A and {other} in B."
                continue
            moved, turned = measured
            size = moved.relative if moved.relative is not None else moved.changed
            if moved.non_finite:
                yield f"The {name} is not finite on one side."
            elif size > self._tolerance.rtol / 4:
                order = _same_values(was, now)
                how = "holds the same values in another order" if order else "differs"
                yield f"The {name} {how}{'' if order else f' by up to {moved.max_abs or 0:.2g}'}."
            elif turned and old.type == new.type:
                yield _TRANSPOSED
        for side, rest in (("A", olds), ("B", news)) if pairs or old.type == new.type else ():
            if names := [_attribute(entry) for entry in rest if entry.kind == "parameter"]:
                yield f"Only {side} has the {some(names)}."

    def _operators(self, old: Called, new: Called, *, is_exit: bool, place: str) -> Iterator[str]:
        was, now = self._stretches[old, is_exit], self._stretches[new, is_exit]
        counts = [Counter(ran.name for ran in side) for side in (was, now)]
        if counts[0] == counts[1]:
            spelled = str if self._spelled_alike else _fractions
            counts = [
                Counter(f"{r.name}({spelled(r.settings)})" for r in side) for side in (was, now)
            ]
        only = {"A": list(counts[0] - counts[1]), "B": list(counts[1] - counts[0])}
        if parts := [f"only {side} runs {some(names)}" for side, names in only.items() if names]:
            yield f"{place}, {', and '.join(parts)}."


def _attribute(entry: Entry) -> str:
    return entry.name.rpartition(".")[2]


def _fractions(settings: str) -> str:
    """A graph spells its arguments in full and by position. Its floats can still be compared."""
    values = (word.rpartition("=")[2] for word in settings.split(", "))
    return ", ".join(value for value in values if "." in value or "e-" in value)


def _same_values(old: Entry, new: Entry) -> bool:
    assert old.read is not None and new.read is not None
    was, now = (np.sort(np.concatenate(list(read()))) for read in (old.read, new.read))
    return np.array_equal(was, now)
