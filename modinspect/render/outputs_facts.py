"""What every format says of `diff --outputs`, in the same words."""

from collections.abc import Iterator, Sequence

from modinspect.names import grouped
from modinspect.render.view import Names, Row, Table
from modinspect.report.changes import Fidelity, Outputs, Pair, Trial
from modinspect.text import plural, some

_BEFORE_THE_FIRST = 3  # rows that agree, shown above the first that does not
_SHOWN_CAUSES = 5
EXACT = ("float32", "float64")
_TRIED = {
    ("agrees", "differs", "fails"): "Tried",
    ("fixed",): "Not tried, as a side declares its sizes",
    ("refused",): "Neither model runs on",
}


def tolerance(outputs: Outputs) -> str:
    atol = "" if outputs.atol is None else f"atol {outputs.atol:g}, "
    spread = f", {outputs.spread_tol:g} of a channel's spread" if outputs.spread_tol else ""
    return f"{atol}rtol {outputs.rtol:g}{spread}"


def conditions(outputs: Outputs) -> str:
    inputs = f" · guessed {outputs.guess}" if outputs.guess else ""
    return f"{outputs.mode} mode · {outputs.precision} · {tolerance(outputs)}{inputs}"


def tried(outputs: Outputs) -> Iterator[str]:
    """What both models were given, and what could not be tried."""
    for verdicts, start in _TRIED.items():
        trials = [trial for trial in outputs.trials if trial.verdict in verdicts]
        # Most of the lengths that both refuse are widths.
        trials = [t for t in trials if (t.verdict, t.purpose) != ("refused", "length")]
        groups = grouped(trials, lambda trial: trial.purpose)
        if phrases := [_trials_phrase(group) for group in groups]:
            yield f"{start}: {'; '.join(phrases)}."


def _trials_phrase(trials: Sequence[Trial]) -> str:
    shapes = " and ".join(dict.fromkeys(trial.inputs for trial in trials))
    return {
        "given": f"the given inputs, {shapes}",
        "draw": f"{plural(len(trials), 'draw')} of {shapes}",
        "padding": "a padded mask",
        "batch": f"a batch of {shapes}",
        "length": f"{'another length' if len(trials) == 1 else 'other lengths'}, {shapes}",
    }[trials[0].purpose]


def verdict(outputs: Outputs) -> str:
    paired = [pair for pair in outputs.returned if pair.verdict != "unpaired"]
    if outputs.agree_forward:
        largest = max((pair.max_abs or 0 for pair in paired), default=0)
        used = next(filter(None, (pair.fidelity for pair in paired)), None)
        text = (
            f"The outputs agree to within {largest:.2g}." if largest else "The outputs are equal."
        )
        if largest and used and outputs.precision not in EXACT and outputs.spread_tol:
            text = f"The outputs agree: {fidelity(used)}."
        if outputs.gradients and outputs.gradients.first:
            return (
                f"{text} The gradients differ, and first part at {outputs.gradients.first.label}."
            )
        return text + " The gradients agree." * bool(outputs.gradients)
    first = outputs.first_difference
    faulty = [trial for trial in outputs.trials if trial.verdict in ("differs", "fails")][:1]
    where = ""
    if faulty and faulty[0] is not outputs.trials[0]:
        phrase = "another draw" if faulty[0].purpose == "draw" else _trials_phrase(faulty)
        where = f" with {phrase}"
    if faulty and faulty[0].verdict == "fails":
        return f"Only one of the models runs{where}."
    differing = [pair for pair in paired if pair.verdict == "differs"]
    if not differing and first.cause:
        return f"The outputs differ{where}. {first.cause}"
    sizes = [pair.max_abs for pair in differing]
    size = "" if None in sizes or not any(sizes) else f" by up to {max(filter(None, sizes)):.2g}"
    place = f" The models first part at {first.label}." if len(outputs.calls) > 1 else ""
    return f"The outputs differ{size}{where}.{place}"


