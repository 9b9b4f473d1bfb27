import pytest
from msgspec.structs import replace

from modinspect.report.changes import Change, DiffReport, Movement
from modinspect.report.cost import Flops, Operator
from modinspect.report.findings import Finding, Skipped
from modinspect.report.model import LintReport, ModelReport, ParamsReport, TraceReport
from modinspect.report.tensors import ModuleInfo
from tests.views.reports import block, call, entry, stored, traced

pytestmark = pytest.mark.browser

EVIL = "</script><img src=x onerror=alert(1)><!--"


def costing(flops, own=None):
    return {"flops": Flops(flops, None), "self_flops": Flops(flops if own is None else own, None)}


def language_model(**fields):
    mm = Operator(
        name="mm", phase="forward", inputs=((2, 4),), outputs=((2, 8),), parameters=("head.weight",)
    )
    return traced(
        call("emb", type="Embedding", **costing(0)),
        *(block(f"h.{i}") for i in range(4)),
        call("head", ops=(mm,), **costing(300)),
        root=costing(400, 100),
        entries=[
            entry("emb.weight", (8, 4)),
            *(entry(f"h.{i}.{part}.weight") for i in range(4) for part in ("up", "down")),
            entry("aux.weight", (2,)),
            entry("head.weight", (8, 4), "emb.weight"),
        ],
        modules=(
            ModuleInfo(fqn="", type="Mod"),
            ModuleInfo(fqn="head", type="Linear", file="model.py", line=12),
        ),
        uncalled=("aux",),
        **fields,
    )


def finding(*subjects, text="why"):
    return Finding(
        rule="unused-parameter", severity="error", subjects=subjects, message=text, fix=text
    )


@pytest.fixture
def page(visit):
    return visit(TraceReport(models=(language_model(),)))


def rows(page, which=""):
    return page.locator(f".row{which} .name").all_text_contents()


def selected(page):
    return page.inner_text(".details h3")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def test_the_headline(page):
    assert page.locator(".figures .value").all_text_contents() == [
        "162",
        "32",
        "648 B",
        "15",
        "400",
    ]


def test_folding_collapsing_and_the_backward_tree(page):
    assert rows(page) == ["Mod", "emb", "h.0", "up", "down", "head"]
    page.get_by_text("×4", exact=True).click()
    assert rows(page)[2:-1] == ["h.0", "up", "down", "h.1", "h.2", "h.3"]
    page.locator(".row", has_text="h.2").locator(".twisty").click()
    assert rows(page)[5:-1] == ["h.1", "h.2", "up", "down", "h.3"]
    press(page, "Collapse")
    assert rows(page) == ["Mod", "emb", "h.0", "head"]
    press(page, "Backward")
    assert rows(page)[:5] == ["Mod", "head", "h.3", "down", "up"]


def test_calls_in_turn_fold_and_unfold_in_order(visit):
    page = visit(TraceReport(models=(traced(*[call("cell"), call("out")] * 4),)))
    assert rows(page) == ["Mod", "cell", "out"]
    page.get_by_text("×4 in turn").last.click()
    assert rows(page) == ["Mod", *["cell", "out"] * 4]


def test_search_looks_inside_folds_and_filters_the_tables(page):
    page.keyboard.press("/")
    page.keyboard.type("H.2.UP")
    assert rows(page) == ["Mod", "h.2", "h.2.up"]
    assert page.get_by_label("Unique tensors").locator(".link").all_text_contents() == [
        "h.2.up.weight"
    ]
    page.keyboard.press("Enter")
    assert selected(page) == "Mod.h.2.up"
    page.fill("input", "no such name")
    assert page.inner_text(".tree") == "Nothing matches."
    page.fill("input", "")
    assert {"emb", "head"} < set(rows(page))


def test_a_selected_call_shows_shapes_tensors_operators_and_source(page):
    page.locator(".row", has_text="head").click()
    details = page.inner_text(".details")
    for fact in ("Mod.head", "2×4", "8×4 float32", "2×4 → 2×8", "reads head.weight", "model.py:12"):
        assert fact in details


def test_a_shared_tensor_lights_up_every_owner(page):
    page.get_by_label("Shared tensors").get_by_text("head.weight").click()
    assert rows(page, ".lit") == ["emb", "head"]
    assert page.locator(".box.lit").count() == 2
    press(page, "Backward")
    assert rows(page, ".lit") == ["head", "emb"]


def test_the_chart_is_to_scale_and_selects_and_zooms(page):
    def share(name):
        box = page.locator(f".box[title^='Mod.{name} ']").bounding_box()
        return box["width"] / page.locator(".icicle").bounding_box()["width"]

    page.locator(".box[title^='Mod.h.2 ']").click()
    assert rows(page, "[aria-selected=true]") == ["h.2"]
    press(page, "Zoom to selection")
    assert share("h.2.up") == pytest.approx(0.5, abs=0.01)
    press(page, "FLOPs")
    assert share("head") == pytest.approx(0.75, abs=0.01)


