"""The rows of a call tree in a terminal: which calls are shown, and under what names."""

from collections.abc import Sequence

from msgspec import Struct

from modinspect.names import join
from modinspect.render import Display
from modinspect.render.call_tree import CallTree, with_ancestors
from modinspect.render.folding import Repeats, run_label
from modinspect.render.names import matcher, root_class
from modinspect.render.terminal.page import Block, hidden
from modinspect.render.terminal.style import painter
from modinspect.render.terminal.tree_table import Label
from modinspect.report.calls import Call
from modinspect.report.cost import Phase
from modinspect.report.model import ModelReport
from modinspect.text import printable


class CallRow(Struct, frozen=True, gc=False):
    """`run` is the folded calls that the row names. `calls` adds their like in folds above."""

    run: list[Call]
    calls: list[Call]
    caller: str
    in_turn: bool


class CallRows:
    def __init__(
        self,
        model: ModelReport,
        phase: Phase,
        display: Display,
        *,
        by_values: bool = False,
        by_time: Sequence[Sequence[float]] = (),
    ) -> None:
        self.model, self.display, self.paint = model, display, painter(display)
        self.root = root_class(model)
        self.tree = CallTree(
            model, phase, _shown(model, display), by_values=[phase] * by_values, by_time=by_time
        )
        self.total = len(model.calls if phase == "forward" else model.backward)
        self.folded = False

    def under(self, row: CallRow | None) -> list[CallRow]:
        calls, children = self.model.calls, self.tree.children
        parent = row.calls[0] if row else None
        parents = [call.id for call in row.calls] if row else [None]
        if not (ids := children.get(parents[0])):
            return []
        place = {id: index for index, id in enumerate(ids)}
        rows = []
        runs = [Repeats([id]) for id in ids] if self.display.all else self.tree.runs(parents[0])
        for run in runs:
            for lane in run.lanes():
                like = [calls[children[each][place[id]]] for each in parents for id in lane]
                caller = parent.fqn if parent else ""
                rows.append(CallRow(like[: len(lane)], like, caller, run.period > 1))
                self.folded |= len(lane) > 1
        return rows

    def label(self, row: CallRow, branch: str) -> Label:
        """The name after its guide, with the part that only repeats the caller's made faint."""
        paint, call = self.paint, row.run[0]
        name, last = (printable(join(self.root, c.fqn)) for c in (call, row.run[-1]))
        caller = printable(join(self.root, row.caller)) + "."
        inside = name.startswith(caller)
        known = caller if inside else printable(self.root) + "." if call.fqn else ""
        own = name[len(known) :]

        def spell(faint: str, first: str, last: str) -> str:
            text = paint(branch + faint, "dim") + (paint(own, "red") if call.error else own)
            if len(row.run) > 1:
                text += paint(run_label(first, last, len(row.run), row.in_turn), "magenta")
            if call.recompute:
                text += paint(" (recomputed)", "yellow")
            return text + paint(" (inferred)", "yellow") * call.inferred

        full = spell(known, name, last)
        short = spell("", own, last[len(known) :]) if inside else full
        return Label(full, short, len(branch))

    def hidden(self) -> Block:
        return hidden(len(self.tree.ids), self.total, "call", self.display)


def _shown(model: ModelReport, display: Display) -> set[int]:
    """The calls that pass --depth and --filter, those that failed, and the way to each."""
    matches = matcher(display.filter, root_class(model))
    depths: list[int] = []
    wanted = []
    for call in model.calls:
        depths.append(0 if call.parent is None else depths[call.parent] + 1)
        if matches(call.fqn):
            wanted.append(call.id)
    shown = with_ancestors(model.calls, wanted)
    if display.depth is not None:
        shown = {id for id in shown if depths[id] <= display.depth}
    return shown | with_ancestors(model.calls, (call.id for call in model.calls if call.error))
