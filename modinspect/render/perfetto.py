"""Measured calls as Chrome trace events, for Perfetto or chrome://tracing."""

from collections.abc import Iterator
from typing import Any

import msgspec

from modinspect.render import Display
from modinspect.report.calls import Call
from modinspect.report.cost import Span
from modinspect.report.model import ModelReport, Report

_TRACKS = {"forward": 1, "backward": 2, "recompute": 3}


def render(report: Report, display: Display) -> str:
    events = [
        event | {"pid": pid}
        for pid, model in enumerate(report.models, start=1)
        for event in _events(model)
    ]
    return msgspec.json.encode({"traceEvents": events, "displayTimeUnit": "ms"}).decode() + "\n"


def _events(model: ModelReport) -> Iterator[dict[str, Any]]:
    spans = []
    for call in model.calls:
        if call.time:
            spans.append(
                _span(call, "recompute" if call.recompute else "forward", call.time.forward)
            )
            spans += [_span(call, "backward", span) for span in call.time.backward]
    yield {"ph": "M", "name": "process_name", "tid": 0, "args": {"name": model.target}}
    for track, tid in _TRACKS.items():
        if any(span["tid"] == tid for span in spans):
            yield {"ph": "M", "name": "thread_name", "tid": tid, "args": {"name": track}}
    # Viewers nest spans that start together in the order given, so the longer goes first.
    yield from sorted(spans, key=lambda span: (span["ts"], -span["dur"]))


def _span(call: Call, track: str, span: Span) -> dict[str, Any]:
    start, end = _microseconds(span.start), _microseconds(span.start + span.duration)
    return {
        "ph": "X",
        "name": call.fqn or call.type,
        "cat": track,
        "tid": _TRACKS[track],
        "ts": start,
        "dur": end - start,
        "args": {"fqn": call.fqn, "type": call.type, "call": call.id},
    }


def _microseconds(seconds: float) -> float:
    """In eighths, which add up exactly: a child must not end a rounding error after its parent."""
    return round(seconds * 8e6) / 8
