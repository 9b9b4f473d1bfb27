"""`params` for a pull request or a model card."""

from collections.abc import Iterator

from msgspec.structs import replace

from modinspect.render import Display, markdown, model_tables, numbers
from modinspect.render.hierarchy import Hierarchy
from modinspect.render.markdown import code, text
from modinspect.render.names import root_class
from modinspect.render.tensor_rows import listed
from modinspect.report.model import ModelReport, Report
from modinspect.text import plural, shape_text, size_text


def render(report: Report, display: Display) -> str:
    read = (model for model in report.models if model.totals)
    return markdown.joined(block for model in read for block in _blocks(model, display))


def _blocks(model: ModelReport, display: Display) -> Iterator[str]:
    assert model.totals
    totals = model.totals
    yield f"## {code(model.target)}"
    yield from map(text, model.headlines)
    counts = [f"{count:,}" for count in (totals.named, totals.unique, totals.buffers, totals.bytes)]
    yield markdown.table(("Named", "Unique", "Buffers", "Bytes"), [counts], left=0)
    sections = replace(model_tables.sections(model, "shown below"), title="Section")
    yield markdown.drawn(sections, "Value", "Tensors", "Bytes")
    tree = display.tree or display.depth is not None
    if tree:
        yield _subtrees(model, display)
    if display.dedupe or not tree:
        yield from _tensors(model, display)
    yield markdown.drawn(model_tables.shared(model.shared), "Relation", "Saves")
    if model.unused:
        yield f"{model_tables.UNUSED}: " + ", ".join(map(code, model.unused))
    yield from (f"Note: {text(note)}" for note in model.notes)


def _subtrees(model: ModelReport, display: Display) -> str:
    shown = Hierarchy(model).shown(root_class(model), display)
    whole = model.totals.unique if model.totals else 0
    rows = (
        (
            code(each.name) or "(all)",
            f"{each.totals.unique:,}",
            size_text(each.totals.bytes),
            text(numbers.share(each.totals.unique, whole)),
        )
        for each in model.subtrees
        if each.name in shown
    )
    return markdown.table(("Subtree", "Unique", "Bytes", "Share"), rows, left=1)


def _tensors(model: ModelReport, display: Display) -> Iterator[str]:
    shown, total = listed(model, display)
    with_stats = any(tensor.stats for tensor in model.tensors)
    titles = ("Tensor", "Shape", "Dtype", "Count", "Bytes") + numbers.STATS * with_stats
    rows = (
        (
            code(row.name),
            shape_text(row.tensor.shape),
            text(row.tensor.dtype or "?"),
            numbers.count(row.tensor.numel),
            size_text(row.tensor.bytes),
            *(numbers.stats(row.tensor.stats) if with_stats else ()),
        )
        for row in shown
    )
    yield markdown.table(titles, rows, left=3)
    if len(shown) < total:
        yield f"{total - len(shown):,} of {plural(total, 'tensor')} hidden by `--filter`."
