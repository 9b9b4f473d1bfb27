"""The names under which a graph holds the model's tensors, and those that it had to lift."""

import itertools
import keyword
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx, nn

from modinspect.runtime.model.tree import Tree
from modinspect.runtime.private import own_parameters

# fx pastes names into source code as they are.
_UNSAFE = re.compile(r'["\\\x00-\x1f]')


class Attributes:
    """Fills a GraphModule with the model's own tensors. The model itself gains nothing."""

    def __init__(self, module: fx.GraphModule, tree: Tree) -> None:
        self._module = module
        self._tree = tree
        self._reserved = set(dir(module))
        self._numbers: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self._names: dict[int, str] = {}
        self.owners: dict[str, str] = {}  # target -> the fqn that registers it
        self.renamed: dict[str, str] = {}
        self.lifted: dict[str, Any] = {}

        for name, kind, tensor in tree.tensors():
            target = self._spellable(name)
            self._place(target, tensor, kind == "parameter", name not in tree.unsaved)
            self.owners[target] = name.rpartition(".")[0]

    def target(self, value: Any, stem: str = "_tensor_constant") -> str:
        """Lift the value if it is new. `stem` is for what is no Parameter, such as a branch."""
        if id(value) not in self._names:
            stem = "_param_constant" if isinstance(value, nn.Parameter) else stem
            names = (f"{stem}{number}" for number in self._numbers[stem])
            holders = self._module, self._tree.modules[0]
            target = next(n for n in names if not any(hasattr(each, n) for each in holders))
            self._place(target, value, isinstance(value, nn.Parameter), False)
            self.lifted[target] = value
        return self._names[id(value)]

    def _place(self, target: str, value: Any, parameter: bool, persistent: bool) -> None:
        self._names.setdefault(id(value), target)
        *path, name = target.split(".")
        holder: nn.Module = self._module
        for part in path:
            if not hasattr(holder, part):
                holder.add_module(part, nn.Module())
            holder = getattr(holder, part)
        if parameter:
            # Not register_parameter: TorchScript's parameters are plain tensors.
            own_parameters(holder)[name] = value
        elif isinstance(value, Tensor):
            holder.register_buffer(name, value, persistent)
        else:
            setattr(holder, name, value)

    def _spellable(self, name: str) -> str:
        """A GraphModule has attributes of its own, such as `graph` and `code`."""
        parts = [_UNSAFE.sub("_", part) + "_" * keyword.iskeyword(part) for part in name.split(".")]
        if parts[0] in self._reserved:
            parts[0] += "_"
        if (target := ".".join(parts)) != name:
            self.renamed[name] = target
        return target
