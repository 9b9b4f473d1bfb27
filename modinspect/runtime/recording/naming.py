"""The name of each module that gets called, registered or not."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from msgspec import Struct
from torch import nn

from modinspect.names import join
from modinspect.runtime import private
from modinspect.runtime.model.attributes import held_by
from modinspect.runtime.model.tree import Tree, own_tensors, type_name


class Name(Struct, gc=False):
    module: "weakref.ref[nn.Module]"
    fqn: str | None  # None for a module that is no call of its own
    type: str
    root: str
    arguments: int = -1  # how many its forward takes; with that many, a call has no keywords


class Names:
    """Holds modules weakly, by identity."""

    def __init__(self) -> None:
        self.by_id: dict[int, Name] = {}
        self._searched_everywhere = False

    def add(self, tree: Tree, root: str, *, rename: bool = True) -> None:
        for module in tree.modules:
            if isinstance(module, nn.Module) and (rename or self.get(module) is None):
                key, own_forward = id(module), "forward" in vars(module)
                self.by_id[key] = Name(
                    weakref.ref(module),
                    tree.names[key][0],
                    type_name(module),
                    root,
                    -1 if own_forward else _arguments_of(type(module)),
                )
        self.hide([*tree.wrappers, *tree.graph_parts])

    def hide(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            self.by_id[id(module)] = Name(weakref.ref(module), None, "", "")

    def get(self, module: nn.Module) -> Name | None:
        name = self.by_id.get(id(module))
        return name if name is not None and name.module() is module else None

    def find(self, module: nn.Module, caller: Name | None) -> Name:
        """Name a module that was not in any tree so far."""
        if caller is None and private.is_compiled_backward(module):
            self.hide([module])
        elif caller is None:
            tree = Tree(module)
            self.add(tree, type_name(tree.modules[0]))
            self._searched_everywhere = False
        else:
            self._name_held_by(caller)
            if self.get(module) is None and not self._searched_everywhere:
                self._searched_everywhere = True
                for holder in list(self.by_id.values()):
                    self._name_held_by(holder)
            if self.get(module) is None:
                self._name_homeless(module, caller.root)
        return self.by_id[id(module)]

    def _name_held_by(self, holder: Name) -> None:
        module = holder.module()
        if module is not None and holder.fqn is not None:
            for path, held in held_modules(module):
                if self.get(held) is None:
                    self.add(Tree(held, join(holder.fqn, path)), holder.root, rename=False)

    def _name_homeless(self, module: nn.Module, root: str) -> None:
        tree = Tree(module, f"<{type_name(module)}>")
        strangers = [m for m in tree.modules if isinstance(m, nn.Module) and self.get(m) is None]
        if any(map(own_tensors, strangers)):
            self.add(tree, root, rename=False)
        else:
            self.hide([*strangers, *tree.wrappers])


def held_modules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules in a module's attributes, such as `layers[0]`. Those added since count too."""
    registered = private.children(module)
    yield from ((name, child) for name, child in registered.items() if isinstance(child, nn.Module))
    yield from ((path, held) for path, held in held_by(module) if isinstance(held, nn.Module))


def _count_arguments(cls: type) -> int:
    code = getattr(inspect.getattr_static(cls, "forward", None), "__code__", None)
    open_ended = code is None or code.co_kwonlyargcount or code.co_flags & _VARIADIC
    return -1 if open_ended or code is None else code.co_argcount - 1


_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_arguments_of: Callable[[type], int] = lru_cache(maxsize=1024)(_count_arguments)
