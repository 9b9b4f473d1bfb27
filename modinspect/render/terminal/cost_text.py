"""What calls cost, as a tree with the hot spots marked, and what a training step takes."""

from collections.abc import Sequence
from typing import get_args

from modinspect.names import grouped
from modinspect.render import Display, numbers
from modinspect.render.measures import Measure, measures, spelled, uncounted
from modinspect.render.memory_facts import memory_table
from modinspect.render.terminal.call_rows import CallRow, CallRows
from modinspect.render.terminal.outline import outline
from modinspect.render.terminal.page import Block, sentence, sentences
from modinspect.render.terminal.sparklines import jump_mark
from modinspect.render.terminal.table import Column, drawn
from modinspect.render.terminal.tree_table import TreeRow, tree_table
from modinspect.report.cost import Phase
from modinspect.report.model import ModelReport

# A row of calls, and whether it stands for their own work only.
Item = tuple[CallRow, bool]


def cost_trees(model: ModelReport, display: Display) -> list[Block]:
    """In one tree, all the columns would leave no room for the names."""
    kinds = grouped(measures(model), lambda measure: measure.unit == "time")
    titled = zip(("Cost", "Time"), kinds, strict=False)
    return [_tree(model, title, found, display) for title, found in titled]


def _tree(model: ModelReport, title: str, found: Sequence[Measure], display: Display) -> Block:
    times = [measure.total for measure in found if measure.unit == "time"]
    calls = CallRows(model, "forward", display, by_time=times)
    heat = [m for m in found if m.unit == "time"] or [m for m in found if m.unit == "FLOPs"]
    whole = sum(measure.whole for measure in heat)

    def amount(measure: Measure, item: Item) -> float:
        values = measure.own if item[1] else measure.total
        return sum(values[call.id] for call in item[0].calls)

    def inside(item: Item, depth: int) -> Sequence[Item]:
        row, own = item
        items = [] if own else [(child, False) for child in calls.under(row)]
        if items and any(amount(m, (row, True)) for m in found):
            items.append((row, True))
        return items

    rows: list[TreeRow] = []
    for item, branch, below in outline([(row, False) for row in calls.under(None)], inside):
        row, own = item
        name = calls.paint(f"{branch}(itself)", "dim") if own else calls.label(row, branch)
        cells = [spelled(amount(measure, item), measure.unit) for measure in found]
        hot = numbers.bar(sum(amount(measure, item) for measure in heat), whole, 6)
        # A call is hot through what it holds; the rows with nothing under them are the spots.
        hot = calls.paint(hot, "dim" if below.endswith("│ ") and inside(item, 0) else "red")
        slow = len(row.calls) == 1 and not own and calls.tree.outliers.get(row.run[0].id)
        rows.append((name, *cells, hot, jump_mark(slow, calls.paint) if slow else ""))
    columns = [Column(title), *(Column(m.title, right=True) for m in found), *[Column("")] * 2]
    legend = "A row includes the calls inside it"
    legend += ", and all the repeats of a folded block." if calls.folded else "."
    legend += f" A bar is its share of the {heat[0].unit}." if heat else ""
    return tree_table(columns, rows, display) + sentence(legend, display, "dim")


def step_cost(model: ModelReport, display: Display) -> Block:
    cost = model.cost
    if cost is None:
        return []
    lines = drawn(memory_table(model, cost), display, Share=Column("", style="blue"))
    flops = [measure.whole for measure in measures(model) if measure.unit == "FLOPs"]
    if phases := [f"{n:,} {phase}" for n, phase in zip(flops, get_args(Phase), strict=False)]:
        lines += sentence(f"FLOPs: {', '.join(phases)}", display)
    return lines + sentences(uncounted(cost), display, "yellow")
