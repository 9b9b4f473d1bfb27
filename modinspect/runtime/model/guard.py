"""Putting a model back as it was: attributes, modes, hooks, values and gradients."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, jit, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from modinspect.runtime import private
from modinspect.runtime.model.attributes import attributes_of, set_script_attributes
from modinspect.runtime.model.contents import Contents
from modinspect.runtime.model.copies import Copies
from modinspect.runtime.model.lazy import after_the_job
from modinspect.runtime.model.optimizers import SteppedOptimizers
from modinspect.runtime.model.tree import Tree, is_cpp, is_plain_module, own_tensors
from modinspect.runtime.model.writes import WriteWatch
from modinspect.runtime.private.operators import view_base

_Hooks = dict[Any, Any] | None
# A leaf's gradient, and its tables of hooks on that and on its accumulation.
_Gradient = tuple[Tensor | None, _Hooks, _Hooks]


class Guard:
    """Notes a model's state when made, clears its gradients, and puts all back in `restore`.

    Without `values`, the model's own tensors are not copied: fake ones will stand in for them.
    """

    def __init__(self, tree: Tree, *, values: bool = True) -> None:
        self.modules = list(tree.modules)  # then those that they hold and do not register
        self.lazy: list[nn.Module] = []
        self.optimizers = SteppedOptimizers(self.note_objects)
        self._known = set(tree.names)
        self._contents = Contents()
        self._copies = Copies()
        self.writes = WriteWatch(self._copies.before_write)
        self._scripted: list[tuple[Any, dict[str, Any]]] = []
        self._modes: list[tuple[Any, bool]] = []
        # Held weakly, as a reentrant checkpoint makes leaves of activations.
        self._strangers = WeakIdKeyDictionary()
        self._watches = ExitStack()
        self._values = values
        for module in tree.wrappers:
            self._note_module(module)
        for module in self.modules:
            self._note_module(module)

        self._tree = tree
        self._registered = {id(tensor): tensor for _, _, tensor in tree.tensors()}
        self._constants: list[Tensor] = []  # which an in-place write may tie into our graph
        if values:
            self._copies.add(self._registered.values())
        loose = self._note_loose_tensors()
        # Only now is anything changed, as copying may fail.
        self._leaves = [
            (tensor, tensor.requires_grad, self._set_aside(tensor))
            for tensor in self._registered.values()
            if tensor.is_leaf
        ]
        for tensor in loose:
            if tensor.requires_grad:
                self.clear_gradient(tensor)
        self._is_watching = values and bool(self._copies.waiting)
        if self._is_watching:
            self._watches.enter_context(self.writes)
        self._watches.enter_context(register_optimizer_step_pre_hook(self.optimizers.before_step))

    def note_objects(self, objects: list[Any]) -> None:
        """What the model does not hold: a cache among the inputs, or an optimizer."""
        self._contents.note(objects, of_libraries=True)
        self._note_loose_tensors()
        if self._values and not self._is_watching:
            self._copies.spill_all()

    def _note_loose_tensors(self) -> list[Tensor]:
        """Those met since the last call."""
        met, arrays = self._contents.tensors, self._contents.large_arrays
        loose = [tensor for tensor in met if id(tensor) not in self._registered]
        self._constants += [tensor for tensor in loose if not tensor.requires_grad]
        self._copies.add(loose + arrays)
        while arrays:
            self._copies.before_write(arrays.pop())
        met.clear()
        return loose

    def clear_gradient(self, tensor: Tensor) -> None:
        """Also for leaves that the model does not register, as the backward pass finds them."""
        if id(tensor) not in self._registered and tensor.is_leaf and tensor not in self._strangers:
            self._strangers[tensor] = self._set_aside(tensor)

    def _set_aside(self, tensor: Tensor) -> _Gradient:
        if (gradient := tensor.grad) is not None:
            tensor.grad = None
        if type(tensor) is nn.Parameter:
            self._contents.keep(vars(tensor))  # Opacus and others keep state on a weight
        if (own_hooks := private.gradient_hooks(tensor)) is not None:
            self._contents.keep(own_hooks)
        if (later_hooks := private.after_accumulate_hooks(tensor)) is not None:
            # An optimizer may step from such a hook.
            self._contents.keep(later_hooks)
            later_hooks.clear()
        return gradient, own_hooks, later_hooks

    def restore(self) -> list[str]:
        """Return the names of tensors that were changed unseen, and could not be put back."""
        self._watches.close()
        del self.optimizers  # it points back at us, and a cycle would wait for the collector
        self._contents.restore()
        for module, attributes in self._scripted:
            set_script_attributes(module, attributes)
        for module, training in self._modes:
            module.train(training)
        lost = self._copies.restore()
        for tensor, trainable, gradient in self._leaves:
            if tensor.requires_grad is not trainable:
                _make_leaf(tensor, trainable)
            _put_back(tensor, gradient)
        for tensor in self._constants:
            if tensor.requires_grad:
                _make_leaf(tensor, trainable=False)
        for tensor, gradient in self._strangers.items():
            _put_back(tensor, gradient)
        names = {id(tensor): name for name, _, tensor in self._tree.tensors()} if lost else {}
        return [names.get(id(tensor), "a plain tensor attribute") for tensor in lost]

    def _note_module(self, module: Any) -> None:
        is_plain = is_plain_module(type(module))
        if not is_plain:
            lazy = isinstance(module, LazyModuleMixin) and any(map(is_lazy, own_tensors(module)))
            if lazy:
                self.lazy.append(module)  # its first run gives it its tensors and class
                after_the_job(_rewinder_of_lazy(module))
            if lazy or not isinstance(module, nn.Module) or is_cpp(module):
                self._modes.append((module, module.training))
                return
        contents = self._contents
        tables = private.children(module), private.own_parameters(module)
        contents.note_attributes(vars(module), tables)
        while contents.modules:
            held = contents.modules.pop()
            if id(held) not in self._known and private.is_initialised(held):
                strangers = [m for m in Tree(held).modules if id(m) not in self._known]
                self._known.update(map(id, strangers))
                contents.tensors += [t for m in strangers for t in own_tensors(m)]
                if not isinstance(held, jit.ScriptModule):
                    self.modules += strangers
        if not is_plain and isinstance(module, jit.ScriptModule):
            saved = attributes_of(module)
            self._scripted.append((module, saved))
            contents.tensors += [value for value in saved.values() if type(value) is Tensor]


def _make_leaf(tensor: Tensor, trainable: bool) -> None:
    """Left in our graph, a cache would lead the caller's next backward pass into it."""
    with suppress(RuntimeError):  # the rest must still be put back
        if (base := view_base(tensor)) is not None:
            base.detach_()
            private.detach_view(tensor)
        elif not tensor.is_leaf:
            tensor.detach_()
        tensor.requires_grad = trainable


def _put_back(tensor: Tensor, before: _Gradient) -> None:
    tensor.grad, own_hooks, later_hooks = before
    if own_hooks is None and (added := private.gradient_hooks(tensor)):
        added.clear()
    if later_hooks is None and (added := private.after_accumulate_hooks(tensor)):
        added.clear()


def _rewinder_of_lazy(module: nn.Module) -> Callable[[], None]:
    contents, copies = Contents(), Copies()
    contents.note_attributes(vars(module), (private.children(module), None))
    copies.add(own_tensors(module))
    empty = [(tensor, tensor.data) for tensor in own_tensors(module) if is_lazy(tensor)]
    classes = [(each, type(each)) for each in (module, *own_tensors(module))]

    def rewind() -> None:
        contents.restore()
        copies.restore()
        for tensor, data in empty:
            tensor.grad, tensor.data = None, data
        for each, cls in classes:
            each.__class__ = cls

    return rewind
