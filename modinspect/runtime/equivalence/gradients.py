"""`--backward`: whether two models give the same gradients and, if not, where those first part."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.autograd.graph import GradientEdge

from modinspect.errors import InspectError
from modinspect.names import parent
from modinspect.report.changes import Gradients, Pair
from modinspect.runtime.equivalence.calls import CallComparison, pair_of
from modinspect.runtime.equivalence.causes import paired_weights
from modinspect.runtime.equivalence.closeness import Gap, Tolerance, arranged_like, closest
from modinspect.runtime.equivalence.forward_pass import Called, Key
from modinspect.runtime.equivalence.replay import output_pairs
from modinspect.runtime.equivalence.returned import Result, is_padding_unused, pair_outputs
from modinspect.runtime.equivalence.sides import RunFailed, Side
from modinspect.runtime.equivalence.trials import Trial
from modinspect.runtime.equivalence.values import comparable, returned_by
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import named_tensors
from modinspect.runtime.step import Step

_NORM = 16.0  # of the gradient at each output, so that a loss counts as much as the logits
_QUIET = 0.1  # a gradient far below those of its layer is rounding, as for a bias before BatchNorm
_CUTTING = ("detach", "data")

Cotangents = dict[int, Tensor]  # by the place of the output
_AtEdges = dict[tuple[Key, bool], list[Tensor | None]]  # by call, and whether it is the exit


class GradientComparison:
    """Of a trial on which the outputs agree."""

    def __init__(
        self, sides: tuple[Side, Side], trial: Trial, result: Result, calls: CallComparison
    ) -> None:
        self._sides, self._calls, self._tolerance = sides, calls, calls.tolerance
        named = named_tensors(sides[0].signature.name_all(trial.inputs.first))
        floats = [
            (name, t) for name, t in named if t.is_floating_point() and "mask" not in str(name)
        ]
        tracked = {id(tensor): tensor.detach().requires_grad_() for _, tensor in floats}
        self._input_names = {id(tracked[id(tensor)]): f"input {name}" for name, tensor in floats}
        self._inputs = trial.inputs.changed(tracked)[:2]
        self._cotangents = _cotangents(result, self._tolerance, sides[0].options.seed)
        self.unpaired: list[str] = []

    def compare(self) -> Gradients:
        olds = self._gradients(0)
        if all(gradient is None for gradient in olds.values()):
            name = self._sides[0].name
            raise InspectError(f"--backward has nothing to compare: {name} gives no gradients.")
        try:
            news = self._gradients(1)
        except RunFailed as error:
            return Gradients(tensors=(), first=pair_of("", "", "differs", cause=str(error)))
        pairs = {name: name for name in self._input_names.values() if name in news}
        pairs |= self._weight_pairs(olds, news)
        self.unpaired = [n for n, g in olds.items() if n not in pairs and g is not None]
        usual: dict[str, float] = defaultdict(float)
        for name, gradient in olds.items():
            usual[parent(name)] = max(usual[parent(name)], _rms(gradient))
        rows = []
        for old, new in pairs.items():
            was, now = olds[old], news[new]
            if was is not None or now is not None:
                gap = self._gap(was, now, _QUIET * usual[parent(old)] * ("input " not in old))
                verdict: Any = "agrees" if gap.agrees else "differs"
                rows.append(
                    pair_of(old, new, verdict, gap, None if gap.agrees else _lack(was, now))
                )
        differing = [row for row in rows if row.verdict == "differs"]
        return Gradients(tensors=tuple(rows), first=self._first(differing) if differing else None)

    def _gradients(self, which: int, *, compiled: bool = True) -> dict[str, Tensor | None]:
        side, inputs = self._sides[which], self._inputs[which]

        def work(step: Step, prepared: Inputs) -> dict[str, Tensor | None]:
            found: dict[str, Tensor | None] = {}
            for tensor, copy in zip(inputs.tensors(), prepared.tensors(), strict=True):
                if name := self._input_names.get(id(tensor)):
                    found[name] = None
                    copy.register_hook(lambda gradient, name=name: found.update({name: gradient}))
            start = self._start(which, step.call(prepared))
            if start[0]:
                step.backward(None, start, keep_graph=False)
            weights = [(name, t) for name, kind, t in step.tree.tensors() if kind == "parameter"]
            return found | {name: t.grad if t.is_leaf else None for name, t in weights}

        return side.in_step(inputs, work, backward=True, compiled=compiled)

    def _start(self, which: int, output: Any) -> tuple[list[Tensor], list[Tensor]]:
        outputs = [tensor for _, tensor in returned_by(output).outputs]
        roots, cotangents = [], []
        for at, cotangent in self._cotangents[which].items():
            if at < len(outputs) and outputs[at].requires_grad:
                root = torch.view_as_real(outputs[at]) if outputs[at].is_complex() else outputs[at]
                roots.append(root)
                cotangents.append(cotangent.to(root))
        return roots, cotangents

    def _weight_pairs(self, olds: dict[str, Any], news: dict[str, Any]) -> dict[str, str]:
        """Those of paired calls, then namesakes. A layer with another folded in has no partner."""
        pairs, folded = dict[str, str](), set[str]()
        for match in self._calls.matches:
            held = (w.get(c.fqn, []) for w, c in zip(self._calls.weights, match[:2], strict=True))
            if match.is_chain or match.part:
                folded.update(call.fqn for call in (*match[:2], *match.firsts))
            else:
                pairs |= {was.name: now.name for was, now in paired_weights(*held)}
        shapes = [{entry.name: entry.shape for entry in side.entries} for side in self._sides]
        for name in (olds.keys() & news.keys()) - pairs.keys() - set(pairs.values()):
            if shapes[0].get(name) == shapes[1].get(name) and parent(name) not in folded:
                pairs[name] = name
        return {old: pairs[old] for old in olds if pairs.get(old) in news}

    def _gap(self, old: Tensor | None, new: Tensor | None, least: float = 0.0) -> Gap:
        """By the norm. No gradient is a gradient of zeros."""
        known = old if old is not None else new
        if known is None:
            return Gap(True, 0.0, 0.0)
        was, now = (
            comparable(torch.zeros_like(known) if t is None else _dense(t)) for t in (old, new)
        )
        limit = self._tolerance.limits.gradient
        gap = closest(was, now, self._tolerance)[0]
        if gap.size > limit and was.dim() == 2 and was.shape == now.T.shape:
            gap = min(gap, closest(was.T, now, self._tolerance)[0], key=lambda each: each.size)
        if not self._tolerance.is_default or gap.max_abs is None:
            return gap
        error = _rms(now) if gap.relative is None else gap.relative * _rms(was)
        return gap._replace(agrees=error <= limit * max(_rms(was), least))

    def _first(self, differing: list[Pair]) -> Pair:
        row = differing[-1]
        if any(side.is_compiled for side in self._sides):
            was, now = (self._gradients(which, compiled=False) for which in (0, 1))
            if self._gap(was[str(row.before)], now[str(row.after)]).agrees:
                return pair_of("", "", "differs", cause="Uncompiled, the gradients agree.")
        with suppress(RunFailed, RuntimeError):  # a reentrant checkpoint refuses `autograd.grad`
            if found := next(self._partings(), None):
                return found
        old, new = (parent(str(name)) for name in (row.before, row.after))
        cause = f"The gradient of {row.label} differs. {row.cause or ''}".strip()
        return replace(pair_of(old, new, "differs", cause=cause), max_abs=row.max_abs)

    def _partings(self) -> Iterator[Pair]:
        """In the order of the backward pass."""
        olds, news = self._at_edges(0), self._at_edges(1)
        runs = self._calls.runs
        matches = {m.before: m for m in self._calls.matches if not m.part}
        cuts = [Counter(ran.name for ran in run.operations if ran.name in _CUTTING) for run in runs]
        hint = "".join(f" Only B runs {name}." for name in cuts[1] - cuts[0])
        hint += "".join(f" Only A runs {name}." for name in cuts[0] - cuts[1])
        for call, is_exit, _ in reversed(runs[0].edges):
            match = matches.get(call)
            if match is None or (call.passes_through and is_exit):
                continue
            ends = match[:2] if is_exit else match.firsts
            was, now = (
                at.get((c.key, is_exit), []) for at, c in zip((olds, news), ends, strict=True)
            )
            places = output_pairs(match) if is_exit else {ends[0].main_input: ends[1].main_input}
            for i, j in places.items():
                if i >= len(was) or j >= len(now) or (not is_exit and match.is_chain):
                    continue
                if (gap := self._gap(was[i], now[j])).agrees:
                    continue
                owner = (call.parent and call.parent.fqn) or "the root"
                cause = (
                    f"{_lack(was[i], now[j]) or 'Another gradient reaches it.'} "
                    f"The cause lies after it, in {owner}, or at its own end."
                    if is_exit
                    else "The gradient that reaches it agrees, and the one it hands on differs."
                )
                yield pair_of(match.before, match.after, "differs", gap, cause + hint)

    def _at_edges(self, which: int) -> _AtEdges:
        """The gradient that reaches each call's outputs, and what the call alone hands on."""
        edges: dict[tuple[Key, bool], list[GradientEdge | None]] = {}
        found: _AtEdges = {}

        def visit(call: Called, is_exit: bool, tensors: list[Tensor]) -> None:
            # An edge stays the same when its tensor is later changed in place.
            edges[call.key, is_exit] = [
                GradientEdge(t.grad_fn, t.output_nr) if t.grad_fn else None for t in tensors
            ]

        def then(step: Step, output: Any) -> None:
            exits = [key for key in edges if key[1]]
            totals = iter(_grad(*self._start(which, output), [e for k in exits for e in edges[k]]))
            for key in exits:
                found[key] = [next(totals) for _ in edges[key]]
                live = [
                    (e, g) for e, g in zip(edges[key], found[key], strict=True) if g is not None
                ]
                entry = key[0], False
                found[entry] = _grad([e for e, _ in live], [g for _, g in live], edges[entry])

        self._sides[which].run(self._inputs[which], backward=True, visit=visit, then=then)
        return found


