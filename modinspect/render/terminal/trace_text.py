"""`trace` in a terminal."""

from collections.abc import Iterator

from msgspec.structs import replace

from modinspect.names import join, parent
from modinspect.render import Display
from modinspect.render.names import matcher, root_class
from modinspect.render.terminal.call_text import backward_tree, call_tree
from modinspect.render.terminal.cost_text import cost_trees, step_cost
from modinspect.render.terminal.norm_text import gradient_norms
from modinspect.render.terminal.page import Block, hidden, notes, page, sentence, with_command
from modinspect.render.terminal.stats_text import values_tree
from modinspect.render.terminal.subtree_text import subtree_table
from modinspect.render.terminal.tensor_text import name_list, shared_table, tensor_table
from modinspect.render.terminal.totals_text import rank_table, section_table, totals_table
from modinspect.render.trends import has_stats
from modinspect.report.model import ModelReport, Report
from modinspect.text import plural, size_text, some

_BESIDE_NAME = 3  # an indent and a dot


def render(report: Report, display: Display) -> str:
    return page(report, display, blocks)


def blocks(model: ModelReport, display: Display) -> Iterator[Block]:
    display = replace(display, dedupe=True)
    if model.error and not model.calls and not display.all:
        yield from _did_not_run(model, display)
        return
    if model.run and model.run.guess:
        yield with_command(f"Guessed inputs: {model.run.guess}", display)
    if model.calls:
        yield call_tree(model, "forward", display)
    else:
        yield subtree_table(model, display)
    gradients = values_tree(model, "backward", display)
    # The tree of gradients has the backward tree's rows, though not its operators.
    if model.backward and (not gradients or any(c.ops or c.collectives for c in model.calls)):
        yield backward_tree(model, display)
    yield values_tree(model, "forward", display)
    yield gradients
    if has_stats(model):
        yield gradient_norms(model, display)
    yield from cost_trees(model, display)
    yield _never_ran(model, display)
    yield notes(model, display)
    if model.totals:
        yield tensor_table(model, display)
        yield shared_table(model, display)
        yield totals_table(model, display)
    yield step_cost(model, display)
    yield rank_table(model, display)


def _did_not_run(model: ModelReport, display: Display) -> Iterator[Block]:
    """Short, so that the error stays in sight."""
    yield section_table(model, display, "the model")
    yield notes(model, display)
    if model.totals:
        held = f"{plural(len(model.tensors), 'tensor')}, {size_text(model.totals.bytes)}"
        text = f"It holds {plural(model.totals.unique, 'parameter')} ({held})."
        yield sentence(text, display) + sentence("`modinspect params` lists them.", display, "dim")


def _never_ran(model: ModelReport, display: Display) -> Block:
    root = root_class(model)
    names = list(filter(matcher(display.filter, root), model.uncalled))
    owners = {
        parent(name) for row in model.tensors if row.has_grad for name in (row.name, *row.aliases)
    }
    longest = max(map(len, names), default=0) + len(root) + _BESIDE_NAME
    in_full = display.names == "full" or (not display.names and longest <= display.width)
    listed = name_list("Never ran", names, display, lambda fqn: join(root * in_full, fqn) or root)
    if used := [fqn for fqn in names if fqn in owners]:
        listed += sentence(f"Not called, but their weights are used: {some(used, 3)}", display)
    return listed + hidden(len(names), len(model.uncalled), "uncalled module", display, depth=False)
