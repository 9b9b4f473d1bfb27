"""The modules and tensors that a module's attributes hold, registered or not."""

import dataclasses
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from torch import Tensor, jit, nn

from modinspect.runtime import private
from modinspect.runtime.model.nested import items_of

DEEPEST = 4  # containers inside containers
# A recurrent layer keeps a second list of its weights, which it renews before it reads them.
_TORCHS_OWN = {*vars(nn.Module()), "_flat_weights"}


def attributes_of(module: Any) -> dict[str, Any]:
    """A module's attributes by name, without the script objects that Python cannot hold."""
    if not isinstance(module, jit.ScriptModule):
        return vars(module) if isinstance(module, nn.Module) else {}
    core, values = private.script_core(module), {}
    for name in private.script_attributes(module):
        with suppress(RuntimeError):
            values[name] = core.getattr(name)
    return values


def set_script_attributes(module: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        with suppress(RuntimeError, AttributeError):
            private.script_core(module).setattr(name, value)


def held_by(module: Any) -> Iterator[tuple[str, Tensor | nn.Module]]:
    """What a module holds outside torch's own tables, each with its path, such as `layers[0]`."""
    for name, value in attributes_of(module).items():
        if name not in _TORCHS_OWN:
            yield from held_in(value, name)


def held_in(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor | nn.Module]]:
    if isinstance(value, Tensor | nn.Module):
        yield path, value
    elif depth < DEEPEST:
        for step, inner in _members(value):
            yield from held_in(inner, path + step, depth + 1)


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict | set | deque):
        items = value.items() if isinstance(value, dict) else enumerate(items_of(value))
        for index, (key, inner) in enumerate(items):
            if not isinstance(inner, str | int | float):
                yield f"[{repr(key) if isinstance(key, str | int) else index}]", inner
    elif isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        yield from ((f".{name}", inner) for name, inner in getattr(value, "__dict__", {}).items())
