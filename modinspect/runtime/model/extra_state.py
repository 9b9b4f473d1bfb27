"""What a live model's modules save through `get_extra_state`, in the form that a file's takes."""

import pickle
from typing import Any

from torch import Tensor, nn

from modinspect.names import join
from modinspect.report.inventory import Entry, Extras, Opaque
from modinspect.runtime.model.equality import as_array
from modinspect.runtime.model.tree import Tree


def extra_state_holders(tree: Tree) -> dict[str, nn.Module]:
    """By their key in the state dict."""
    plain = nn.Module.get_extra_state
    return {
        join(fqn, "_extra_state"): module
        for fqn, module in tree.named
        if getattr(type(module), "get_extra_state", plain) is not plain
    }


def live_extras(tree: Tree) -> Extras:
    holders = extra_state_holders(tree)
    return Extras(values={key: _plain(m.get_extra_state()) for key, m in holders.items()})


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        array, shape = as_array(value.flatten()), tuple(value.shape)
        return Entry(name="", kind="unknown", shape=shape, dtype=None, read=lambda: iter([array]))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bool | int | float | str | bytes | None):
        return value
    return Opaque(type(value).__name__, digest=lambda: pickle.dumps(value))
