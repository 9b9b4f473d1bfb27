"""Whether what two models return is the same, over all the inputs that both ran on."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from modinspect.report.changes import Pair
from modinspect.runtime.equivalence.channels import Channels, without_masks
from modinspect.runtime.equivalence.closeness import Gap, Tolerance, arranged_like, closest
from modinspect.runtime.equivalence.forward_pass import Activations, Ran
from modinspect.runtime.equivalence.pairing import pair_tensors
from modinspect.runtime.equivalence.precision import FINE
from modinspect.runtime.equivalence.uses import Tally, Use, tally, use_of
from modinspect.runtime.equivalence.values import Named
from modinspect.text import shape_text

_SLACK = 3  # for one trial alone, and for the channels of a tensor that is judged by its use
_FEW_CLASSES = 16  # of so few scores, little may be left once their mean is taken off


class Result(NamedTuple):
    """What each model returned in one trial."""

    first: Named
    second: Named
    kept: Tensor | None = None  # as in `Trial`
    caches: tuple[Named, Named] = [], []


class _Sample(NamedTuple):
    trial: int
    reference: Tensor
    other: Tensor


class Returned:
    """`faults` has, for each trial whose result differs, a sentence that says how."""

    def __init__(
        self, results: Mapping[int, Result], tolerance: Tolerance, operations: Sequence[Ran]
    ) -> None:
        self.faults: dict[int, str] = {}
        self.rows: list[Pair] = []
        self.reshaped: dict[str, str] = {}  # by output, a sentence with its two shapes
        self._tolerance, self._operations = tolerance, operations
        samples: dict[tuple[str, str], list[_Sample]] = defaultdict(list)
        lone: list[tuple[int, str | None, str | None]] = []
        for trial, (first, second, kept, _) in results.items():
            pairs = pair_outputs(first, second, tolerance)
            olds, news = _names(first), _names(second)
            for i, j in pairs.items():
                group = samples[olds[i], news[j]]
                group.append(self._aligned(olds[i], trial, first[i][1], second[j][1], kept))
            lone += [(trial, name, None) for i, name in enumerate(olds) if i not in pairs]
            lone += [(trial, None, name) for j, name in enumerate(news) if j not in pairs.values()]
        for (old, new), group in samples.items():
            self.rows.append(self._judged(old, new, group))
        self.is_lost = bool(lone) and not self.faults  # an output is missing, and the rest agree
        for trial, was, now in lone:
            self.faults.setdefault(trial, f"Only {'A' if was else 'B'} returns {was or now}.")
        self.rows += dict.fromkeys(Pair(before=a, after=b, verdict="unpaired") for _, a, b in lone)

    def _aligned(
        self, name: str, trial: int, old: Tensor, new: Tensor, kept: Tensor | None
    ) -> _Sample:
        # Another layout shows from the start. A shape that differs only later has a size baked in.
        if old.shape != new.shape and old.numel() == new.numel() and not trial:
            self.reshaped[name] = _shapes(old, new)
        if name in self.reshaped and old.numel() == new.numel():
            new = arranged_like(new, new.double(), old.double())
        if kept is not None and old.shape == new.shape and is_padding_unused(old, kept):
            old, new = old[kept][None], new[kept][None]
        return _Sample(trial, old, new)

    def _judged(self, old: str, new: str, samples: list[_Sample]) -> Pair:
        tolerance = self._tolerance
        gaps = {
            trial: closest(was, now, tolerance)[0] if was.shape == now.shape else Gap(agrees=False)
            for trial, was, now in samples
        }
        faults = {s.trial: _fault(s, gaps[s.trial]) for s in samples if not gaps[s.trial].agrees}
        measured = [s for s in samples if gaps[s.trial].max_abs is not None and s.other.numel()]
        use = use_of(old, measured[0].reference, self._operations) if measured else None
        tallies = {s.trial: tally(use, *s[1:]) for s in measured if use and s.other.dim() > 1}
        total = Tally.total(list(tallies.values())) if tallies else None
        if tolerance.is_default and any(gaps[s.trial].max_abs for s in measured):
            # On one small batch, a tensor may happen to be close to zero.
            atol = max(tolerance.atol_for(sample.reference) for sample in measured)
            faults = {
                t: text for t, text in faults.items() if not 0 < (gaps[t].max_abs or 0) <= atol
            }
            judge = use if tolerance.precision not in FINE else None
            if judge and judge.is_sure:
                faults = {trial: text for trial, text in faults.items() if trial not in tallies}
            faults |= self._strays(measured, judge)
            if judge and total:
                overall = total.fault(judge, tolerance.limits)
                for trial, each in tallies.items():
                    if own := each.fault(judge, tolerance.limits, 1 if overall else _SLACK):
                        faults[trial] = overall or own
        for trial, fault in faults.items():
            self.faults.setdefault(trial, fault)
        sizes = [gap.max_abs for gap in gaps.values()]
        return Pair(
            before=old,
            after=new,
            verdict="differs" if faults else "agrees",
            max_abs=None if None in sizes else max(filter(None, sizes), default=0.0),
            relative=max(gaps.values(), key=lambda gap: gap.size).relative,
            cause=faults[min(faults)] or None if faults else None,
            fidelity=total.fidelity(use) if use and total else None,
        )

    def _strays(self, samples: list[_Sample], use: Use | None) -> dict[int, str]:
        """The trials with a channel too far off. For a tensor with a `use`, this is a backstop."""
        limits, faults = self._tolerance.limits, {}
        samples = [sample for sample in samples if sample.reference.is_floating_point()]
        if use:
            # A cosine misses a change of scale, and a divergence one between small scores.
            most = limits.spread * (0.75 if use.kind == "embeddings" else 0.5)
            for trial, old, new in samples:
                error = _relative(old, new)
                if use.rows(old).shape[1] >= _FEW_CLASSES:
                    error = max(error, _relative(use.meaning(old), use.meaning(new)))
                if error > most:
                    faults[trial] = f"The error is {error:.0%} of the values."
            samples = [_Sample(s.trial, *map(use.meaning, s[1:])) for s in samples]
        if samples:
            channels = Channels([sample.reference for sample in samples], limits)
        for trial, old, new in samples:
            stray = channels.worst(old, new, _SLACK if use else 1)
            if stray.excess > 1:
                place = f"At {stray.place}, the" if stray.place and not use else "The"
                faults[trial] = (
                    f"{place} error is {stray.error:.2g}, where the spread is {stray.spread:.2g}."
                )
        return faults


def pair_outputs(first: Named, second: Named, tolerance: Tolerance) -> dict[int, int]:
    if len(first) == len(second) == 1 or (first and _names(first) == _names(second)):
        return {at: at for at in range(len(first))}
    store, default = Activations(), Tolerance(tolerance.precision)
    olds = [store.keep(*each) for each in first]
    return pair_tensors(olds, [store.look_up(*each, default) for each in second], strict=True)


def is_padding_unused(output: Tensor, kept: Tensor) -> bool:
    """What a model returns at padded positions is used by nobody, unless it fills them itself."""
    if output.shape[:2] != kept.shape or kept.all() or not kept.any():
        return False
    padding = output[~kept].flatten()
    return not bool((padding == padding[:1]).all())


def _names(outputs: Named) -> list[str]:
    """A tuple under one key, such as `hidden_states`, is numbered."""
    counts, seen, names = Counter(name for name, _ in outputs), Counter[str](), []
    for number, (name, _) in enumerate(outputs):
        if name and counts[name] > 1:
            seen[name] += 1
            name = f"{name}.{seen[name] - 1}"
        names.append(name or f"output {number}")
    return names


def _fault(sample: _Sample, gap: Gap) -> str:
    """Empty where the size of the difference says it all."""
    if sample.reference.shape != sample.other.shape:
        return _shapes(sample.reference, sample.other)
    return "It is finite on one side only." if gap.max_abs is None else ""


def _shapes(old: Tensor, new: Tensor) -> str:
    return f"A returns {shape_text(old.shape)} and B {shape_text(new.shape)}."


def _relative(old: Tensor, new: Tensor) -> float:
    old = without_masks(old)
    return float((new - old).nan_to_num(0).norm() / old.nan_to_num(0).norm().clamp(min=1e-30))
