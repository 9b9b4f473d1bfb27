from itertools import combinations, product
from math import prod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import modinspect
from modinspect.errors import InspectError
from modinspect.jobs.params import list_model
from modinspect.report.inventory import Entry, View
from modinspect.subject import Subject
from modinspect.tensors.sharing import Census
from modinspect.tensors.summary import with_subtrees
from sample_models.tiny_lm import TinyLM


def view(name, shape, strides, offset=0, storage=0, itemsize=4, kind="unknown", **more):
    where = View(storage, offset * itemsize, tuple(strides), itemsize)
    dtype = f"int{8 * itemsize}"
    return Entry(name=name, kind=kind, shape=tuple(shape), dtype=dtype, view=where, **more)


def touched(entry):
    """Every byte of a view, by brute force."""
    where = entry.view
    return {
        (
            where.storage,
            where.offset
            + sum(map(prod, zip(index, where.strides, strict=True))) * where.itemsize
            + byte,
        )
        for index in product(*map(range, entry.shape))
        for byte in range(where.itemsize)
    }


def connected(entries):
    cells = {entry.name: touched(entry) for entry in entries}
    groups = {name: frozenset([name]) for name in cells}
    for first, second in combinations(cells, 2):
        if cells[first] & cells[second]:
            joined = groups[first] | groups[second]
            groups |= dict.fromkeys(joined, joined)
    return {
        (
            names,
            "view" if all(cells[a] == cells[b] for a, b in combinations(names, 2)) else "overlap",
        )
        for names in groups.values()
        if len(names) > 1
    }


@st.composite
def random_views(draw, itemsizes=(1,)):
    axes = st.tuples(st.integers(0, 14), st.sampled_from([0, 1, 2, 3, 4, 6, 8, 12, 24, 25, 96]))
    return [
        view(
            f"t{number}",
            [size for size, _ in dims],
            [stride for _, stride in dims],
            offset=draw(st.integers(0, 60)),
            storage=draw(st.sampled_from([0, 0, 0, 1])),
            itemsize=draw(st.sampled_from(itemsizes)),
            kind=draw(st.sampled_from(["parameter", "unknown", "buffer", "constant"])),
        )
        for number, dims in enumerate(draw(st.lists(st.lists(axes, max_size=3), max_size=5)))
    ]


@settings(max_examples=400)
@given(random_views())
def test_totals_and_groups_equal_brute_force(entries):
    def cells(*kinds):
        return len(set().union(*(touched(entry) for entry in entries if entry.kind in kinds)))

    census = Census(entries)
    totals = census.totals()
    weights = ("parameter", "unknown")
    assert totals.named == sum(prod(entry.shape) for entry in entries if entry.kind in weights)
    assert (totals.unique, totals.buffers) == (cells(*weights), cells("buffer"))
    assert totals.bytes == cells(*weights, "buffer", "constant")
    assert {(frozenset(g.names), g.relation) for g in census.groups()} == connected(entries)


@given(random_views(itemsizes=(1, 2, 4)))
def test_bytes_are_exact_across_dtypes(entries):
    census = Census(entries)
    assert census.totals().bytes == len(set().union(*map(touched, entries)))
    assert {(frozenset(g.names), g.relation) for g in census.groups()} == connected(entries)


N = 1_000_000


@pytest.mark.parametrize(
    ("views", "unique", "relations"),
    [
        ([((N, N // 2), (N, 1), 0), ((N, N // 2), (N, 1), N // 2)], N * N, []),
        ([((N * N,), (2,), 0), ((N * N,), (2,), 1)], 2 * N * N, []),
        ([((N * N,), (2,), 0), ((N * N,), (3,), 0)], 2 * N * N - (N * N + 2) // 3, ["overlap"]),
        ([((N, N), (N, 1), 0), ((N, N), (1, N), 0)], N * N, ["view"]),
        ([((N, 6), (N, 1), 0), ((5, N), (N, 1), N)], 6 * N + 5 * N - 30, ["overlap"]),
        ([((N, N), (N, 1), 0), ((N,), (N + 1,), 0)], N * N, ["overlap"]),
        ([((N, N), (0, 1), 0)], N, []),
        ([((N, N), (1, 1), 0)], 2 * N - 1, []),
        ([((100,), (1,), 0), ((10,), (1,), 10), ((10,), (1,), 50)], 100, ["overlap"]),
    ],
    ids=[
        "halves",
        "interleaved",
        "coprime",
        "transpose",
        "cross",
        "diagonal",
        "expand",
        "unfold",
        "nested",
    ],
)
def test_huge_views_are_counted_from_their_strides(views, unique, relations):
    census = Census(view(f"t{number}", *each) for number, each in enumerate(views))
    assert census.totals().unique == unique
    assert [group.relation for group in census.groups()] == relations


def test_thousands_of_columns_of_one_matrix_share_nothing():
    census = Census(view(f"c{column}", (N,), (5000,), column) for column in range(5000))
    assert (census.totals().unique, census.groups()) == (5000 * N, ())


def test_strides_that_cannot_be_counted_are_refused():
    with pytest.raises(InspectError, match="irregularly"):
        Census([view("t", (N, N), (N + 1, N + 2))])


def test_identity_decides_rows_and_relations():
    def census(first, second):
        return Census(
            [view("a", (4,), (1,), identity=first), view("b", (4,), (1,), identity=second)]
        )

    found = [census(1, 1), census(None, None), census(1, 2)]
    assert [len(each.rows()) for each in found] == [1, 1, 2]
    assert [each.groups()[0].relation for each in found] == ["object", "view", "view"]
    assert {(each.groups()[0].saved, each.groups()[0].saved_bytes) for each in found} == {(4, 16)}


def test_a_declared_alias_is_named_and_never_the_row():
    census = Census([view("head.w", (4,), (1,), alias_of="emb.w"), view("emb.w", (4,), (1,))])
    assert [(row.name, row.aliases) for row in census.rows()] == [("emb.w", ("head.w",))]
    assert (census.totals().named, census.totals().unique) == (8, 4)
    assert census.groups()[0].relation == "declared"


def test_each_subtree_counts_its_own_ties_once():
    entries = [view(name, (4,), (1,)) for name in ("a.x.w", "a.y.w", "b.w")]
    subtrees = Census(entries).by_subtree()
    assert [(each.name, each.totals.named, each.totals.unique) for each in subtrees] == [
        ("", 12, 4),
        ("a", 8, 4),
        ("a.x", 4, 4),
        ("a.y", 4, 4),
        ("b", 4, 4),
    ]


def test_subtrees_from_a_finished_report_are_exact_or_absent():
    model = TinyLM()
    counted = list_model(Subject(model), subtrees=True).subtrees
    assert set(with_subtrees(modinspect.params(model).models[0]).subtrees) == set(counted)
    model.head.weight = torch.nn.Parameter(model.embed.weight.data[:10])
    assert with_subtrees(modinspect.params(model).models[0]).subtrees == ()
