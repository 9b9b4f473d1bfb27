"""A series through the blocks of a model, in a few characters."""

from collections.abc import Sequence
from math import log
from statistics import fmean

from modinspect.render.numbers import factor
from modinspect.render.terminal.style import Paint

MOST_BARS = 8
_HEIGHTS = "▁▂▃▄▅▆▇█"
_LEAST_SPAN = log(2)  # from the lowest bar to the highest, so that mere noise looks flat


def jump_mark(size: float, paint: Paint) -> str:
    return paint(f"{'▲' if size > 1 else '▼'} {factor(size)}", "yellow")


def trend_bars(series: Sequence[float], most: int, paint: Paint) -> str:
    if len(series) < 2 or not all(series):
        return ""
    logs, bars = [log(number) for number in series], min(len(series), most)
    edges = [len(logs) * bar // bars for bar in range(bars + 1)]
    levels = [fmean(logs[edges[bar] : edges[bar + 1]]) for bar in range(bars)]
    span = max(max(levels) - min(levels), _LEAST_SPAN)
    drawn = "".join(_HEIGHTS[round((level - min(levels)) / span * 7)] for level in levels)
    return f"{paint(drawn, 'blue')} {factor(series[-1] / series[0])}"
