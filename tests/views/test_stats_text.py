"""`trace --stats` in a terminal, on models whose values are known."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import modinspect
from modinspect.render import Display, render
from modinspect.render.numbers import brief
from modinspect.render.trends import outliers
from tests.views.reports import cells, section


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(float(factor)))

    def forward(self, x):
        return x * self.weight


class Net(nn.Module):
    def __init__(self, factors):
        super().__init__()
        self.h = nn.ModuleList(map(Scale, factors))

    def forward(self, x):
        for layer in self.h:
            x = layer(x)
        return x


def shown(*factors, **display):
    report = modinspect.trace(Net(factors), torch.tensor([-1.0, 0, 0, 3]), stats=True)
    return render(report, "text", Display(width=80, names="short", **display))


def rows(text, title):
    return {name: rest for name, *rest in cells(text, title)}


def test_a_fold_shows_its_range_and_its_trend():
    least, most, mean, zeros, _, trend = rows(shown(*[2] * 8), "Outputs")["h.0 … h.7 ×8"]
    assert (least, most, mean, zeros) == ("-256", "768", "32", "50%")
    assert trend == "▁▂▃▄▅▆▇█ ×128"
    assert rows(shown(*[0.5] * 8), "Gradients")["h.7 … h.0 ×8"][-1] == "█▇▆▅▄▃▂▁ ÷128"


def test_an_outlier_gets_a_row_of_its_own():
    text = shown(1, 1, 1, 1, 40, 1, 1, 1)
    found = rows(text, "Outputs")
    assert list(found)[1:4] == ["h.0 … h.3 ×4", "h.4", "h.5 … h.7 ×3"]
    assert found["h.4"][-1] == "▲ ×40"
    norms = rows(text, "Gradient norms")
    assert list(norms) == ["h.{0-3,5-7}.weight", "h.4.weight"]
    assert norms["h.4.weight"][-1] == "▼ ÷40"
    assert "h.0 … h.7 ×8" in rows(text, "Forward")
    assert "h.0 … h.7 ×8" in rows(text, "Unique tensors")


def test_dead_values_stand_out_from_where_they_begin():
    text = shown(1, 1, 1, 0, 1, 1, 1)
    assert rows(text, "Outputs")["h.3 … h.6 ×4"][-1] == "dead"
    assert rows(text, "Gradients")["h.2 … h.0 ×3"][-1] == "dead"
    assert "The first output that is all zeros is that of h.3." in text
    assert rows(text, "Gradient norms")["h.{0-2,4-6}.weight"] == ["0", "dead"]
    assert "  zero\n" in text
    assert "\x1b[31mdead" in shown(0, color=True)


def test_values_that_are_not_finite_stand_out():
    text = shown(1, 1, 1, "nan", 1, 1)
    assert rows(text, "Outputs")["h.3 … h.5 ×3"][-1] == "12 NaN"
    assert "The first output that is not finite is that of h.3." in text
    assert "The first gradient that is not finite is that of h.2." in text


def test_a_transformer_fits_80_columns():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    report = modinspect.trace(nn.TransformerEncoder(layer, 12), torch.randn(2, 5, 16), stats=True)
    text = render(report, "text", Display(width=80))
    assert max(map(len, text.splitlines())) <= 80
    assert sum("×12" in line for line in section(text, "Outputs")) == 1


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ([1, 100, 1], {1: 100}),
        ([1, 1, 100], {2: 100}),
        ([100, 1, 1, 1], {0: 100}),
        ([1, 1, 100, 100, 100], {2: 100}),
        ([1, 10, 100, 1000, 10_000], {}),
        ([1, 10, 100, 10, 10_000, 100_000, 1e6], {3: 0.01}),
        ([1, 3, 1, 3], {}),
    ],
)
def test_a_jump_is_an_outlier_and_steady_growth_is_not(series, expected):
    assert outliers(series) == pytest.approx(expected)


@given(st.floats(-1e30, 1e30).filter(lambda x: abs(x) > 1e-30))
def test_a_brief_number_is_short_and_near(number):
    assert len(brief(number)) <= 6
    assert float(brief(number)) == pytest.approx(number, rel=0.34, abs=0)
