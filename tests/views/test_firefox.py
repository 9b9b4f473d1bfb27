"""The page in a second browser, by itself and inside a notebook's frame."""

import shutil

import pytest
import torch
from torch import nn

import modinspect
from modinspect.render import Display, render
from tests.views.conftest import give_up
from tests.views.firefox import firefox

pytestmark = pytest.mark.browser

ENTER = "\ue007"


@pytest.fixture(scope="module")
def send(tmp_path_factory):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    if program is None:
        give_up("no `firefox-esr` on PATH: install Firefox to test the HTML report in it")
    with firefox(program, tmp_path_factory.mktemp("profile")) as send:
        yield send


@pytest.mark.parametrize("in_a_notebook", [False, True])
def test_the_page_is_drawn_and_answers_keys_and_clicks(send, tmp_path, in_a_notebook):
    def find(selector):
        (element,) = send("FindElement", using="css selector", value=selector).values()
        return element

    def of_all(selector, expression="e.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
        return send("ExecuteScript", script=script, args=[selector])

    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)), nn.Tanh())
    report = modinspect.trace(model, torch.randn(8, 4), cost=True, stats=True)
    page = report._repr_html_() if in_a_notebook else render(report, "html", Display())
    file = tmp_path / "page.html"
    file.write_text("<meta charset=utf-8>" * in_a_notebook + page, encoding="utf-8")
    send("Navigate", url=file.as_uri())
    if in_a_notebook:
        send("SwitchToFrame", id=0)

    send("ElementClick", id=find(".expand"))
    assert of_all(".row .name") == ["Sequential", *"01234"]
    whole, *layers = of_all(".box", "e.getBoundingClientRect().width")
    assert layers == pytest.approx([whole / 4] * 4, abs=1)
    assert min(of_all(".plot .ordinary", "e.getBBox().width")) > 100
    send("ElementSendKeys", id=find("input"), text="tanh" + ENTER)
    assert of_all(".details h3") == ["Sequential.4"]
    assert of_all("[aria-selected=true] .name") == ["4"]
