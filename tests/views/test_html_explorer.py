"""The numbers, the selection and the layout of a model's page."""

import pytest
import torch
from msgspec.structs import replace
from torch import nn

import modinspect
from modinspect.render.measures import spelled
from modinspect.render.numbers import share
from modinspect.report.cost import Span, Timing
from modinspect.report.model import ParamsReport, TraceReport
from modinspect.report.tensors import ModuleInfo, Section
from modinspect.text import size_text
from tests.views.reports import call, entry, stored, traced
from tests.views.test_html import costing, language_model, press, rows, selected
from tests.views.test_summary import timed, timed_blocks

pytestmark = pytest.mark.browser


def shown(visit, *calls, **fields):
    return visit(TraceReport(models=(traced(*calls, **fields),)))


def amounts(page, part=".amount"):
    return dict(zip(rows(page), page.locator(f".row {part}").all_text_contents(), strict=True))


@pytest.fixture
def blocks(visit):
    """Four blocks, each of which spends 70 FLOPs itself and 20 in its layer."""
    layers = (
        call(f"h.{i}", call(f"h.{i}.fc", **costing(20)), type="Attention", **costing(90, 70))
        for i in range(4)
    )
    entries = [entry(f"h.{i}.fc.weight") for i in range(4)]
    page = shown(visit, *layers, root=costing(360, 0), entries=entries)
    press(page, "FLOPs")
    return page


def test_the_legend_counts_what_each_call_spends_itself(blocks):
    assert blocks.locator(".legend > span").all_inner_texts() == ["Attention 280", "Linear 80"]
    assert blocks.locator(".box.colour0[title^='(itself)']").count() == 4
    assert "77.8%" in blocks.get_by_label("By type").inner_text()


def test_a_folded_row_adds_up_its_blocks(blocks):
    assert amounts(blocks) == {"Mod": "360", "h.0": "360", "fc": "80"}
    assert amounts(blocks, ".each") == {"Mod": "", "h.0": "90 each", "fc": "20 each"}


def test_the_script_spells_amounts_as_the_terminal_does(blocks):
    amounts = [0, 7, 999, 1000, 1015, 9_994, 9_996, 99_960, 999_499, 999_600, 4e12, 7e21]
    for unit, scale in (("parameters", 1), ("FLOPs", 1), ("bytes", 1), ("time", 1e-6)):
        given = [amount * scale for amount in amounts[: -1 if unit == "time" else None]]
        found = blocks.evaluate("([unit, all]) => all.map((n) => SPELL[unit](n))", [unit, given])
        assert found == [spelled(amount, unit) for amount in given]
    found = blocks.evaluate("[0, 1, 5000].map((part) => percent(part, 6000))")
    assert found == [share(part, 6000) for part in (0, 1, 5000)]


def test_a_container_costs_what_it_holds(blocks):
    press(blocks, "Modules")
    assert amounts(blocks)["h"] == "360"


def test_a_module_that_runs_often_has_its_parameters_once(visit):
    page = shown(visit, *[call("cell")] * 5, entries=[entry("cell.weight")])
    assert amounts(page) == {"Mod": "16", "cell": "16"}


def test_expand_all_unfolds(blocks):
    press(blocks, "Expand all")
    assert rows(blocks) == ["Mod", *(name for i in range(4) for name in (f"h.{i}", "fc"))]


def test_a_recomputation_is_backward_time(visit):
    def timed(seconds, *backward):
        return {"time": Timing(Span(0, seconds), tuple(Span(0, each) for each in backward))}

    again = call("fc", recompute=True, **timed(0.002))
    page = shown(visit, call("fc", **timed(0.003, 0.004)), again, root=timed(0.003, 0.008))
    for metric, legend in (
        ("Time", ["Linear 3.00 ms"]),
        ("Backward time", ["Linear 6.00 ms", "Mod 2.00 ms"]),
    ):
        press(page, metric)
        assert page.locator(".legend > span").all_inner_texts() == legend


