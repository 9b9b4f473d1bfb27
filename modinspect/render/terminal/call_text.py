"""The forward and backward trees in a terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from modinspect.render import Display
from modinspect.render.call_tree import with_ancestors
from modinspect.render.folding import run_label
from modinspect.render.terminal.call_rows import CallRow, CallRows
from modinspect.render.terminal.flows import Flow, call_flow, operator_flow, spelled, usual_float
from modinspect.render.terminal.outline import outline
from modinspect.render.terminal.page import Block, sentence
from modinspect.render.terminal.style import cells, cut, wrap
from modinspect.render.terminal.table import GAP, Column
from modinspect.render.terminal.tree_table import (
    Label,
    TreeRow,
    least_size,
    name_column,
    tree_table,
)
from modinspect.report.cost import Operator, Phase
from modinspect.report.model import ModelReport
from modinspect.report.ranks import Collective
from modinspect.text import printable, printable_lines, size_text

_LEAST_TYPE, _READABLE_TYPE, _AMPLE_TYPE = 10, 16, 20
_LEAST_FLOW, _AMPLE_FLOW = 20, 60


class OperatorRow(Struct, frozen=True):
    """`times` is more than one for an operator that runs before each call of a fold."""

    op: Operator
    times: int = 1


Item = CallRow | OperatorRow | Collective
# A name, a class and shapes; or a remark on the row above.
Row = tuple[Label | str, str, Flow | None] | str


def call_tree(model: ModelReport, phase: Phase, display: Display) -> Block:
    calls = CallRows(model, phase, display)
    titles = ("type", "input → output")
    rows, unsaid = _fitted(list(_rows(calls)), titles, display)
    kinds = Column(titles[0], style="cyan", optional=phase == "forward")
    columns = [Column(phase.capitalize()), kinds, Column(titles[1])]
    lines = tree_table(columns, rows, display)
    if unsaid != "float32":
        lines += sentence(f"A shape without a dtype is {unsaid}.", display, "dim")
    return lines + calls.hidden()


def _rows(calls: CallRows) -> Iterator[Row]:
    model, paint, forward = calls.model, calls.paint, calls.tree.phase == "forward"
    stopped = with_ancestors(model.calls, (call.id for call in model.calls if call.error))
    roots: Sequence[Item] = calls.under(None)
    for item, branch, below in outline(roots, lambda item, _: _inside(calls, item)):
        remarks = []
        if isinstance(item, CallRow):
            call = item.run[0]
            flow = call_flow(call, call.id in stopped) if forward else None
            yield calls.label(item, branch), printable(call.type), flow
            if call.error and forward:
                given = ", ".join(spelled(value, named=True) for value in call.inputs)
                remarks = [f"✗ failed on {given or 'none'}", *printable_lines(call.error)]
        elif isinstance(item, OperatorRow):
            op = item.op
            name = paint(branch, "dim") + paint(printable(op.name), "blue")
            if item.times > 1:
                name += paint(run_label("", "", item.times, in_turn=True), "magenta")
            yield name, "", operator_flow(op.inputs, op.outputs)
            if op.parameters:
                remarks = ["reads " + ", ".join(map(printable, op.parameters))]
        else:
            name = f"{printable(item.name)} {size_text(item.bytes)}"
            yield paint(branch, "dim") + paint(name, "green"), "", None
        guide = below.ljust(cells(branch) + 2)
        for remark in remarks:
            for line in wrap(remark, calls.display.width - len(guide)):
                yield paint(guide, "dim") + paint(
                    line, "red" if isinstance(item, CallRow) else "dim"
                )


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


def _fitted(
    rows: Sequence[Row], titles: tuple[str, str], display: Display
) -> tuple[list[TreeRow], str]:
    """The rows within the terminal's width, and the dtype that they leave unsaid.

    In turn, the usual dtype goes unsaid, further values are counted, and long classes are cut.
    """
    drawn = [row for row in rows if not isinstance(row, str)]
    flows = {flow for _, _, flow in drawn if flow}
    sizes = [least_size(label, display) for label, _, _ in drawn]
    types = max(map(cells, (titles[0], *(kind for _, kind, _ in drawn))))
    room = display.width - GAP * (2 if flows else 1)

    full = [cells(label.full if isinstance(label, Label) else label) for label, _, _ in drawn]
    if not display.names and max(full, default=0) + types + _AMPLE_FLOW <= room:
        sizes = full

    def spell(unsaid: str) -> dict[Flow, list[str]]:
        return {f: [f.complete(unsaid)] if display.all else f.spellings(unsaid) for f in flows}

    spellings = spell(unsaid := "float32")
    widest = max((cells(each[0]) for each in spellings.values()), default=0)
    if max(sizes, default=0) + types + widest > room:
        spellings = spell(unsaid := usual_float(flow for _, _, flow in drawn if flow))
    # A call with one input and one output should be shown whole.
    simple = (each[0] for f, each in spellings.items() if len(f.inputs) <= 1 >= len(f.outputs))
    needed = min(max(map(cells, (titles[1], *simple))), room // 2) if flows else 0
    # Cutting a long class loses less than a long name that covers its row's class.
    names = name_column(sizes, room - min(types, _READABLE_TYPE) - needed)
    if not display.all and room - names - needed >= _LEAST_TYPE:
        # A class that is very long also gives way to any call's first input.
        firsts = max((cells(each[-2]) for each in spellings.values()), default=0)
        types = min(types, room - names - needed, max(room - names - firsts, _AMPLE_TYPE))
    left = max(room - names - types, min(needed, _LEAST_FLOW))
    chosen = {
        f: next((t for t in each if cells(t) <= left), each[-1]) for f, each in spellings.items()
    }
    return [
        (row,)
        if isinstance(row, str)
        else (row[0], cut(row[1], types), chosen[row[2]] if row[2] else "")
        for row in rows
    ], unsaid
