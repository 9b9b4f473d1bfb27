"""Reports written out by hand, so that a test says exactly what a renderer is given."""

import math
import re

from msgspec.structs import replace

from modinspect.render import Display, render
from modinspect.report.calls import Call, Value
from modinspect.report.inventory import Entry, Inventory, View
from modinspect.report.model import ParamsReport, TraceReport
from modinspect.tensors.summary import summarize

ROW = (Value((2, 4), "float32"),)


def call(fqn, *children, type="Linear", **fields):
    defaults = {"recompute": False, "error": None, "inputs": ROW, "outputs": ROW}
    return {"fqn": fqn, "type": type} | defaults | fields, children


def block(fqn, **last):
    return call(fqn, call(f"{fqn}.up"), call(f"{fqn}.down", **last), type="Block")


def entry(name, shape=(4, 4), storage=None, **fields):
    strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    view = View(storage or name, 0, strides, 4)
    defaults = {"kind": "parameter", "dtype": "float32", "identity": storage or name}
    return Entry(name=name, shape=shape, view=view, **defaults | fields)


def stored(entries, **fields):
    inventory = Inventory(format="module", entries=tuple(entries))
    return replace(summarize("model.pt", inventory, subtrees=True), **fields)


def traced(*children, entries=(), root=None, **fields):
    """A `Mod` that makes these calls, and a backward pass that mirrors them."""
    calls, pending = [], [(call("", *children, type="Mod", **root or {}), None)]
    while pending:
        (facts, inside), parent = pending.pop()
        calls.append(Call(id=len(calls), parent=parent, **facts))
        pending += [(child, len(calls) - 1) for child in reversed(inside)]
    backward = tuple(reversed(range(len(calls))))
    return stored(entries, **{"calls": tuple(calls), "backward": backward} | fields)


def trace_text(model, **display):
    return render(TraceReport(models=(model,)), "text", Display(**display))


def params_text(model, format="text", **display):
    return render(ParamsReport(models=(model,)), format, Display(**display))


def section(text, title):
    """The lines under a heading."""
    (found,) = (part for part in text.split("\n\n") if part.startswith(title))
    return found.splitlines()[1:]


def cells(text, title):
    """The rows under a heading, without the tree's lines, split into their columns."""
    return [re.split(" {2,}", line.lstrip("│├└ ")) for line in section(text, title)]


def names(text, title):
    return [row[0] for row in cells(text, title)]
