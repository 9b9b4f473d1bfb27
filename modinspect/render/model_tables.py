"""The tables of a model that several formats draw."""

from collections.abc import Iterable
from itertools import groupby

from modinspect.render.numbers import share
from modinspect.render.view import Names, Number, Row, Table, number
from modinspect.report.model import ModelReport
from modinspect.report.ranks import Ranks
from modinspect.report.tensors import ShareGroup
from modinspect.text import plural, size_text

UNUSED = "Stored, but not used by the model"


def sections(model: ModelReport, taken: str) -> Table:
    """`taken` marks the model's own."""
    rows: list[Row] = [
        {
            "Key": Names([each.key]),
            "Tensors": number(each.tensors or None),
            "Count": number(each.numel if each.tensors else None),
            "Bytes": number(each.bytes if each.tensors else None, size_text),
            "Value": taken if each.key == model.section else each.value,
        }
        for each in model.sections
    ]
    return Table("Sections", rows)


def shared(groups: Iterable[ShareGroup]) -> Table:
    rows: list[Row] = [
        {
            "Names": Names(each.names, True, "≈" if each.relation == "overlap" else "="),
            "Relation": each.relation,
            "Saves": number(each.saved),
            "Bytes": number(each.saved_bytes, size_text),
        }
        for each in groups
    ]
    return Table("Shared tensors", rows)


def dtypes(model: ModelReport) -> Table:
    """It has no rows where all tensors have one dtype."""
    rows: list[Row] = [
        {
            "Dtype": each.name,
            "Unique": number(each.totals.unique),
            "Buffers": number(each.totals.buffers if whole.buffers else None),
            "Bytes": number(each.totals.bytes, size_text),
            "Share": Number(share(each.totals.bytes, whole.bytes), each.totals.bytes),
        }
        for each in model.dtypes
        if len(model.dtypes) > 1 and (whole := model.totals)
    ]
    return Table("By dtype", rows)


def ranks(of: Ranks) -> Table:
    """Neighbours that hold the same bytes share a row."""
    found = []
    for held, span in groupby(range(len(of.rank_bytes)), of.rank_bytes.__getitem__):
        first, *others = span
        name = f"ranks {first} … {others[-1]}" if others else f"rank {first}"
        found.append((name, held, "of tensors" + " each" * bool(others)))
    found += [(name, sent, "a step") for name, sent in of.traffic.items()]
    rows: list[Row] = [
        {"Rank or collective": name, "Bytes": number(nbytes, size_text), "What": what}
        for name, nbytes, what in found
    ]
    return Table(plural(of.world_size, "rank"), rows)