def test_the_selected_call_is_never_swapped_for_another_of_its_module(visit):
    calls = (call("fc", **costing(1)), call("act", type="ReLU"), call("fc", **costing(3)))
    page = shown(
        visit, *calls, root=costing(4, 0), entries=[entry("fc.weight")], backward=(0, 2, 1)
    )
    page.locator(".row", has_text="fc").last.click()
    page.click(".box[title^='Mod.fc']")
    for tree in ("Modules", "Forward", "Backward"):
        press(page, tree)
    assert "call 2 of 2" in page.inner_text(".details").lower()
    assert page.inner_text(".notice") == "This call of Mod.fc has no backward."
    assert rows(page, "[aria-selected=true]") == []
    press(page, "FLOPs")
    page.locator(".box[title^='Mod.fc']").first.click()
    assert "call 1 of 2" in page.inner_text(".details").lower()


def test_clearing_a_search_keeps_what_was_found(visit):
    page = visit(TraceReport(models=(language_model(),)))
    page.fill("input", "h.2.down")
    for _ in "h.2.down":
        page.keyboard.press("Backspace")
    assert selected(page) == "Mod.h.2.down"
    assert rows(page, "[aria-selected=true]") == ["down"]


@pytest.mark.parametrize("typed", ["linear", "Mod.head", "mod.head.weight"])
def test_tensors_are_found_by_class_and_by_full_name(visit, typed):
    modules = (ModuleInfo(fqn="", type="Mod"), ModuleInfo(fqn="head", type="Linear"))
    entries = [entry("emb.weight"), entry("head.weight")]
    page = shown(visit, call("head"), entries=entries, modules=modules)
    page.fill("input", typed)
    table = page.get_by_label("Unique tensors")
    assert table.locator(".link").all_inner_texts() == ["head.weight"]
    assert "1 of 2 match" in table.inner_text()


@pytest.mark.parametrize("width", [360, 1280])
def test_a_long_name_pushes_nothing_off_the_screen(visit, width):
    long = "very_" * 60
    model = traced(call(long, type=long), call("fc"), entries=[entry(f"{long}.w")], target=long)
    page = visit(TraceReport(models=(model, model)))
    page.set_viewport_size({"width": width, "height": 800})
    edges = page.locator(".amount, .meter, .fact, nav button, .legend span, td .link").evaluate_all(
        "all => all.map(e => e.getBoundingClientRect().right)"
    )
    assert max(edges) <= width
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_charts_text_can_be_read(visit, scheme):
    leaves = [call(f"n{i}", type=f"T{i}", **costing(1)) for i in range(7)]
    page = shown(visit, *leaves, root=costing(7, 0))
    page.emulate_media(color_scheme=scheme)
    styles = page.locator(".box span").evaluate_all(
        """all => all.map(e => [getComputedStyle(e).opacity, ...[
            getComputedStyle(e).color, getComputedStyle(e.parentNode).backgroundColor,
        ].map(colour => colour.match(/\\d+/g).map(n => n / 255))])"""
    )
    assert len(styles) == 16
    for opacity, *colours in styles:
        dark, light = sorted(
            sum(
                w * ((c + 0.055) / 1.055) ** 2.4
                for w, c in zip((0.2126, 0.7152, 0.0722), rgb, strict=True)
            )
            for rgb in colours
        )
        assert opacity == "1"
        assert (light + 0.05) / (dark + 0.05) >= 4.5


def test_joiners_are_spelled_out_only_where_they_hide(visit):
    kept = ["می\u200cخواهم", "👩\u200d🔬"]  # noqa: RUF001
    page = shown(visit, *map(call, [*kept, "f\u200dc"]), target=kept[0])
    assert rows(page)[1:] == [*kept, r"f\u{200d}c"]
    assert page.inner_text("h1") == kept[0]


def test_sections_come_before_the_tensors(visit):
    sections = (Section(key="model", tensors=1, numel=16, bytes=64),)
    page = visit(ParamsReport(models=(replace(stored([entry("w")]), sections=sections),)))
    assert page.locator("h2").all_inner_texts()[0] == "Sections"


def test_the_peak_and_the_largest_batch_are_in_the_headline(visit):
    report = modinspect.trace(nn.Linear(64, 64), torch.ones(2, 64), fit="1MB")
    page = visit(report)
    *_, peak, batch = page.locator(".figures .value").all_inner_texts()
    assert (peak, batch) == (size_text(report.cost.peak), f"{report.cost.largest_batch:,}")
    assert "Adam state" in page.get_by_label("Training step: memory").inner_text()


