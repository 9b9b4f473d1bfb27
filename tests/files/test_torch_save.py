import argparse
import collections
import copy
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import modinspect
from modinspect import formats
from modinspect.tensors.dtypes import ITEMSIZE
from tests.files.models import Tagged, Tied
from tests.files.oracle import assert_same, entries_of, groups_of, report_on, values_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
every_way = pytest.mark.parametrize(
    ("legacy", "protocol"),
    [(legacy, protocol) for legacy in (False, True) for protocol in range(1, 6)],
)
Pair = collections.namedtuple("Pair", "left right")


@every_way
def test_a_state_dict_equals_torchs(save, legacy, protocol):
    state = Tied().state_dict()
    path = save(state, "named.anything", legacy=legacy, protocol=protocol)
    report = report_on(path)
    assert formats.identify(path) == report.format == ("torch-legacy" if legacy else "torch-zip")
    assert_same(entries_of(path), state)
    assert (report.totals.named, report.totals.unique, report.totals.buffers) == (243, 211, 9)
    assert groups_of(report) == {(frozenset(["emb.weight", "head.weight"]), "view")}
    assert (report.section, report.sections, report.modules) == (None, (), ())


@every_way
def test_a_pickled_module_equals_the_live_one(save, legacy, protocol):
    model = Tied()
    path = save(model, legacy=legacy, protocol=protocol)
    report, entries = report_on(path), entries_of(path)
    assert_same(entries, model.state_dict())
    assert list(entries) == list(model.state_dict())
    assert {
        name: entry.trainable for name, entry in entries.items() if entry.kind == "parameter"
    } == {
        name: weight.requires_grad
        for name, weight in model.named_parameters(remove_duplicate=False)
    }
    assert (report.totals.named, report.totals.unique, report.totals.buffers) == (240, 208, 12)
    assert groups_of(report) == {(frozenset(["emb.weight", "head.weight"]), "object")}
    assert [(module.fqn, module.type) for module in report.modules] == [
        (fqn, type(module).__name__) for fqn, module in model.named_modules()
    ]


def test_a_module_under_two_names_and_one_that_holds_its_parent(save):
    model = nn.Module()
    model.first = model.second = nn.Linear(2, 2)
    model.first.parent = model
    report = report_on(save(model))
    assert [(m.fqn, m.aliases) for m in report.modules] == [("", ()), ("first", ("second",))]
    assert (report.totals.named, report.totals.unique) == (12, 6)


def test_two_parameters_over_the_same_elements_stay_two_rows(save):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight.data = model[0].weight.data
    report = report_on(save(model))
    assert (len(report.tensors), report.totals.unique, report.shared[0].relation) == (2, 4, "view")


def test_graph_modules_and_compiled_modules(save):
    model = nn.Sequential(nn.Linear(2, 3))
    traced = torch.fx.symbolic_trace(model)
    assert_same(entries_of(save(traced)), traced.state_dict())
    compiled = torch.compile(model, backend="eager")
    assert_same(entries_of(save(compiled)), compiled.state_dict())


def test_every_dtype_of_this_torch_has_its_size():
    dtypes = {str(value) for value in vars(torch).values() if isinstance(value, torch.dtype)}
    for name in (dtype.removeprefix("torch.") for dtype in dtypes):
        assert ITEMSIZE[name] == getattr(torch, name).itemsize, name


NUMERIC = [name for name in ITEMSIZE if name.startswith(("float8", "complex"))] + [
    "bool",
    "uint8",
    "int8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", NUMERIC)
