"""`--stats` in a terminal: the norm of each tensor's gradient."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from msgspec.structs import replace

from modinspect.names import grouped, pattern
from modinspect.render import Display
from modinspect.render.names import common_owner, matcher, root_class
from modinspect.render.numbers import brief
from modinspect.render.tensor_rows import natural
from modinspect.render.terminal.page import Block
from modinspect.render.terminal.sparklines import MOST_BARS, jump_mark, trend_bars
from modinspect.render.terminal.style import Paint, painter
from modinspect.render.terminal.table import Column, table
from modinspect.render.trends import gradient_condition, outliers
from modinspect.report.model import ModelReport
from modinspect.report.tensors import TensorRow
from modinspect.text import printable

_MOST_SPANS = 3
_BESIDE = 28  # what a span of indices, the norm and the trend add to a name


def gradient_norms(model: ModelReport, display: Display) -> Block:
    """The same tensor of every block on one row, followed by those that are unlike the rest."""
    matches = matcher(display.filter, root_class(model))
    tensors = [t for t in model.tensors if gradient_condition(t) and matches(t.name)]
    title, longest = "Gradient norms", max((len(tensor.name) for tensor in tensors), default=0)
    short = display.names == "short" or (not display.names and longest + _BESIDE > display.width)
    if short and (start := common_owner(tensor.name for tensor in tensors)):
        tensors = [replace(t, name=t.name[len(start) + 1 :]) for t in tensors]
        title += f" in {printable(start)}"
    rows = [row for at, like in _through_blocks(tensors) for row in _rows(at, like, display)]
    columns = [Column(title), Column("norm", right=True), Column("")]
    return table(columns, rows, display) if rows else []


def _rows(at: int, like: list[TensorRow], display: Display) -> Iterator[tuple[str, str, str]]:
    paint, usual = painter(display), [tensor for tensor in like if tensor.grad_norm]
    jumps = {usual[i].name: size for i, size in outliers(_norms(usual)).items()}
    for part in grouped(like, lambda t: (gradient_condition(t), t.name in jumps and t.name)):
        for same in [[tensor] for tensor in part] if display.all or len(part) < 3 else [part]:
            first, state = same[0], gradient_condition(same[0])
            if state != "ordinary":
                remark = paint(state or "", "red")
            elif first.name in jumps:
                remark = jump_mark(jumps[first.name], paint)
            else:
                remark = trend_bars(_norms(same), MOST_BARS, paint)
            yield _label(same, at, paint), brief(first.grad_norm), remark


def _label(tensors: Sequence[TensorRow], at: int, paint: Paint) -> str:
    """`h.{0-4,6-11}.fc.weight`, where `at` is the part in which the names differ."""
    parts = printable(tensors[0].name).split(".")
    if len(tensors) > 1:
        indices = [tensor.name.split(".")[at] for tensor in tensors]
        spans: list[list[str]] = []
        for before, index in pairwise(["", *indices]):
            if not (before.isdecimal() and index == str(int(before) + 1)):
                spans.append([])
            spans[-1].append(index)
        texts = ["-".join(dict.fromkeys((span[0], span[-1]))) for span in spans]
        texts[_MOST_SPANS - 1 : -1] = ["…"] * (len(texts) > _MOST_SPANS)
        parts[at] = paint("{" + printable(",".join(texts)) + "}", "magenta")
    return ".".join(parts)


def _norms(tensors: Sequence[TensorRow]) -> list[float]:
    return [tensor.grad_norm or 0 for tensor in tensors]


def _through_blocks(tensors: Sequence[TensorRow]) -> Iterator[tuple[int, list[TensorRow]]]:
    """Tensors of one shape whose names differ in one part only: the index that varies most."""
    for like in grouped(tensors, lambda tensor: (pattern(tensor.name), tensor.shape)):
        like.sort(key=lambda tensor: natural(tensor.name))
        names = [tensor.name.split(".") for tensor in like]
        variety = [len(set(column)) for column in zip(*names, strict=False)]
        at = variety.index(max(variety))
        members = defaultdict(list)
        for parts, tensor in zip(names, like, strict=True):
            members[*parts[:at], *parts[at + 1 :]].append(tensor)
        yield from ((at, each) for each in members.values())
