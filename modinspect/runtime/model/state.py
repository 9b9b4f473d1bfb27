"""A state dict with each tensor once."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from modinspect.runtime.model.tree import Tree, is_cpp


def unique_state_dict(module: nn.Module, keep_vars: bool = False) -> dict[str, Any]:
    """The state dict with each tensor once, under its first name."""
    state, unique = _state_with_variables(module), OrderedDict[str, Any]()
    vars(unique).update(getattr(state, "__dict__", {}))  # the layers' versions, for loading
    seen = set()
    # Detaching makes a new object each time, so identity is compared before it.
    for name, value in state.items():
        if not isinstance(value, Tensor):
            unique[name] = value
        elif id(value) not in seen:
            seen.add(id(value))
            unique[name] = value if keep_vars or nn.parameter.is_lazy(value) else value.detach()
    return unique


def _state_with_variables(module: nn.Module) -> dict[str, Any]:
    tree = Tree(module)
    if not tree.cycles and not any(map(is_cpp, tree.modules)):
        return module.state_dict(keep_vars=True)
    # torch's own state_dict fails on both.
    return {name: tensor for name, _, tensor in tree.tensors() if name not in tree.unsaved}
