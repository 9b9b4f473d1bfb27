"""The tables of tensors and of share groups."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import count

from msgspec.structs import astuple, replace

from modinspect.render import Display, model_tables, numbers
from modinspect.render.folding import Fold, fold_rows, run_label
from modinspect.render.names import common_owner, matcher, root_class
from modinspect.render.parameters import counted_by_name, size
from modinspect.render.tensor_folds import Line, folded_lines
from modinspect.render.tensor_rows import listed, remarks
from modinspect.render.terminal.page import Block, hidden, sentence
from modinspect.render.terminal.style import Paint, Style, cells, painter
from modinspect.render.terminal.table import GAP, Column, drawn, table
from modinspect.render.trends import is_broken
from modinspect.report.model import ModelReport
from modinspect.report.tensors import TensorRow
from modinspect.text import plural, printable, shape_text, size_text

_YES_NO = {True: "yes", False: "no", None: ""}
_COLUMNS = (
    Column("shape"),
    Column("dtype", style="cyan"),
    Column("count", right=True),
    Column("bytes", right=True),
    Column("trainable"),
    Column("grad"),
    Column("placement", wraps=True, optional=True),
)
_DTYPE, _TRAINABLE, _GRADIENT = 1, 4, 5


def tensor_table(model: ModelReport, display: Display) -> Block:
    """Every name, or with `dedupe` every distinct tensor, in folded blocks."""
    shown, total = listed(model, display)
    if not total:
        return ["No tensors."]
    # A large model has many tensors but few kinds of them, and each kind is described once.
    numbering: dict[Hashable, int] = {}
    kinds = [numbering.setdefault(_kind(item.tensor), len(numbering)) for item in shown]
    samples = dict(zip(kinds, shown, strict=True)).values()
    paint, names = painter(display), [item.name for item in shown]
    described = [_describe(item.tensor, paint) for item in samples]
    folds = display.dedupe and not display.all and display.sort not in ("size", "bytes")
    entries = folded_lines(shown, kinds, display.depth) if folds else []
    left_out = hidden(len(shown), total, "tensor", display, depth=False)
    if entries:
        body = [line for line in entries if not line.heading]
        names, kinds = [line.name for line in body], [kinds[line.members[0]] for line in body]
        counted = counted_by_name(model) if any(line.summed for line in body) else {}
        for row, line in enumerate(body):
            if line.summed:
                kinds[row] = len(described)
                described.append(
                    _sum([shown[member].tensor for member in line.members], counted, paint)
                )
        shown = [shown[line.members[0]] for line in body]
    remarkable = {k for k, item in enumerate(samples) if item.tensor.aliases or remarks(item)}

    longest = max(map(len, names), default=0) + 2 * max((e.level for e in entries), default=0)
    marks, footnote = [""] * len(described), ""
    if tight := bool(shown) and longest > _room(described, display):
        described, marks, footnote = _by_exception(described, Counter(kinds))
    short = display.names == "short" or (tight and not display.names)
    title = "Unique tensors" if display.dedupe else "Tensors"
    if short and not (display.all or folds) and longest > _room(described, display):
        start = common_owner(names)
        title += f" in {printable(start)}" if start else ""
        names = [name.removeprefix(start and f"{start}.") for name in names]

    rows: list[tuple[str, ...]] = []
    labels = _labels(entries, paint, short) if entries else enumerate(map(printable, names))
    for at, label in labels:
        if at is None:
            rows.append((label,))
            continue
        kind = kinds[at]
        rows.append((label + marks[kind], *described[kind]))
        if kind in remarkable and (about := remarks(shown[at])):
            indent = " " * (len(label) - len(label.lstrip(" ")) + 2)
            style: Style = "red" if is_broken(shown[at].tensor) else "dim"
            rows.append((paint(indent + printable(", ".join(about)), style),))
    lines = table([Column(title), *_COLUMNS], rows, display)
    if any(line.starred for line in entries):
        footnote += " ×N and {a,b} rows give one tensor's size."
    return lines + sentence(footnote.strip(), display, "dim") * bool(footnote) + left_out


def _labels(entries: Iterable[Line], paint: Paint, short: bool) -> Iterator[tuple[int | None, str]]:
    """Each row's place among the rows, or None for a fold's heading, with its indented name."""
    shown = [""]  # at each level, the start of a name that a heading has shown
    places = count()
    for line in entries:
        known, indent = shown[line.level], "  " * line.level
        lead = indent + ("" if short else paint(printable(known), "dim"))
        if fold := line.heading:
            shown[line.level + 1 :] = [fold.first + "."]
            first, last = (printable(name[len(known) :]) for name in (fold.first, fold.last))
            yield None, lead + first + paint(run_label(first, last, fold.times), "magenta")
        elif own := line.name[len(known) :]:
            yield next(places), lead + printable(own)
        else:
            yield next(places), indent + printable(line.name)


def _room(described: Sequence[tuple[str, ...]], display: Display) -> int:
    """What the other columns leave for the names."""
    return display.width - sum(
        GAP + max(map(cells, (column.title, *texts)))
        for column, texts in zip(_COLUMNS, zip(*described, strict=True), strict=False)
        if any(texts)
    )


def _by_exception(
    described: list[tuple[str, ...]], counts: Counter[int]
) -> tuple[list[tuple[str, ...]], list[str], str]:
    """For a narrow table: a footnote says what is usual, and a mark after a name what is not."""
    facts = [(row[_DTYPE], _training(row[_TRAINABLE], row[_GRADIENT])) for row in described]
    usual = []
    for column in zip(*facts, strict=True):
        found: Counter[str] = Counter()
        for kind, fact in enumerate(column):
            found[fact] += counts[kind]
        # What is not known has no mark, so a footnote would claim too much for it.
        usual.append("" if "" in found else found.most_common(1)[0][0])
    unusual = [", ".join(fact for fact in row if fact and fact not in usual) for row in facts]
    gone = (_DTYPE, _TRAINABLE, _GRADIENT)
    return (
        [tuple("" if at in gone else cell for at, cell in enumerate(row)) for row in described],
        [mark and f" ({mark})" for mark in unusual],
        f"{'Unless marked' if any(unusual) else 'All rows'}: {', '.join(filter(None, usual))}.",
    )


def _training(trainable: str, gradient: str) -> str:
    if gradient not in ("", "yes"):
        return f"{gradient} gradient"
    return {"yes": "trainable", "no": "frozen"}.get(trainable, trainable)


def stats_table(model: ModelReport, display: Display) -> Block:
    if not any(tensor.stats for tensor in model.tensors):
        return []
    paint = painter(display)
    rows = []
    for item in listed(model, display)[0]:
        if item.tensor.stats:
            *finite, nan, inf = numbers.stats(item.tensor.stats)
            alarms = (cell if cell == "0" else paint(cell, "red") for cell in (nan, inf))
            rows.append((printable(item.name), *finite, *alarms))
    numeric = (Column(t, right=True, optional=t in ("zeros", "NaN", "inf")) for t in numbers.STATS)
    return table([Column("Values"), *numeric], rows, display)


def shared_table(model: ModelReport, display: Display) -> Block:
    if not model.shared:
        return ["No shared tensors."] if model.tensors else []
    matches = matcher(display.filter, root_class(model))
    groups = [group for group in model.shared if any(map(matches, group.names))]
    view = model_tables.shared(groups)
    lines = drawn(view, display, Relation=Column("relation", style="magenta"))
    left_out = hidden(len(groups), len(model.shared), "share group", display, depth=False)
    return (lines or [painter(display)(view.title, "bold")]) + left_out


def name_list(
    title: str, names: Sequence[str], display: Display, spell: Callable[[str], str] = str
) -> Block:
    """Bare names under a title, with numbered runs folded."""
    if not names:
        return []
    paint = painter(display)
    lines = [paint(title, "bold")]
    entries = (
        ((0, i) for i in range(len(names))) if display.all else fold_rows(names, [0] * len(names))
    )
    heading, listed_names = None, set(names)
    for level, entry in entries:
        if isinstance(entry, Fold):
            heading, last = printable(spell(entry.first)), printable(spell(entry.last))
            label = paint(run_label(heading, last, entry.times), "magenta")
            whole = entry.first in listed_names
            lines.append("  " * level + (heading + label if whole else f"in {heading}{label}:"))
        elif (name := printable(spell(names[entry]))) != heading:
            lines.append("  " * level + name)
    return lines


def _kind(tensor: TensorRow) -> Hashable:
    """All but the name and the values. One with aliases, or not finite, is unlike any other."""
    if (tensor.stats or tensor.grad_norm) and not is_broken(tensor):
        tensor = replace(tensor, stats=None, grad_norm=None)
    return astuple(tensor)[1:]


def _describe(tensor: TensorRow, paint: Paint) -> tuple[str, ...]:
    gradient = _YES_NO[tensor.has_grad or None]
    if tensor.grad_norm == 0:
        gradient = "zero"
    elif tensor.trainable and tensor.has_grad is False:
        gradient = "no"
    return (
        shape_text(tensor.shape),
        printable(tensor.dtype or "?"),
        numbers.count(tensor.numel),
        size_text(tensor.bytes),
        tensor.kind if tensor.kind in ("buffer", "constant") else _YES_NO[tensor.trainable],
        gradient if gradient == "yes" else paint(gradient, "red"),
        _placement(tensor),
    )


def _sum(tensors: Sequence[TensorRow], counted: Mapping[str, int], paint: Paint) -> tuple[str, ...]:
    """For tensors of one kind, that train alike. What parameters share is `counted` once."""
    counts = [
        sum(counted[name] for name in (t.name, *t.aliases)) if t.name in counted else size(t)
        for t in tensors
    ]
    sizes = (n * (t.bytes or 0) // (t.numel or 1) for n, t in zip(counts, tensors, strict=True))
    return (
        plural(len(tensors), "tensor"),
        printable("/".join(dict.fromkeys(tensor.dtype or "?" for tensor in tensors))),
        numbers.count(sum(counts)),
        size_text(sum(sizes)),
        *_describe(tensors[0], paint)[_TRAINABLE : _GRADIENT + 1],
        "",
    )


def _placement(tensor: TensorRow) -> str:
    if tensor.placement is None:
        return ""
    where = printable(", ".join(tensor.placement.placements))
    return f"{where} {numbers.size_range(tensor.placement.rank_bytes)}/rank"