def _grad(roots: list[Any], cotangents: list[Tensor], edges: list[Any]) -> list[Tensor | None]:
    wanted = [edge for edge in edges if edge is not None]
    if not (roots and wanted):
        return [None] * len(edges)
    found = iter(
        torch.autograd.grad(roots, wanted, cotangents, retain_graph=True, allow_unused=True)
    )
    return [None if edge is None else next(found) for edge in edges]


def _cotangents(result: Result, tolerance: Tolerance, seed: int) -> tuple[Cotangents, Cotangents]:
    """Random, since the gradient of a plain sum is zero after a softmax or a LayerNorm."""
    generator = torch.Generator().manual_seed((seed + 1) % 2**64)
    firsts, seconds = {}, {}
    for i, j in pair_outputs(result.first, result.second, tolerance).items():
        old, new = result.first[i][1], result.second[j][1]
        if old.is_floating_point():
            drawn = torch.randn(old.shape, generator=generator, device="cpu")
            firsts[i] = drawn * _NORM / drawn.norm() * old.isfinite()
            if result.kept is not None and is_padding_unused(old, result.kept):
                firsts[i][~result.kept] = 0
            seconds[j] = arranged_like(firsts[i], old.float(), new.float())
    return firsts, seconds


def _lack(old: Tensor | None, new: Tensor | None) -> str | None:
    if old is not None and new is not None:
        return None
    return f"No gradient reaches it in {'A' if old is None else 'B'}."


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


def _rms(gradient: Tensor | None) -> float:
    if gradient is None or not gradient.numel():
        return 0.0
    values = comparable(_dense(gradient)).cpu().float().nan_to_num(0, 0, 0)
    return float(torch.linalg.vector_norm(values, dtype=torch.float64) / values.numel() ** 0.5)
