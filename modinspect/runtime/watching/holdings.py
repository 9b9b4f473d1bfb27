"""The weights that a script holds, and their copies, wherever it keeps them."""

from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from modinspect.facts.records import Digest, Held
from modinspect.names import join, names_an_average
from modinspect.runtime.model.storages import is_ordinary
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.digests import digest

_DEEPEST, _MOST_OBJECTS, _MOST_ITEMS = 4, 20_000, 64
_OPAQUE = (type, ModuleType, FunctionType, Optimizer, DataLoader, Dataset, str, int, float)


def holdings(called: list[nn.Module], optimized: set[int]) -> dict[str, Held]:
    """By the way to each from the script's variables. The `called` models go by their class."""
    trained = optimized or {id(p) for model in called for p in model.parameters()}
    holders = dict(_holders(called))
    shapes = (Counter(t.shape for t in h.values() if id(t) in trained) for h in holders.values())
    models = [each for each in shapes if each]
    found: dict[str, Held] = {}
    known: dict[object, Digest | None] = {}
    in_models: set[object] = set()

    def rank(way: str) -> tuple[bool, bool]:
        held = holders[way].values()
        return trained.isdisjoint(map(id, held)), nn.Parameter not in map(type, held)

    for way in sorted(holders, key=rank):
        held = holders[way]
        is_model = not trained.isdisjoint(map(id, held.values()))
        own = Counter(t.shape for t in held.values() if t.is_floating_point())
        share = max(((own & model).total() / model.total() for model in models), default=0)
        if not (is_model or share > 0.9 or (share and names_an_average(way))):
            continue
        for name, tensor in held.items():
            key = _memory_of(tensor)
            if key in in_models:
                continue
            if is_model or isinstance(tensor, nn.Parameter):
                in_models.add(key)  # a state dict that holds it too is no second copy
            role: Literal["trained", "frozen", "buffer", "other"] = "other"
            if is_model:
                role = "frozen" if isinstance(tensor, nn.Parameter) else "buffer"
            if key not in known:
                known[key] = digest(tensor)
            if summary := known[key]:
                found[join(way, name)] = Held("trained" if id(tensor) in trained else role, summary)
    return found


def _memory_of(tensor: Tensor) -> object:
    """A state dict holds other tensors on the same memory."""
    return (tensor.data_ptr(), tensor.shape) if is_ordinary(tensor) else id(tensor)


def _holders(called: list[nn.Module]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    named: list[tuple[str, Any]] = [(type(model).__name__, model) for model in called]
    named += [(name, value) for name, value in stack.variables() if name.isidentifier()]
    running = ((type(held).__name__, held) for held in stack.selves())
    named += [(name, held) for name, held in running if name.endswith("Trainer")]
    waiting = deque((name, value, 0) for name, value in named)
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        way, value, depth = waiting.popleft()
        kind = type(value)
        if id(value) in seen or issubclass(kind, (*_OPAQUE, Tensor)):
            continue
        members = _members(value)
        if issubclass(kind, nn.Module):
            if "_modules" in vars(value):
                seen.update(map(id, value.modules()))
                yield way, _stored(Tree(value))
        elif issubclass(kind, dict | list | tuple) and _are_tensors(members):
            # It is not marked as seen: under which name it is met first can differ between runs.
            yield way, {name: each for name, each in members if isinstance(each, Tensor)}
            continue
        seen.add(id(value))
        if depth < _DEEPEST:
            most = _MOST_ITEMS if issubclass(kind, dict | list | tuple) else None
            waiting += ((join(way, name), each, depth + 1) for name, each in members[:most])


def _members(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = enumerate(islice(dict.items(value), _MOST_OBJECTS))
        return [(key if type(key) is str else str(at), each) for at, (key, each) in items]
    if issubclass(kind, list | tuple):
        return [(str(at), each) for at, each in enumerate(islice(value, _MOST_OBJECTS))]
    own = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    skipped = ("_parameters", "_buffers", "_modules")
    return [(name, each) for name, each in own.items() if name not in skipped]


def _are_tensors(members: list[tuple[str, Any]]) -> bool:
    return 2 * sum(issubclass(type(each), Tensor) for _, each in members) > len(members)


def _stored(tree: Tree) -> dict[str, Tensor]:
    """What a state dict would hold. Asking for one runs hooks, and gathers shards."""
    saved = {name: tensor for name, _, tensor in tree.tensors() if name not in tree.unsaved}
    named = (tree.parameters() | saved).items()  # the parameters come first
    return {name: tensor for name, tensor in named if not nn.parameter.is_lazy(tensor)}
