"""Where a node came from, kept in its `meta` so that copies have it too."""

from typing import Any

from torch import fx

from modinspect.report.cost import Phase
from modinspect.runtime.recording.recorder import Frame

_KEYS = ("fqn", "phase", "nn_module_stack")


def tags(frame: Frame | None, phase: Phase) -> dict[str, Any]:
    """`nn_module_stack` is torch's own form, which its passes read and `fx.Transformer` keeps."""
    calls = reversed(frame.lineage()) if frame else ()
    stack = {f"{call.fqn}@{call.id}": (call.fqn, call.type) for call in calls}
    return {"fqn": frame.fqn if frame else "", "phase": phase, "nn_module_stack": stack}


def tags_of(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in _KEYS if key in node.meta}


def fqn_of(node: fx.Node) -> str | None:
    """The module that a node came from, also in graphs of `symbolic_trace` or `torch.export`."""
    if "fqn" in node.meta:
        return node.meta["fqn"]  # type: ignore[no-any-return]
    if stack := node.meta.get("nn_module_stack"):
        return str(next(reversed(stack.values()))[0])
    if node.op == "call_module":
        return str(node.target)
    if node.op == "get_attr":
        return str(node.target).rpartition(".")[0]
    return "" if node.op in ("placeholder", "output") else None
