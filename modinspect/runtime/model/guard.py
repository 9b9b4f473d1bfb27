"""Putting a model back as it was: attributes, modes, hooks, values and gradients."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor, jit, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from modinspect.runtime import private
from modinspect.runtime.model.attributes import attributes_of, set_script_attributes
from modinspect.runtime.model.contents import Contents
from modinspect.runtime.model.copies import Copies, likely_written
from modinspect.runtime.model.tree import Tree, is_cpp, is_plain_module, own_tensors

_Gradient = tuple[Tensor | None, dict[Any, Any] | None]  # a leaf's gradient, and its table of hooks
_NEITHER = None, None


class Guard:
    """Notes a model's state when made, clears its gradients, and puts all back in `restore`."""

    def __init__(self, tree: Tree, *, values: bool = True) -> None:
        self.modules = list(tree.modules)  # then those that they hold and do not register
        self.lazy: list[nn.Module] = []
        self._known = set(tree.names)
        self._contents = Contents()
        self._scripted: list[tuple[Any, dict[str, Any]]] = []
        self._modes: list[tuple[Any, bool]] = []
        # Held weakly, as a reentrant checkpoint makes leaves of activations.
        self._strangers = WeakIdKeyDictionary()
        self._hooks: list[ExitStack] = []
        for module in tree.wrappers:
            self._note_module(module)
        for module in self.modules:
            self._note_module(module)

        named = {id(tensor): (name, kind, tensor) for name, kind, tensor in tree.tensors()}
        self._registered = {key: tensor for key, (_, _, tensor) in named.items()}
        self._trainable = [tensor.requires_grad for tensor in self._registered.values()]
        self._gradients = list(map(self._set_aside, self._registered.values()))
        loose = self._contents.tensors
        self._copies = [Copies(named, loose, lambda: likely_written(tree))] if values else []

    def note_inputs(self, objects: list[Any]) -> None:
        """What copying the inputs cannot reach: objects, such as a cache that forward fills."""
        known = len(self._contents.tensors)
        self._contents.note(objects, of_libraries=True)
        if self._copies and objects:
            self._copies.append(Copies({}, self._contents.tensors[known:], set))

    def clear_gradient(self, tensor: Tensor) -> None:
        """Also for leaves that the model does not register, as the backward pass finds them."""
        if id(tensor) not in self._registered and tensor not in self._strangers:
            self._strangers[tensor] = self._set_aside(tensor)

    def _set_aside(self, tensor: Tensor) -> _Gradient:
        if not tensor.is_leaf:
            return _NEITHER
        if (gradient := tensor.grad) is not None:
            tensor.grad = None
        if (own_hooks := private.gradient_hooks(tensor)) is not None:
            self._contents.keep(own_hooks)
        if hooks := private.after_accumulate_hooks(tensor):
            # An optimizer may step from such a hook.
            self._contents.keep(hooks)
            hooks.clear()
        if optimizers := private.optimizers_in_backward(tensor):
            self._contents.keep(optimizers)
            optimizers.clear()
            if tensor.requires_grad:
                self._hooks.append(_keeping_gradient(tensor))
        return _NEITHER if gradient is None and own_hooks is None else (gradient, own_hooks)

    def restore(self) -> list[str]:
        """Return the names of tensors that the run changed and that had been too large to copy."""
        for hooks_of_ours in self._hooks:
            hooks_of_ours.close()
        self._contents.restore()
        for module, attributes in self._scripted:
            set_script_attributes(module, attributes)
        for module, training in self._modes:
            module.train(training)
        changed = [name for copies in reversed(self._copies) for name in copies.restore()]
        registered = zip(self._registered.values(), self._trainable, self._gradients, strict=True)
        for tensor, trainable, gradient in registered:
            if tensor.requires_grad != trainable and tensor.is_leaf:
                tensor.requires_grad = trainable
            _put_back(tensor, gradient)
        for tensor, gradient in self._strangers.items():
            _put_back(tensor, gradient)
        return changed

    def _note_module(self, module: Any) -> None:
        is_plain = is_plain_module(type(module))
        if not is_plain:
            lazy = isinstance(module, LazyModuleMixin) and any(map(is_lazy, own_tensors(module)))
            if lazy:
                self.lazy.append(module)  # its first run gives it its tensors and class, for good
            if lazy or not isinstance(module, nn.Module) or is_cpp(module):
                self._modes.append((module, module.training))
                return
        contents = self._contents
        tables = private.children(module), private.own_parameters(module)
        contents.note_attributes(vars(module), tables)
        while contents.modules:
            held = contents.modules.pop()
            if id(held) not in self._known and not isinstance(held, jit.ScriptModule):
                strangers = [m for m in Tree(held).modules if id(m) not in self._known]
                self._known.update(map(id, strangers))
                self.modules += strangers
        if not is_plain and isinstance(module, jit.ScriptModule):
            saved = attributes_of(module)
            self._scripted.append((module, saved))
            contents.tensors += [value for value in saved.values() if type(value) is Tensor]


def _put_back(tensor: Tensor, before: _Gradient) -> None:
    if tensor.is_leaf:
        tensor.grad, own_hooks = before
        if own_hooks is None and (added := private.gradient_hooks(tensor)):
            added.clear()


def _keeping_gradient(parameter: Tensor) -> ExitStack:
    """The hook that steps an optimizer in backward also clears the gradient. Put it back."""
    node = get_gradient_edge(parameter).node
    arrived: list[Tensor | None] = []

    def put_back(*_: object) -> None:
        parameter.grad = arrived.pop() if arrived else None

    hooks = ExitStack()
    keep = parameter.register_post_accumulate_grad_hook(lambda _: arrived.append(parameter.grad))
    hooks.enter_context(keep)
    hooks.enter_context(node.register_hook(put_back))
    return hooks
