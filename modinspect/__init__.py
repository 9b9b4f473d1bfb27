"""The call tree, shared parameters and faults of a PyTorch model.

The names in `__all__` are the public API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from modinspect import report as _report

if TYPE_CHECKING:
    from modinspect.api import assert_clean, assert_same, diff, graph, lint, params, trace, watch
    from modinspect.errors import InspectError
    from modinspect.runtime.graphs.watch import watch_graph
    from modinspect.runtime.model.state import unique_state_dict
    from modinspect.runtime.recording.tracker import ModuleTracker

__all__ = [
    "InspectError",
    "ModuleTracker",
    "assert_clean",
    "assert_same",
    "diff",
    "graph",
    "lint",
    "params",
    "trace",
    "unique_state_dict",
    "watch",
    "watch_graph",
]

# Imported on first use, so that reading a file never pays for torch.
_HOMES = {
    "InspectError": "errors",
    "ModuleTracker": "runtime.recording.tracker",
    "unique_state_dict": "runtime.model.state",
    "watch_graph": "runtime.graphs.watch",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__


def _print(report: Any, format: str, **display: Any) -> str:
    from modinspect.render import Display, render

    return render(report, format, Display(**display))


# Here, because Python runs this file before any report exists, even an unpickled one.
_report.printer = _print