def test_every_bit_pattern_means_what_it_does_to_torch(save, name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    raw = torch.cat([torch.arange(256), torch.arange(768) * 37 % 251]).to(torch.uint8)
    tensors = {"t": (raw % 2 if name == "bool" else raw).view(getattr(torch, name))[2:]}
    assert_same(entries_of(save(tensors)), tensors)


@st.composite
def torch_views(draw):
    tensor = torch.arange(240.0).view(4, 6, 10)
    views = {}
    for number in range(draw(st.integers(1, 4))):
        cuts = [
            slice(draw(st.integers(0, 3)), draw(st.integers(2, 10)), draw(st.integers(1, 3)))
            for _ in range(3)
        ]
        cut = tensor[tuple(cuts)].permute(draw(st.permutations(range(3))))
        views[f"t{number}"] = cut.expand(2, -1, -1, -1) if draw(st.booleans()) else cut
    return views


@settings(max_examples=60)
@given(torch_views(), st.booleans())
def test_views_of_one_storage(tmp_path_factory, views, zipped):
    path = tmp_path_factory.getbasetemp() / "views.pt"
    torch.save(views, path, _use_new_zipfile_serialization=zipped)
    assert_same(entries_of(path), torch.load(path, weights_only=False))
    # Each element of the storage has a value of its own.
    assert report_on(path).totals.unique == len(
        torch.cat([v.flatten() for v in views.values()]).unique()
    )


def test_bare_tensors_and_nested_containers(save):
    assert_same(entries_of(save(torch.ones(2, 3))), {"tensor": torch.ones(2, 3)})
    a, b, c, d, e = (torch.full((size,), 1.0) for size in range(1, 6))
    nested = {
        "a": {"x": a, 3: [b, (c,)]},
        "b": Pair(d, None),
        (1, "k"): collections.defaultdict(list, z=e),
        "n": "text",
    }
    expected = {"a.x": a, "a.3.0": b, "a.3.1.0": c, "b.0": d, "(1, k).z": e}
    for protocol in range(1, 6):
        assert_same(entries_of(save(nested, protocol=protocol)), expected)


@every_way
def test_unknown_objects_stay_inert(save, legacy, protocol):
    odd = [
        argparse.Namespace(a={1, 2}),
        np.arange(50_000),
        b"\xff" * 70_000,
        1 << 200,
        1j,
        range(3),
        frozenset([(1, 2)]),
        bytearray(3),
        torch.device("cpu"),
        len,
    ]
    path = save({"weight": torch.ones(3), "odd": odd}, legacy=legacy, protocol=protocol)
    assert_same(entries_of(path), {"weight": torch.ones(3)})


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr"])
def test_sparse_tensors(save, layout):
    sparse = torch.eye(4).to_sparse(
        layout=getattr(torch, f"sparse_{layout}"), blocksize=(2, 2) if layout == "bsr" else None
    )
    path = save({"a": sparse, "b": sparse})
    (row,) = report_on(path).tensors
    expected = {"coo": 16 + 64, "csr": 16 + 40 + 32, "csc": 16 + 40 + 32, "bsr": 32 + 24 + 16}[
        layout
    ]
    assert (row.shape, row.layout, row.bytes, row.aliases) == (
        (4, 4),
        f"sparse_{layout}",
        expected,
        ("b",),
    )
    assert sorted(values_of(entries_of(path)["a"])) == [0] * (4 if layout == "bsr" else 0) + [1] * 4


def test_quantized_tensors(save):
    values, scales = torch.randn(3, 4), torch.tensor([0.1, 0.2, 0.3, 0.4])
    tensors = {
        "whole": torch.quantize_per_tensor(values, 0.1, 3, torch.quint8),
        "channel": torch.quantize_per_channel(values, scales, torch.arange(4), 1, torch.qint8),
    }
    assert_same(entries_of(save(tensors)), tensors)
    (row,) = report_on(save(torch.quantize_per_tensor(values, 0.1, 0, torch.quint4x2))).tensors
    assert (row.numel, row.bytes, row.layout) == (12, 6, "quantized")


def test_packed_weights_of_quantized_modules_are_found(save, tmp_path):
    layers = torch.ao.nn.quantized
    model = nn.ModuleList(
        [
            layers.Conv2d(2, 3, 1),
            layers.Linear(5, 7),
            layers.Embedding(4, 8),
            layers.dynamic.LSTM(3, 2),
        ]
    )
    live = [(row.name, row.shape) for row in modinspect.params(model).tensors]
    elements = (6 + 3) + (35 + 7) + 32 + (24 + 16 + 8 + 8)
    torch.jit.script(model).save(tmp_path / "scripted.pt")
    for report in report_on(save(model)), report_on(tmp_path / "scripted.pt"):
        assert [(row.name, row.shape) for row in report.tensors] == live
        assert report.totals.unique == elements
    for state in model.state_dict(), dict(model.state_dict()):
        assert report_on(save(state)).totals.unique == elements + 4  # scales and zero points


def test_meta_lazy_and_subclassed_tensors(save):
    model = nn.Module()
    model.lazy, model.meta = nn.LazyLinear(3, bias=False), nn.Linear(2, 3, False, "meta")
    model.tagged = nn.Parameter(torch.ones(5).as_subclass(Tagged))
    model.noted = nn.Parameter(torch.ones(7), requires_grad=False)
    model.noted.note = "state"
    rows = {
        row.name: (row.shape, row.layout, row.trainable) for row in report_on(save(model)).tensors
    }
    assert rows == {
        "tagged": ((5,), "Tagged", True),
        "noted": ((7,), None, False),
        "lazy.weight": (None, "lazy", True),
        "meta.weight": ((3, 2), "meta", True),
    }


def test_wrapper_subclasses_and_nested_tensors(save):
    from torch.testing._internal.two_tensor import TwoTensor

    rows = [torch.ones(2, 3), torch.ones(4, 3)]
    tensors = {
        "two": TwoTensor(torch.ones(4), torch.ones(4)),
        "strided": torch.nested.nested_tensor(rows),
        "jagged": torch.nested.nested_tensor(rows, layout=torch.jagged),
    }
    assert [(row.layout, row.numel, row.bytes) for row in report_on(save(tensors)).tensors] == [
        ("TwoTensor", 4, 32),
        ("nested", 18, 72),
        ("nested", 18, 72),
    ]


def test_lazy_conjugation_and_negation(save):
    tensors = {"conj": torch.tensor([1 + 2j]).conj(), "neg": torch.tensor([1 + 2j]).conj().imag}
    for name, tensor in tensors.items():
        assert_same(entries_of(save({name: tensor})), {name: tensor})


def test_empty_tensors_share_nothing(save):
    base = torch.ones(4)
    report = report_on(save({"a": base, "b": base[:0], "c": base[:0]}))
    assert (len(report.tensors), report.shared) == (3, ())


def test_a_gpu_checkpoint(save):
    path = save({"w": torch.arange(3.0)}, legacy=True)
    path.write_bytes(path.read_bytes().replace(b"\x03\x00\x00\x00cpu", b"\x06\x00\x00\x00cuda:3"))
    assert b"cuda:3" in path.read_bytes()
    assert_same(entries_of(path), torch.load(path, map_location="cpu", weights_only=False))


def test_a_checkpoint_without_checksums(save):
    torch.serialization.set_crc32_options(False)
    try:
        path = save({"w": torch.arange(3.0)})
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(entries_of(path), {"w": torch.arange(3.0)})


@pytest.mark.parametrize("order", [b"little", b"big"])
def test_a_checkpoint_that_was_zipped_again(save, tmp_path, order):
    path = tmp_path / "again.pt"
    with (
        zipfile.ZipFile(save({"w": torch.arange(12).view(3, 4).t()})) as old,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            with new.open(name, "w", force_zip64=True) as record:
                record.write(order if name.endswith("byteorder") else old.read(name))
    assert_same(entries_of(path), torch.load(path))


@pytest.mark.parametrize("limit", [0, 1000])
def test_the_wide_fields_of_a_file_over_4_gb(save, tmp_path, monkeypatch, limit):
    """Past the limit a size or an offset moves to the zip64 extension: all of them, or some."""
    state = {"large": torch.arange(2000.0), "after": torch.arange(3)}
    with zipfile.ZipFile(save(state)) as old:
        records = {name: old.read(name) for name in old.namelist()}
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", limit)
    with zipfile.ZipFile(path := tmp_path / "wide.pt", "w") as new:
        for name, data in records.items():
            new.writestr(name, data)
    assert_same(entries_of(path), torch.load(path))


@pytest.mark.parametrize("protocol", range(6))
def test_a_plain_pickle(tmp_path, protocol):
    state = copy.deepcopy(nn.Linear(200, 100).state_dict())
    path = tmp_path / "model.pkl"
    path.write_bytes(pickle.dumps(state, protocol))
    assert formats.identify(path) == "pickle"
    assert_same(entries_of(path), state)


def test_storage_sizes_leave_out_what_other_sections_use(save):
    big, shared = torch.zeros(100, 10), torch.zeros(50)
    path = save({"model": {"row": big[0], "half": shared[:25]}, "ema": {"half": shared[25:]}})
    assert list(formats.read_inventory(path).storage_bytes.values()) == [4000]


def test_the_fast_path_leaves_the_memo_as_the_opcodes_would(save):
    """Past the memo's first 256 places, later values point back at what the fast path stored."""
    shapes = [(2,), (300, 2), (1, 2, 3), (70_000,), (1, 2, 1, 2, 1)] * 20
    tensors = {f"t{n}": torch.full(shape, n, dtype=torch.uint8) for n, shape in enumerate(shapes)}
    tensors |= {"same": tensors["t98"], "slice": tensors["t98"][66_000:], "last": torch.ones(1)}
    path = save(tensors)
    assert_same(entries_of(path), tensors)
    assert groups_of(report_on(path)) == {(frozenset(["t98", "same", "slice"]), "overlap")}


def test_odd_keys_give_distinct_printable_names(save, cli):
    path = save({1: torch.ones(1), "1": torch.zeros(1), "\ud800": torch.ones(1)})
    rows = cli("params", path, "--stats", "--format", "json").model["tensors"]
    assert [(row["name"], row["stats"]["max"]) for row in rows[:2]] == [("1", 1), ("1#2", 0)]
    assert rows[2]["name"].isascii()


def test_thousands_of_tensors_and_values_that_point_back_among_them(save):
    """Past 2,000 tensors, whole runs of them are read at once."""
    tensors = {f"t{n}": torch.full((n % 3 + 1, 2), n)[n % 2 :] for n in range(3200)}
    tensors |= {"é": torch.ones(1), "half": torch.ones(2).half(), "long" * 70: torch.ones(1)}
    tensors |= {"same": tensors["t2500"], "row": tensors["t3002"][1], "last": torch.ones(1)}
    path = save({"model": tensors, "best": list(tensors)[3100]})
    assert_same(entries_of(path), tensors)
    report = report_on(path)
    assert report.sections[1].value == "t3100"
    assert groups_of(report) == {
        (frozenset(["t2500", "same"]), "view"),
        (frozenset(["t3002", "row"]), "overlap"),
    }


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_a_pickle_of_megabytes_is_read_a_window_at_a_time(save, legacy, protocol):
    texts = ["x" * (60_000 + 997 * n) for n in range(12)]
    state = {f"t{n}": {"text": text, "w": torch.full((2,), n)} for n, text in enumerate(texts)}
    path = save(state, legacy=legacy, protocol=protocol)
    assert_same(entries_of(path), {f"{name}.w": part["w"] for name, part in state.items()})
