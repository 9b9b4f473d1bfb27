"""`graph` in a terminal."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from modinspect.names import join
from modinspect.render import Display
from modinspect.render.graph_facts import operation, verdict
from modinspect.render.names import matcher, root_class
from modinspect.render.terminal.flows import spelled
from modinspect.render.terminal.page import Block, hidden, notes, page, sentence
from modinspect.render.terminal.style import painter, wrap
from modinspect.render.terminal.table import Column, table
from modinspect.report.graph import Node
from modinspect.report.model import ModelReport, Report
from modinspect.text import printable


def render(report: Report, display: Display) -> str:
    return page(report, display, _blocks)


def _blocks(model: ModelReport, display: Display) -> Iterator[Block]:
    nodes, matches = model.nodes or (), matcher(display.filter, root_class(model))
    shown = [node for node in nodes if matches(node.fqn or "")]
    if model.run and model.run.guess:
        yield [printable(f"Guessed inputs: {model.run.guess}")]
    yield _listing(shown, root_class(model), display)
    yield hidden(len(shown), len(nodes), "node", display, depth=False)
    yield notes(model, display)
    if conclusions := list(verdict(model)):
        yield _edits(model, display)
        yield [line for text, style in conclusions for line in sentence(text, display, style)]


def _listing(nodes: Sequence[Node], root: str, display: Display) -> Block:
    """The nodes in order, under a heading wherever the module or the phase changes."""
    paint = painter(display)
    lines = []
    for (fqn, phase), group in groupby(_with_places(nodes), lambda pair: pair[0]):
        heading = paint(_module(root, fqn), "bold")
        lines.append(heading + paint(" (backward)", "yellow") * (phase == "backward"))
        for _, node in group:
            first, *rest = wrap(printable(_statement(node)), display.width - 6)
            shown = ["  " + first, *("      " + line for line in rest)]
            lines += [paint(line, "dim") for line in shown] if node.op == "get_attr" else shown
    return lines


def _with_places(nodes: Sequence[Node]) -> Sequence[tuple[tuple[str | None, str | None], Node]]:
    """An attribute stands with the operator after it, which is the first to read it."""
    placed, place = [], None
    for node in reversed(nodes):
        if node.op != "get_attr" or place is None:
            place = node.fqn, node.phase
        placed.append((place, node))
    return placed[::-1]


def _statement(node: Node) -> str:
    if node.op == "output":
        return f"return {node.arguments}"
    named = node.name + (f": {_shapes(node)}" if node.outputs else "")
    if node.op == "get_attr":
        return f"{named} = self.{node.target}"
    return f"{named} = {operation(node)}" + f"({node.arguments})" * (node.op != "placeholder")


def _shapes(node: Node) -> str:
    """Of a node with several results, only the first: those in use have nodes of their own."""
    return spelled(node.outputs[0], "float32") + ", …" * (len(node.outputs) > 1)


def _edits(model: ModelReport, display: Display) -> Block:
    root, edits = root_class(model), model.edits or ()
    if not edits:
        return sentence("The pass edited no node.", display)
    matches = matcher(display.filter, root)
    rows: list[tuple[str, ...]] = []
    for edit in edits:
        how = "" if edit.action != "replace" else f" by {edit.by}" if edit.by else " in place"
        if matches(edit.fqn or ""):
            rows.append((printable(f"{edit.action:7}  {edit.node}{how}"), _module(root, edit.fqn)))
    lines = table([Column("Edits"), Column("module", style="cyan")], rows, display)
    return lines + hidden(len(rows), len(edits), "edit", display, depth=False)


def _module(root: str, fqn: str | None) -> str:
    return "?" if fqn is None else printable(join(root, fqn))