def test_the_tree_works_by_keyboard(page):
    page.focus(".tree")
    for key in ["ArrowDown"] * 2 + ["ArrowRight"]:
        page.keyboard.press(key)
    assert selected(page) == "Mod.h.0.up"
    for key in ("ArrowLeft", "ArrowLeft", "f", "ArrowDown"):
        page.keyboard.press(key)
    assert selected(page) == "Mod.h.1"
    active = page.get_attribute(".tree", "aria-activedescendant")
    assert rows(page, f"#{active}") == ["h.1"]


def test_tables_sort_by_value(visit):
    entries = [entry("h.10", (300,)), entry("h.9", (2,)), entry("a", (9,))]
    page = visit(ParamsReport(models=(stored(entries),)))
    orders = []
    for column in ("Bytes", "Bytes", "Name"):
        press(page, column)
        orders.append(page.locator("td .link").all_text_contents())
    assert orders == [["h.10", "a", "h.9"], ["h.9", "a", "h.10"], ["a", "h.9", "h.10"]]


def test_light_and_dark(page):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    press(page, "Light / dark")
    assert background() == light


def test_a_finding_links_to_its_place_whether_or_not_it_ran(visit):
    model = language_model(findings=(finding("h.3.down.weight", "aux.weight"),))
    page = visit(LintReport(models=(model,)))
    assert "1 error" in page.inner_text(".figures")
    for subject, place in (("h.3.down.weight", "down"), ("aux.weight", "aux")):
        page.locator(".finding").get_by_text(subject).click()
        assert rows(page, "[aria-selected=true]") == [place]
        assert selected(page) == "Mod." + subject.removesuffix(".weight")


def test_a_fold_does_not_hide_a_finding(visit):
    page = visit(LintReport(models=(language_model(findings=(finding("h.2.up.weight"),)),)))
    for tree in ("Forward", "Modules"):
        press(page, tree)
        assert rows(page, ":has(.tag.error)") == ["up"]


def test_a_model_that_could_not_be_checked_does_not_look_clean(visit):
    broken = ModelReport(target="broken.pt", error="not a model")
    skipped = ModelReport(target="code.py:net", skipped=(Skipped("batch-mixing", "static"),))
    page = visit(LintReport(models=(broken, skipped, language_model())))
    text = " ".join(page.locator("article").all_inner_texts())
    assert "not a model" in text
    assert "1 not checked" in text
    assert text.count("clean") == 1


def test_the_failing_call_is_selected(visit):
    model = traced(
        call("ok"), call("bad", error="ValueError: no"), root={"error": "ValueError: no"}
    )
    page = visit(TraceReport(models=(replace(model, backward=()),)))
    assert selected(page) == "Mod.bad"
    assert "ValueError: no" in page.inner_text(".details")


def test_names_are_text(visit):
    model = traced(
        call(EVIL, type=EVIL),
        call("__proto__"),
        entries=[entry(f"{EVIL}.w")],
        findings=(finding(EVIL, text=EVIL),),
        notes=(EVIL,),
        target=EVIL,
    )
    page = visit(LintReport(models=(model,)))
    page.locator(".finding .link").click()
    assert rows(page) == ["Mod", EVIL, "__proto__"]
    assert (page.inner_text("h1"), selected(page)) == (EVIL, f"Mod.{EVIL}")
    assert page.locator("img").count() == 0


def test_a_diff(visit):
    untied = Change(kind="untied", names=(EVIL, "head.weight"), message="no longer one tensor")
    movement = Movement(changed=3, elements=4, max_abs=0.5, relative=0.123456)
    moved = Change(kind="values", names=("w",), message="", movement=movement)
    page = visit(DiffReport(before="a.pt", after="b.pt", changes=(untied, moved), unchanged=("b",)))
    assert page.locator("td").all_inner_texts() == [
        *("untied", f"{EVIL}\nhead.weight", "no longer one tensor"),
        *("w", "3 of 4", "0.5", "0.1235"),
        "b",
    ]


def test_a_notebook_shows_the_page_in_a_sandbox(visit):
    page = visit("<meta charset=utf-8>" + TraceReport(models=(traced(call(EVIL)),))._repr_html_())
    assert page.get_attribute("iframe", "sandbox") == "allow-scripts"
    assert rows(page.frames[1]) == ["Mod", EVIL]


def test_twenty_thousand_calls_make_few_elements(visit):
    leaves = [call(f"n.{i}", type=f"T{i}", **costing(1)) for i in range(20_000)]
    page = visit(TraceReport(models=(traced(*leaves, root=costing(20_000)),)))
    page.focus(".tree")
    page.keyboard.press("End")
    assert rows(page)[-1] == "n.19999"
    assert page.locator("*").count() < 3000
    page.fill("input", "n.12345")
    assert rows(page) == ["Mod", "n.12345"]


def test_deep_nesting(visit):
    nested = call("bottom")
    for _ in range(3000):
        nested = call("again", nested)
    page = visit(TraceReport(models=(traced(nested),)))
    page.fill("input", "bottom")
    page.keyboard.press("Enter")
    assert page.get_attribute("[aria-selected=true]", "aria-level") == "3002"
