"""The forward and backward trees in a terminal."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from modinspect.render import Display
from modinspect.render.call_tree import with_ancestors
from modinspect.render.folding import run_label
from modinspect.render.terminal.call_rows import CallRow, CallRows
from modinspect.render.terminal.outline import outline
from modinspect.render.terminal.page import Block
from modinspect.render.terminal.style import cells, wrap
from modinspect.render.terminal.table import Column, table
from modinspect.report.calls import Call, Value
from modinspect.report.cost import Operator, Phase
from modinspect.report.model import ModelReport
from modinspect.report.ranks import Collective
from modinspect.text import printable, printable_lines, shape_text, size_text

_MOST_VALUES = 4


class OperatorRow(Struct, frozen=True):
    """`times` is more than one for an operator that runs before each call of a fold."""

    op: Operator
    times: int = 1


Item = CallRow | OperatorRow | Collective


def call_tree(model: ModelReport, phase: Phase, display: Display) -> Block:
    calls = CallRows(model, phase, display)
    paint = calls.paint
    stopped = with_ancestors(model.calls, (call.id for call in model.calls if call.error))
    rows: list[tuple[str, ...]] = []
    guides: list[str] = []
    roots: Sequence[Item] = calls.under(None)
    for item, branch, below in outline(roots, lambda item, _: _inside(calls, item)):
        remarks = []
        if isinstance(item, CallRow):
            call = item.run[0]
            flow = _flow(call, call.id in stopped, display) if phase == "forward" else ""
            name, kind = calls.name(item), printable(call.type)
            if call.error and phase == "forward":
                given = _values(call.inputs, every=True, dtypes=True)
                remarks = [f"✗ failed on {given}", *printable_lines(call.error)]
        elif isinstance(item, OperatorRow):
            op, kind = item.op, ""
            name = paint(printable(op.name), "blue")
            if item.times > 1:
                name += paint(run_label("", "", item.times, in_turn=True), "magenta")
            flow = f"{_shapes(op.inputs, display)} → {_shapes(op.outputs, display)}".strip()
            if op.parameters:
                remarks = ["reads " + ", ".join(map(printable, op.parameters))]
        else:
            name, kind = paint(f"{printable(item.name)} {size_text(item.bytes)}", "green"), ""
            flow = ""
        rows.append((paint(branch, "dim") + name, kind, flow))
        guide = below.ljust(cells(branch) + 2)
        for remark in remarks:
            for line in wrap(remark, display.width - len(guide)):
                style = paint(line, "red" if isinstance(item, CallRow) else "dim")
                rows.append((paint(guide, "dim") + style,))
        guides += [below] * (len(rows) - len(guides))
    columns = [
        Column(phase.capitalize()),
        Column("type", style="cyan"),
        Column("input → output", wraps=True),
    ]
    return table(columns, rows, display, guides) + calls.hidden()


def _inside(calls: CallRows, item: Item) -> list[Item]:
    """A call's children, with its own operators between them as they ran."""
    if not isinstance(item, CallRow):
        return []
    call, phase, rows = item.run[0], calls.tree.phase, calls.under(item)
    if not call.ops and not call.collectives:
        return list(rows)
    shown = {child.id for row in rows for child in row.run}
    ahead: defaultdict[int | None, list[Operator]] = defaultdict(list)
    waiting: list[Operator] = []
    for op in call.ops or ():
        if op.phase == phase:
            waiting.append(op)
            if op.before in shown:
                ahead[op.before] += waiting
                waiting = []
    items: list[Item] = [each for each in call.collectives if each.phase == phase]
    for row in rows:
        repeated = len(row.run) > 1 and row.run[1].id in ahead
        items += [OperatorRow(op, len(row.run) if repeated else 1) for op in ahead[row.run[0].id]]
        items.append(row)
    return items + [OperatorRow(op) for op in waiting]


def _flow(call: Call, stopped: bool, display: Display) -> str:
    outputs = _values(call.outputs, every=display.all)
    if stopped and not call.outputs:
        outputs = "✗"
    elif call.recompute and not call.outputs:
        outputs = "…"  # checkpointing stops a recomputation once it has what backward needs
    return f"{_values(call.inputs, every=display.all)} → {outputs}"


def _values(values: Sequence[Value], *, every: bool, dtypes: bool = False) -> str:
    """Spelled as `--input` takes them. Names are for failures and --all; float32 goes unsaid."""
    texts = [
        (f"{printable(value.name)}=" if value.name and every else "")
        + shape_text(value.shape)
        + (f":{printable(value.dtype)}" if dtypes or value.dtype != "float32" else "")
        for value in values
    ]
    return _listed(texts, every) or "none"


def _shapes(shapes: Sequence[Sequence[int | None]], display: Display) -> str:
    return _listed([shape_text(shape) for shape in shapes], display.all)


def _listed(texts: list[str], every: bool) -> str:
    if every or len(texts) <= _MOST_VALUES:
        return ", ".join(texts)
    return ", ".join(texts[: _MOST_VALUES - 1]) + f", +{len(texts) - _MOST_VALUES + 1:,} more"
