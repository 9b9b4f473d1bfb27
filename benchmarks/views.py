"""How drawing grows from 2,000 calls to 20,000: as text, as HTML, and in Chromium.

python -m benchmarks.views
"""

import shutil
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright
from torch import nn

import modinspect
from modinspect.render import Display, render

SIZES = (2_000, 20_000)


def unfoldable(calls):
    """Neighbouring layers differ in width, so that every call is drawn."""
    widths = [1 + i % 19 for i in range(calls)]
    layers = [nn.Linear(a, b) for a, b in pairwise(widths)]
    return modinspect.trace(nn.Sequential(*layers), torch.ones(2, 1))


def drawing(report, format):
    best = float("inf")
    for _ in range(3):
        start = time.process_time()
        render(report, format, Display())
        best = min(best, time.process_time() - start)
    return best


def browsing(browser, report):
    """The seconds that the page's main thread is busy for each action."""
    page = browser.new_page()
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy():
        page.evaluate("new Promise(requestAnimationFrame)")
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    def timed(action, *arguments):
        start = busy()
        action(*arguments)
        return busy() - start

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "report.html")
        file.write_text(render(report, "html", Display()), encoding="utf-8")
        page.goto(file.as_uri())
        return {
            "open the page": busy(),
            "select a call": timed(page.press, ".tree", "End"),
            "search": timed(page.fill, "input", "123"),
        }


def main():
    columns = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for report in map(unfoldable, SIZES):
            drawn = {f"write {format}": drawing(report, format) for format in ("text", "html")}
            columns.append(drawn | browsing(browser, report))
    print(f"{'CPU seconds':<16}{SIZES[0]:>8,}{SIZES[1]:>8,}   ratio")
    for name, small in columns[0].items():
        large = columns[1][name]
        print(f"{name:<16}{small:>8.3f}{large:>8.3f}{large / small:>8.1f}")


if __name__ == "__main__":
    main()
