"""`run` in a terminal: each model as `trace` shows it, the optimizers, and then the findings."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from modinspect.names import grouped, join, parent
from modinspect.render import Display
from modinspect.render.lint_facts import verdict
from modinspect.render.terminal import lint_text, trace_text
from modinspect.render.terminal.page import Block, joined, notes, sentence, title
from modinspect.render.terminal.style import cells, painter
from modinspect.report.loop import OptimizerInfo, RunReport
from modinspect.report.model import ModelReport
from modinspect.text import plural, printable, some

_NAMES_SHOWN = 24
_NUMBER = re.compile(r"\d+(?=[._]|$)")


def render(report: RunReport, display: Display) -> str:
    return joined(list(_blocks(report, replace(display, dedupe=True))))


def _blocks(report: RunReport, display: Display) -> Iterator[Block]:
    models = [model for model in report.models if model.totals]
    for model in models:
        yield title(model, display)
        yield from trace_text.blocks(replace(model, notes=()), display)
    yield from (_optimizer(optimizer, models, display) for optimizer in report.optimizers)
    # What was skipped in every model, as after a crash, is said once.
    first = models[0].skipped if models else ()
    common = [skip for skip in first if all(skip in model.skipped for model in models)]
    for whole in models:
        model = replace(whole, skipped=tuple(s for s in whole.skipped if s not in common))
        if len(models) > 1 and (model.findings or model.skipped or model.notes):
            yield sentence(f"In {model.target}", display, "bold")
        *findings, skipped = lint_text.finding_blocks(model, display)
        yield from (*findings, notes(model, display) + skipped)
    if models:
        remarks = replace(models[0], findings=(), skipped=tuple(common))
        yield from lint_text.finding_blocks(remarks, display)
        watched = f"Watched {plural(report.steps, 'step')}."
        yield sentence(f"{watched} {verdict(report)}", display, "bold")


def _optimizer(optimizer: OptimizerInfo, models: list[ModelReport], display: Display) -> Block:
    paint = painter(display)
    norms = {
        join(model.target if optimizer.models[1:] else "", call.fqn): call.type
        for model in models
        for call in model.calls
        if model.target in optimizer.models and "Norm" in call.type
    }
    about = [
        some(optimizer.models),
        plural(optimizer.steps, "step"),
        optimizer.file and f"{optimizer.file}:{optimizer.line}",
    ]
    heading = paint(printable(optimizer.type), "bold")
    facts = paint(printable(" · ".join(filter(None, about))), "dim")
    lines = [f"{heading}  {facts}"]
    for number, group in enumerate(optimizer.groups):
        settings = [
            None if group.lr is None else f"lr {group.lr:.3g}",
            None if group.weight_decay is None else f"weight decay {group.weight_decay:.3g}",
            plural(len(group.names), "tensor"),
        ]
        lines.append(f"group {number}  " + paint(" · ".join(filter(None, settings)), "cyan"))
        names = group.names if display.all else _folded(group.names, norms)
        lines += _listed(list(map(printable, names)), display.width)
    return lines


def _listed(items: Sequence[str], width: int) -> Block:
    """Indented lines that break only between items."""
    lines: Block = []
    for item in (*(f"{item}," for item in items[:-1]), *items[-1:]):
        if lines and cells(f"{lines[-1]} {item}") <= width:
            lines[-1] += f" {item}"
        else:
            lines.append(f"  {item}")
    return lines


def _folded(names: Sequence[str], norms: dict[str, str]) -> list[str]:
    """`layer*.fc.{weight,bias} ×12` for the same names in every layer. A norm has its type."""
    layers = []
    for group in grouped(names, lambda name: parent(name) or name):
        owner = parent(group[0])
        own = ",".join(name.rpartition(".")[2] for name in group)
        layers.append((f"{owner}.{{{own}}}" if group[1:] else group[0], norms.get(owner)))
    folded = []
    for alike in grouped(layers, lambda layer: (_NUMBER.sub("*", layer[0]), layer[1])):
        times, norm = f" ×{len(alike)}" * (len(alike) > 1), alike[0][1]
        folded.append(_starred([name for name, _ in alike]) + times + f" ({norm})" * bool(norm))
    more = len(folded) - _NAMES_SHOWN
    return [*folded[:_NAMES_SHOWN], f"and {more:,} more"] if more > 0 else folded


def _starred(alike: list[str]) -> str:
    """With a star for each number that differs among them."""
    columns = zip(*map(_NUMBER.findall, alike), strict=False)
    marks = (column[0] if len(set(column)) == 1 else "*" for column in columns)
    return _NUMBER.sub(lambda _: next(marks, "*"), alike[0])
