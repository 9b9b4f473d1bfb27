"""Putting a model back as it was: attributes, modes, hooks, values and gradients."""

from collections import OrderedDict, defaultdict, deque
from typing import Any

from torch import Tensor, jit, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from modinspect.runtime import private
from modinspect.runtime.copies import Copies
from modinspect.runtime.drivers import script
from modinspect.runtime.naming import modules_in
from modinspect.runtime.tree import Tree, is_cpp, own_tensors

_MUTABLE = frozenset({dict, OrderedDict, defaultdict, set, list, deque})
_SCALARS = frozenset({bool, int, float, str, type(None)})


class Guard:
    """Notes a model's state when made, clears its gradients, and puts all back in `restore`."""

    def __init__(self, tree: Tree, *, values: bool = True) -> None:
        self.modules = list(tree.modules)  # then those that they hold and do not register
        self.lazy: list[nn.Module] = []
        self._known = set(tree.names)
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._empty: list[Any] = []
        self._filled: list[tuple[Any, Any]] = []
        self._scripted: list[tuple[Any, dict[str, Any]]] = []
        self._modes: list[tuple[Any, bool]] = []
        self._gradients: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._loose: list[Tensor] = []
        for module in tree.wrappers:
            self._note_module(module)
        for module in self.modules:
            self._note_module(module)

        named = {id(tensor): (name, kind, tensor) for name, kind, tensor in tree.tensors()}
        self._trainable = [(tensor, tensor.requires_grad) for _, _, tensor in named.values()]
        for tensor, _ in self._trainable:
            self.clear_gradient(tensor)
        for module in self.modules[len(tree.modules) :]:
            self._loose += [t for _, t in private.own_buffers(module).items() if t is not None]
        self._copies = Copies(named, self._loose, tree) if values else None

    def clear_gradient(self, tensor: Tensor) -> None:
        """Also for leaves that the model does not register, as the backward pass finds them."""
        if id(tensor) in self._gradients or not tensor.is_leaf:
            return
        gradient = tensor.grad
        self._gradients[id(tensor)] = tensor, gradient
        if gradient is not None:
            tensor.grad = None
        if hooks := private.after_accumulate_hooks(tensor):
            # An optimizer may step from such a hook.
            self._filled.append((hooks, hooks.copy()))
            hooks.clear()

    def restore(self) -> list[str]:
        """Return the names of tensors that the run changed and that had been too large to copy."""
        for live, saved in self._attributes:
            live.clear()
            live.update(saved)
        for container in filter(None, self._empty):
            container.clear()
        for container, saved in self._filled:
            container.clear()
            (container.extend if type(container) in (list, deque) else container.update)(saved)
        for module, attributes in self._scripted:
            script.set_attributes(module, attributes)
        for module, training in self._modes:
            module.train(training)
        changed = self._copies.restore() if self._copies else []
        for tensor, trainable in self._trainable:
            if tensor.requires_grad != trainable and tensor.is_leaf:
                tensor.requires_grad = trainable
        for tensor, gradient in self._gradients.values():
            tensor.grad = gradient
        return changed

    def _note_module(self, module: Any) -> None:
        lazy = isinstance(module, LazyModuleMixin) and any(map(is_lazy, own_tensors(module)))
        if lazy:
            self.lazy.append(module)  # its first run gives it its tensors and its class, for good
        if lazy or not isinstance(module, nn.Module) or is_cpp(module):
            self._modes.append((module, module.training))
            return
        attributes = vars(module)
        self._attributes.append((attributes, attributes.copy()))
        tables = private.children(module), private.own_parameters(module)
        for value in attributes.values():
            kind = type(value)
            if kind in _MUTABLE:
                if not value:
                    self._empty.append(value)
                    continue
                self._filled.append((value, value.copy()))
            if kind is Tensor:
                self._loose.append(value)
            elif kind not in _SCALARS and value is not tables[0] and value is not tables[1]:
                self._follow(value)
        if isinstance(module, jit.ScriptModule):
            saved = script.attributes(module)
            self._scripted.append((module, saved))
            self._loose.extend(value for value in saved.values() if type(value) is Tensor)

    def _follow(self, value: Any) -> None:
        for _, held in modules_in(value):
            if id(held) not in self._known and not isinstance(held, jit.ScriptModule):
                strangers = [m for m in Tree(held).modules if id(m) not in self._known]
                self._known.update(map(id, strangers))
                self.modules += strangers
