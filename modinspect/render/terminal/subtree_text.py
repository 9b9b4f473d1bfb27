"""The stored hierarchy, with each subtree's share of the parameters."""

from modinspect.names import join
from modinspect.render import Display, numbers
from modinspect.render.folding import run_label
from modinspect.render.hierarchy import Hierarchy
from modinspect.render.names import root_class
from modinspect.render.tensor_rows import natural
from modinspect.render.terminal.outline import outline
from modinspect.render.terminal.page import Block, hidden, sentence
from modinspect.render.terminal.style import painter
from modinspect.render.terminal.table import Column
from modinspect.render.terminal.tree_table import Label, TreeRow, tree_table
from modinspect.report.model import ModelReport
from modinspect.report.tensors import Totals
from modinspect.text import printable, size_text


def subtree_table(model: ModelReport, display: Display) -> Block:
    tree, root, paint = Hierarchy(model), root_class(model), painter(display)
    shown = tree.shown(root, display)
    whole = model.totals.unique if model.totals else 0
    nothing = Totals(named=0, unique=0, buffers=0, bytes=0)

    def inside(run: list[str], depth: int) -> list[list[str]]:
        names = [name for name in tree.children[run[0]] if name in shown]
        if display.sort == "name":
            names.sort(key=natural)
        elif display.sort:
            field = "bytes" if display.sort == "bytes" else "unique"
            names.sort(key=lambda name: -getattr(tree.totals.get(name, nothing), field))
        if display.all or display.filter:
            return [[name] for name in names]
        return [[names[i] for i in lane] for run in tree.runs(names) for lane in run.lanes()]

    rows: list[TreeRow] = []
    folded = False
    for run, branch, _ in outline([[""]], inside):
        name, last = (printable(join(root, fqn)) or "(all)" for fqn in (run[0], run[-1]))
        known = name.rfind(".") + 1
        full, short = (
            paint(branch + name[start:known], "dim")
            + name[known:]
            + paint(run_label(name[start:], last[start:], len(run)) * (len(run) > 1), "magenta")
            for start in (0, known)
        )
        label = Label(full, short, len(branch))
        folded |= len(run) > 1
        amounts = [""] * 4
        if model.subtrees and (totals := tree.totals.get(run[0])):
            shares = numbers.share(totals.unique, whole), numbers.bar(totals.unique, whole, 6)
            amounts = [f"{totals.unique:,}", size_text(totals.bytes), *shares]
        rows.append((label, printable(tree.types.get(run[0], "")), *amounts))
    numeric = (Column(title, right=True) for title in ("unique", "bytes", "share"))
    columns = [
        Column("Hierarchy"),
        Column("type", style="cyan", optional=True),
        *numeric,
        Column("", style="blue"),
    ]
    lines = tree_table(columns, rows, display)
    if folded and model.subtrees:
        lines += sentence("A folded row gives the numbers of one block.", display, "dim")
    return lines + hidden(len(shown), len(tree.children), "row", display)
