"""A graph as a Python file."""

import math
import re
from types import ModuleType
from typing import Any

from torch import fx

from modinspect.runtime.graphs.tags import fqn_of

_ASSIGNED = re.compile(r"    (\w+)(?: ?:[^=]*)? = ")
_FREEING = re.compile(r";  (\w+ = )+None$")


def source_of(module: fx.GraphModule) -> str:
    """fx's own code, with its imports, and a comment wherever the module changes."""
    code = module.graph.python_code("self")
    nodes = {node.name: node for node in module.graph.nodes}
    lines: list[str] = []
    place = None
    for line in code.src.strip().splitlines():
        assigned = _ASSIGNED.match(line)
        node = assigned and nodes.get(assigned[1])
        if node and node.op not in ("placeholder", "get_attr"):
            here = fqn_of(node), node.meta.get("phase")
            if here != place:
                place = here
                _comment_above_attributes(lines, _title(*here))
        lines.append(_FREEING.sub("", line))
    words = set(re.findall(r"(?<![.\w])\w+\b(?! =)", "\n".join(lines)))
    imports = sorted(_import(name, value) for name, value in code.globals.items() if name in words)
    imports.sort(key=lambda line: line.startswith("from"))
    return "\n".join([*imports, "", "", *lines, ""]).lstrip()


def _title(fqn: str | None, phase: str | None) -> str:
    name = "(unknown)" if fqn is None else repr(fqn)[1:-1] or "(root)"
    return f"    # {name}" + (", backward" if phase == "backward" else "")


def _comment_above_attributes(lines: list[str], comment: str) -> None:
    start = len(lines)
    while start and re.search(r" = (getattr\()*self\b", lines[start - 1]):
        start -= 1
    lines.insert(start, comment)


def _import(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"from math import {'nan' if math.isnan(value) else 'inf'}"
    home = "" if isinstance(value, ModuleType) else f"from {value.__module__} "
    alias = "" if name == value.__name__ else f" as {name}"
    return f"{home}import {value.__name__}{alias}"
