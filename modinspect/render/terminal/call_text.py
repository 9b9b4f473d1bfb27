"""The forward and backward trees in a terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from modinspect.render import Display, numbers
from modinspect.render.call_tree import absent_from_reversal, with_ancestors
from modinspect.render.folding import run_label
from modinspect.render.parameters import call_parameters
from modinspect.render.terminal.call_rows import CallRow, CallRows
from modinspect.render.terminal.flows import Flow, call_flow, operator_flow, spelled, usual_float
from modinspect.render.terminal.outline import outline
from modinspect.render.terminal.page import Block, hanging, sentence
from modinspect.render.terminal.style import cells, cut, painter, wrap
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
from modinspect.text import plural, printable, printable_lines, size_text, some

_LEAST_TYPE, _READABLE_TYPE, _AMPLE_TYPE = 10, 13, 20
_LEAST_FLOW, _AMPLE_FLOW = 20, 60


class OperatorRow(Struct, frozen=True):
    """`times` is more than one for an operator that runs before each call of a fold."""

    op: Operator
    times: int = 1


Item = CallRow | OperatorRow | Collective


class Row(Struct, frozen=True, gc=False):
    label: Label | str
    kind: str = ""
    flow: Flow | None = None
    parameters: int = 0
    mark: str = ""


Counts = dict[tuple[int, str], tuple[str, str]]  # how parameters and their mark are spelled

_COUNTS = "params"


def call_tree(model: ModelReport, phase: Phase, display: Display) -> Block:
    calls = CallRows(model, phase, display)
    return _tree(calls) + calls.hidden()


def failing_calls(model: ModelReport, display: Display) -> Block:
    """Only the way from the root to where it raised."""
    return _tree(CallRows(model, "forward", replace(display, depth=0)))


def _tree(calls: CallRows) -> Block:
    phase, display, titles = calls.tree.phase, calls.display, ("type", "input → output")
    found = list(_rows(calls))
    counts = _counts([row for row in found if isinstance(row, Row)], titles, display)
    texts = {key: n + calls.paint(mark, "magenta") for key, (n, mark) in counts.items()}
    beside = max(map(cells, (_COUNTS, *texts.values()))) + GAP if any(texts.values()) else 0
    rows, unsaid = _fitted(found, titles, texts, replace(display, width=display.width - beside))
    kinds = Column(titles[0], style="cyan", optional=phase == "forward")
    columns = [Column(phase.capitalize()), kinds, Column(titles[1]), Column(_COUNTS, right=True)]
    legend = [f"A shape without a dtype is {unsaid}."] * (unsaid != "float32")
    legend += ["A + stands for tied parameters, counted in another row."] * any(
        mark == "+" for _, mark in counts.values()
    )
    if display.all:  # the inputs and outputs may then be of any length, so they go last
        columns[2:], rows = columns[:1:-1], [(*row[:2], *row[:1:-1]) for row in rows]
    lines = tree_table(columns, rows, display)
    return lines + sentence(" ".join(legend), display, "dim") * bool(legend)


def backward_tree(model: ModelReport, display: Display) -> Block:
    """One line, if the tree would only repeat the forward tree from its end."""
    has_more = display.all or any(call.ops or call.collectives for call in model.calls)
    absent = None if has_more else absent_from_reversal(model, call_parameters(model))
    if absent is None:
        return call_tree(model, "backward", display)
    text = "is forward reversed"
    if absent:
        kinds = [kind for kind, _ in Counter(call.type for call in absent).most_common()]
        text += f", without {plural(len(absent), 'call')} ({some(kinds, 2)})"
    return hanging(painter(display)("Backward", "bold") + " ", f"{text}.", display)


def _counts(rows: Sequence[Row], titles: Sequence[str], display: Display) -> Counts:
    """Exact, unless rounding them leaves room that the other columns need."""
    names = max((least_size(row.label, display) for row in rows), default=0)
    kinds = min(max((cells(row.kind) for row in rows), default=0), _READABLE_TYPE)
    flows = {row.flow for row in rows if row.flow and row.flow.is_simple}
    unsaid = usual_float(flows)
    shapes = max(map(cells, (titles[1], *(flow.spellings(unsaid)[0] for flow in flows))))
    room = display.width - names - kinds - shapes - 3 * GAP
    found = {(row.parameters, row.mark) for row in rows}
    exact = {(n, mark): (f"{n:,}", mark and f"+{mark}") if n else ("", mark) for n, mark in found}
    if display.all or all(len("".join(cell)) <= room for cell in exact.values()):
        return exact
    return {(n, m): (numbers.rough(n), m and "+") if n else ("", m) for n, m in found}


def _rows(calls: CallRows) -> Iterator[Row | str]:
    """A string is a remark on the row above."""
    model, paint, forward = calls.model, calls.paint, calls.tree.phase == "forward"
    stopped = with_ancestors(model.calls, (call.id for call in model.calls if call.error))
    counted = call_parameters(model)
    roots: Sequence[Item] = calls.under(None)
    for item, branch, below in outline(roots, lambda item, _: _inside(calls, item)):
        remarks = []
        if isinstance(item, CallRow):
            call = item.run[0]
            label, kind = calls.label(item, branch), printable(call.type)
            if forward:
                marks = [counted.marks[each.id] for each in item.run]
                mark = marks[0] or "tied" * ("tied" in marks)
                count = sum(counted.total[each.id] for each in item.run)
                yield Row(label, kind, call_flow(call, call.id in stopped), count, mark)
            else:
                yield Row(label, kind)
            if call.error and forward:
                given = ", ".join(spelled(value, named=True) for value in call.inputs)
                remarks = [f"✗ failed on {given or 'none'}", *printable_lines(call.error)]
        elif isinstance(item, OperatorRow):
            op = item.op
            name = paint(branch, "dim") + paint(printable(op.name), "blue")
            if item.times > 1:
                name += paint(run_label("", "", item.times, in_turn=True), "magenta")
            yield Row(name, flow=operator_flow(op.inputs, op.outputs))
            if op.parameters:
                remarks = ["reads " + ", ".join(map(printable, op.parameters))]
        else:
            name = f"{printable(item.name)} {size_text(item.bytes)}"
            yield Row(paint(branch, "dim") + paint(name, "green"))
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
    rows: Sequence[Row | str],
    titles: tuple[str, str],
    counts: Mapping[tuple[int, str], str],
    display: Display,
) -> tuple[list[TreeRow], str]:
    """The rows within the terminal's width, and the dtype that they leave unsaid.

    In turn, the usual dtype goes unsaid, further values are counted, and long classes are cut.
    """
    drawn = [(row.label, row.kind, row.flow) for row in rows if isinstance(row, Row)]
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
    simple = (each[0] for f, each in spellings.items() if f.is_simple)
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
        else (
            row.label,
            cut(row.kind, types),
            chosen[row.flow] if row.flow else "",
            counts[row.parameters, row.mark],
        )
        for row in rows
    ], unsaid
