"""`compare` on small snapshots whose differences are known by construction."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modinspect.compare import Snapshot, blind_spots, compare
from modinspect.compare.snapshot import Tensor, Tie


def snapshot(shapes=(), ties=(), calls=None, source="module", mode="train", kinds=None):
    tensors = {
        name: Tensor(
            kind=(kinds or {}).get(name, "parameter"), shape=shape, dtype="float32", trainable=None
        )
        for name, shape in dict(shapes).items()
    }
    return Snapshot(
        source=source,
        mode=mode,
        tensors=tensors,
        ties=None if ties is None else tuple(Tie(names=t, relation="object") for t in ties),
        calls=None if calls is None else tuple(calls),
    )


def linears(*fqns, width=4):
    return {
        f"{fqn}.{name}": shape
        for fqn in fqns
        for name, shape in (("weight", (width, 4)), ("bias", (width,)))
    }


def layers(template, count=12):
    return linears(*(template.format(n, part) for n in range(count) for part in "qkv"))


def kinds(before, after):
    return [change.kind for change in compare(before, after)]


def named(before, after):
    return [(change.kind, change.names) for change in compare(before, after)]


@pytest.mark.parametrize(
    ("renamed", "message"),
    [
        ("module.enc.{}.attn.{}", "enc.* → module.enc.* (72 tensors)"),
        ("backbone.{}.attn.{}", "enc.* → backbone.* (72 tensors)"),
        ("{}.attn.{}", "enc.* → * (72 tensors)"),
        ("enc.{}.self_attn.{}", "enc.0.attn.q.weight → enc.0.self_attn.q.weight, and 71 more"),
        ("enc.{}._orig_mod.attn.{}", "enc.0.attn.q.weight → enc.0._orig_mod.attn.q.weight, and"),
    ],
)
def test_a_changed_prefix_is_one_change(renamed, message):
    before, after = layers("enc.{}.attn.{}"), layers(renamed)
    (change,) = compare(snapshot(before), snapshot(sorted(after.items())))
    assert (change.kind, change.names) == ("renamed", (*before, *after))
    assert change.message.startswith(message)


@given(
    st.sets(st.lists(st.sampled_from(["a", "b", "0", "1"]), min_size=1, max_size=4).map(".".join)),
    st.sampled_from(["module.", "model.diffusion_model.", "_orig_mod."]),
)
def test_any_wrapped_model_is_one_rename(fqns, prefix):
    bare = linears(*sorted(fqns | {"head"}))
    wrapped = {prefix + name: shape for name, shape in sorted(bare.items(), reverse=True)}
    for before, after in ((bare, wrapped), (wrapped, bare)):
        (change,) = compare(snapshot(before), snapshot(after))
        pairs = zip(change.names[: len(bare)], change.names[len(bare) :], strict=True)
        assert {frozenset(pair) for pair in pairs} == {frozenset((n, prefix + n)) for n in bare}


def test_a_rename_hides_no_other_change():
    before = layers("enc.{}.{}", 2) | linears("head")
    after = layers("module.enc.{}.{}", 3) | linears("module.head", width=8)
    renamed, *others = named(snapshot(before), snapshot(after))
    assert renamed[0] == "renamed"
    assert others == [
        ("added", tuple(linears(*(f"module.enc.2.{part}" for part in "qkv")))),
        ("shape", ("module.head.weight",)),
        ("shape", ("module.head.bias",)),
    ]


def test_a_renamed_tie_and_its_calls_are_still_the_same():
    def model(prefix, calls):
        names = (f"{prefix}emb.weight", f"{prefix}head.weight")
        return snapshot(dict.fromkeys(names, (8, 4)), [names], calls)

    before = model("", ["", "emb", "act", "head"])
    calls = ["", "module", "module.emb", "module.act", "module.head"]
    assert kinds(before, model("module.", calls)) == ["renamed"]
    calls[2:4] = calls[3], calls[2]
    assert kinds(before, model("module.", calls)) == ["renamed", "call-order"]


@pytest.mark.parametrize("renamed", ["peft.enc.{}.{}.base_layer", "blocks.{}.{}_proj"])
def test_layers_of_one_shape_keep_their_partners_in_a_sorted_file(renamed):
    before, after = layers("enc.{}.{}"), layers(renamed)
    changes = compare(snapshot(before), snapshot(sorted(after.items())))
    halves = [(c.names[: len(c.names) // 2], c.names[len(c.names) // 2 :]) for c in changes]
    pairs = {pair for old, new in halves for pair in zip(old, new, strict=True)}
    assert pairs == set(zip(before, after, strict=True))
    assert len(changes) == 3


def test_renamed_attributes():
    before = {f"norm.{n}.{name}": (4,) for n in range(3) for name in ("gamma", "beta")}
    after = {f"norm.{n}.{name}": (4,) for n in range(3) for name in ("weight", "bias")}
    assert sorted(c.message.split(",")[0] for c in compare(snapshot(before), snapshot(after))) == [
        "norm.0.beta → norm.0.bias",
        "norm.0.gamma → norm.0.weight",
    ]


def test_one_shape_in_common_is_no_rename():
    norm = {"norm.weight": (4,), "norm.bias": (4,)}
    assert kinds(snapshot(linears("aux")), snapshot(norm)) == ["removed", "added"]


def test_an_ambiguous_rename_is_not_guessed():
    assert kinds(snapshot(linears("a")), snapshot(linears("b", "c"))) == [
        "removed",
        "added",
        "added",
    ]


def test_the_same_addition_in_every_layer_is_one_change():
    base = layers("enc.{}.{}")
    adapters = {f"enc.{n}.q.lora.weight": (2, 4) for n in range(12)}
    assert named(snapshot(base), snapshot(base | adapters)) == [("added", tuple(adapters))]


THREE = dict.fromkeys("abc", (4,))


def test_a_tie_that_loses_or_gains_one_name():
    whole, part = snapshot(THREE, [("a", "b", "c")]), snapshot(THREE, [("b", "a")])
    assert named(whole, part) == [("untied", ("a", "b", "c"))]
    assert named(part, whole) == [("tied", ("a", "b", "c"))]


def test_removing_a_tied_name_is_not_also_a_cut():
    after = snapshot({"a": (4,), "c": (4,)})
    assert named(snapshot(THREE, [("a", "b")]), after) == [("removed", ("b",))]


def test_a_format_without_ties_may_drop_an_alias_but_not_the_tensor():
    tied = snapshot(THREE, [("a", "b")])
    for stored, expected in (("abc", []), ("ac", []), ("bc", []), ("c", ["removed"] * 2)):
        file = snapshot(dict.fromkeys(stored, (4,)), ties=None, source="weights")
        assert kinds(tied, file) == expected
        assert "tie" in blind_spots(tied, file)[0]


def test_only_a_buffer_that_may_be_non_persistent_is_excused():
    buffers = {"rope.inv_freq": "buffer", "bn.running_mean": "buffer"}
    module = snapshot(dict.fromkeys(buffers, (4,)), kinds=buffers)
    assert named(module, snapshot(source="weights")) == [("removed", ("bn.running_mean",))]
    assert kinds(module, snapshot()) == ["removed", "removed"]


def test_constants_count_only_between_two_graphs_that_have_them():
    def graph(*names):
        kinds = dict.fromkeys(names, "constant")
        return snapshot({n: (len(n),) for n in names}, source="torchscript", kinds=kinds)

    assert kinds(graph("c0"), graph()) == []
    assert named(graph("c0"), graph("c0", "c1")) == [("added", ("c1",))]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("a b c d e", "a b c d e", []),
        ("a b c d e", "a d c b e", [(("b", "d"), "d is now called before b")]),
        ("a b c d", "b a d c", [(("a", "b"), "b is now"), (("c", "d"), "d is now")]),
        ("a a.x b b.x", "b b.x a a.x", [(("a", "b"), "b is now called before a")]),
        ("0.a 0.b 1.a 1.b", "0.b 0.a 1.b 1.a", [(("0.a", "0.b", "1.a", "1.b"), "2 such places")]),
        ("a b a", "a a b", [(("b", "a"), "a is now called before b")]),
        ("a b b.x", "a", [(("b",), "no longer called")]),
        ("a b", "a act b", [(("act",), "newly called")]),
        ("a b", "a a b", [(("a",), "called twice, was once")]),
    ],
)
def test_call_order(before, after, expected):
    changes = compare(snapshot(calls=before.split()), snapshot(calls=after.split()))
    assert [change.names for change in changes] == [names for names, _ in expected]
    for change, (_, words) in zip(changes, expected, strict=True):
        assert change.kind == "call-order"
        assert words in change.message


@given(*[st.lists(st.sampled_from(["a", "a.x", "b", "b.x", "c"]), max_size=8)] * 2)
def test_every_other_order_is_a_change(before, after):
    assert bool(compare(snapshot(calls=before), snapshot(calls=after))) == (before != after)


def test_a_new_layer_is_not_also_a_new_call():
    before = snapshot(linears("a"), calls=["", "a"])
    after = snapshot(linears("a", "block.fc"), calls=["", "a", "block", "block.fc", "block.act"])
    assert kinds(before, after) == ["added"]
    assert kinds(after, before) == ["removed"]


@pytest.mark.parametrize("unlike", [{"mode": "eval"}, {"source": "export"}])
def test_unlike_runs_are_compared_on_their_common_calls(unlike):
    before = snapshot(calls=["a", "aux", "b"])
    assert kinds(before, snapshot(calls=["a", "b"], **unlike)) == []
    assert kinds(before, snapshot(calls=["b", "a"], **unlike)) == ["call-order"]