def test_values_are_plotted_against_depth(visit):
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(4)))
    for layer, weight in zip(model, (10, 10, 10, 0), strict=True):
        nn.init.constant_(layer.weight, weight)
    page = visit(modinspect.trace(model, torch.ones(1, 1), stats=True))
    activations, gradients = page.locator(".plot").all()
    page.wait_for_selector(".plot .ordinary", state="attached")

    def dots(plot, kind):
        path = plot.locator(f".dots.{kind}").get_attribute("d").replace("h0.01", "")
        return [tuple(map(float, dot.split())) for dot in path.split("M")[1:]]

    (_, low), (x, middle), (_, high) = dots(activations, "ordinary")
    assert low - middle == pytest.approx(middle - high, abs=0.2)
    assert low > high
    assert len(dots(gradients, "alarming")) == 3
    activations.locator("svg").click(position={"x": x, "y": middle})
    assert selected(page) == "Sequential.1"
    assert activations.locator(".readout").inner_text() == "100 · Sequential.1"
    assert "dead gradient" in page.inner_text(".details")


def test_a_fold_does_not_hide_a_dead_gradient(visit):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(7)))
    nn.init.zeros_(model[3].weight)
    page = visit(modinspect.trace(model, torch.ones(1, 64), stats=True))
    assert rows(page, ":has(.tag.error)") == ["0"]
    assert page.locator(".row", has_text="dead gradient").locator(".fold").inner_text() == "×3"


def test_overlapping_views_are_counted_once_by_type(visit):
    model, flat = nn.Sequential(nn.Linear(4, 4, bias=False), nn.RMSNorm(4)), torch.ones(18)
    model[0].weight, model[1].weight = nn.Parameter(flat[:16].view(4, 4)), nn.Parameter(flat[14:])
    page = visit(modinspect.trace(model, torch.ones(2, 4)))
    assert page.locator(".legend > span").all_inner_texts() == ["Linear 16", "RMSNorm 2"]
    assert page.locator(".share").all_inner_texts() == ["88.9%", "11.1%"]
    assert amounts(page) == {"Sequential": "18", "0": "16", "1": "2"}


def test_a_parent_keeps_its_own_parameters_beside_a_tie(visit):
    entries = [entry("own", (2,)), entry("a.weight"), entry("b.weight", storage="a.weight")]
    page = shown(visit, call("a"), call("b"), entries=entries)
    assert page.get_attribute(".box[title^='(itself)']", "title").endswith(" 2 · 11.1%")
    assert amounts(page, ".each") == {"Mod": "", "a": "", "b": "tied"}


@pytest.mark.parametrize("command", [modinspect.params, modinspect.trace])
def test_weights_that_are_not_finite_are_marked_and_never_folded_away(visit, command):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(40)))
    model[35].weight.data[0, 0] = torch.nan
    page = visit(command(model, stats=True))
    assert rows(page, ":has-text('NaN values')") == ["35"]
    first = page.get_by_label("Unique tensors").locator("td").first
    assert first.text_content() == "35.weightNaN values"


def test_a_slow_block_is_not_folded_away(visit):
    page = visit(TraceReport(models=(timed_blocks(timed(0.04), timed(0.001)),)))
    assert [name for name in rows(page) if name.startswith("h.")] == ["h.0", "h.3", "h.4"]


def test_switching_trees_keeps_the_search(visit):
    page = visit(TraceReport(models=(language_model(),)))
    page.locator(".row", has_text="emb").click()
    page.fill("input", "h.2.up")
    for tree in ("Backward", "Modules", "Forward"):
        press(page, tree)
        assert (page.input_value("input"), rows(page)[-1]) == ("h.2.up", "h.2.up")


def test_no_column_is_cut_on_a_phone(visit):
    page = visit(modinspect.params(nn.Sequential(nn.Linear(300, 300)), stats=True))
    page.set_viewport_size({"width": 360, "height": 800})
    edges = page.locator("td, th").evaluate_all(
        "all => all.map(e => e.getBoundingClientRect().right)"
    )
    assert 100 < max(edges) <= 360