def fidelity(measured: Fidelity) -> str:
    if measured.top1 is None:
        return f"cosine {measured.cosine:.6g}"
    ties = " (the rest are near ties)" if measured.top1 < 1 and not measured.changed else ""
    rows = plural(measured.rows, "row")
    return f"top-1 the same in {measured.top1:.0%} of {rows}{ties}, KL {measured.divergence:.2g}"


def shown_returned(outputs: Outputs) -> Sequence[Pair]:
    """None for a lone tensor, if the verdict says all there is to say of it."""
    telling = any(pair.cause or (pair.fidelity and pair.max_abs) for pair in outputs.returned)
    return outputs.returned if telling or len(outputs.returned) > 1 else ()


def shown_gradients(outputs: Outputs, *, everything: bool) -> list[Pair]:
    gradients = outputs.gradients
    first = [gradients.first] if gradients and gradients.first else []
    return [*first, *(gradients.tensors if gradients and everything else ())]


def gradient_tally(outputs: Outputs) -> str:
    tensors = outputs.gradients.tensors if outputs.gradients else ()
    differing = [pair.label for pair in tensors if pair.verdict == "differs"]
    count = f"{plural(len(tensors), 'gradient')} of inputs and weights"
    if not differing:
        return f"{count}, and none differs."
    return f"{count}: {len(differing):,} {_agreeing('differ', len(differing))} ({some(differing)})."


def graph_breaks(outputs: Outputs, *, every_name: bool = False) -> Table:
    rows: list[Row] = []
    for each in outputs.graph_breaks or ():
        names = [fqn or "(root)" for fqn in each.modules]
        modules = Names(names if every_name else [some(names, 2)])
        rows.append({"Modules": modules, "At": Names([each.place]), "Why": each.reason})
    return Table("Graph breaks", rows)


def shown_calls(outputs: Outputs) -> list[Pair]:
    """The calls that make a difference, and the few that lead up to the first of them."""
    makers = [pair for pair in outputs.calls if pair.verdict == "differs"]
    makers = [calls[0] for calls in grouped(makers, lambda pair: pair.label)]
    if not makers:
        return []
    earlier = [p for p in outputs.calls[: outputs.calls.index(makers[0])] if p.verdict == "agrees"]
    return [*earlier[-_BEFORE_THE_FIRST:], *makers[:_SHOWN_CAUSES]]


def tally(outputs: Outputs) -> str:
    calls = outputs.calls
    counts = {
        "agree": sum(pair.verdict == "agrees" for pair in calls),
        "make a difference": sum(pair.verdict == "differs" for pair in calls),
        "inherit one": sum(pair.verdict == "inherits" for pair in calls),
        "differ harmlessly": sum(pair.verdict == "harmless" for pair in calls),
    }
    alone = {"A": sum(p.after is None for p in calls), "B": sum(p.before is None for p in calls)}
    parts = [f"{count:,} {_agreeing(what, count)}" for what, count in counts.items() if count]
    text = f"{plural(sum(counts.values()), 'pair')} of calls: {', '.join(parts)}."
    return text + "".join(f" {plural(n, 'call')} only in {side}." for side, n in alone.items() if n)


def size(pair: Pair) -> str:
    if pair.verdict == "unpaired":
        return f"only in {'A' if pair.after is None else 'B'}"
    amount = "" if pair.max_abs is None else f" by {pair.max_abs:.2g}"
    used = f" · {fidelity(pair.fidelity)}" if pair.fidelity else ""
    if pair.verdict == "agrees":
        return f"within {pair.max_abs:.2g}{used}" if pair.max_abs else ""
    remark = {"inherits": ", inherited", "harmless": ", to no effect"}.get(pair.verdict, "")
    return f"differs{amount}{remark}{used}"


def _agreeing(phrase: str, count: int) -> str:
    verb, space, rest = phrase.partition(" ")
    return f"{verb}s{space}{rest}" if count == 1 else phrase
