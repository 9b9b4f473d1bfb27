"""Putting a model back as it was: attributes, modes, hooks, values and gradients."""

from collections import OrderedDict, defaultdict, deque
from typing import Any

import torch
from torch import Tensor, jit, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from modinspect.runtime import private
from modinspect.runtime.drivers import script
from modinspect.runtime.tree import Tree, is_cpp, own_tensors

_CONTAINERS = frozenset({dict, OrderedDict, defaultdict, set, list, deque})
_PLAIN_TENSORS = (Tensor, nn.Parameter)
# Copying every weight would double the memory and the time. Few models write to one in forward.
_COPY_ALL_UNDER_BYTES = 16 << 20
_ALWAYS_COPY_UNDER_BYTES = 64 << 10


class Guard:
    """Notes a model's state when made, clears its gradients, and puts all back in `restore`."""

    def __init__(self, tree: Tree, *, values: bool = True) -> None:
        self.lazy = [
            tree.fqn(module)
            for module in tree.modules
            if isinstance(module, LazyModuleMixin) and any(map(is_lazy, own_tensors(module)))
        ]
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._empty: list[Any] = []
        self._filled: list[tuple[Any, Any]] = []
        self._scripted: list[tuple[Any, dict[str, Any]]] = []
        self._modes: list[tuple[Any, bool]] = []
        self._gradients: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._loose: list[Tensor] = []
        for module in (*tree.wrappers, *tree.modules):
            self._note_module(
                module, self.lazy and tree.names.get(id(module), [None])[0] in self.lazy
            )

        self._named = {id(tensor): (name, kind, tensor) for name, kind, tensor in tree.tensors()}
        self._trainable = [(tensor, tensor.requires_grad) for _, _, tensor in self._named.values()]
        for tensor, _ in self._trainable:
            self.clear_gradient(tensor)
        self._values = _Values(self._named, self._loose, tree) if values else None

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
        changed = self._values.restore() if self._values else []
        for tensor, trainable in self._trainable:
            if tensor.requires_grad != trainable and tensor.is_leaf:
                tensor.requires_grad = trainable
        for tensor, gradient in self._gradients.values():
            tensor.grad = gradient
        return changed

    def _note_module(self, module: Any, lazy: object) -> None:
        if not isinstance(module, nn.Module) or is_cpp(module):
            self._modes.append((module, module.training))  # kept on the C++ side
            return
        if lazy:
            # Its first run gives it its tensors and its class, which cannot be undone.
            self._modes.append((module, module.training))
            return
        attributes = vars(module)
        self._attributes.append((attributes, attributes.copy()))
        for value in attributes.values():
            kind = type(value)
            if kind in _CONTAINERS:
                if value:
                    self._filled.append((value, value.copy()))
                else:
                    self._empty.append(value)
            elif kind is Tensor:
                self._loose.append(value)
        if isinstance(module, jit.ScriptModule):
            saved = script.attributes(module)
            self._scripted.append((module, saved))
            self._loose.extend(value for value in saved.values() if type(value) is Tensor)


class _Values:
    """Copies of the tensors that a run may write to, and versions of the rest."""

    def __init__(
        self, named: dict[int, tuple[str, Any, Tensor]], loose: list[Tensor], tree: Tree
    ) -> None:
        tensors = {id(tensor): ("", "buffer", tensor) for tensor in loose} | named
        usable = [entry for entry in tensors.values() if _has_values(entry[2])]
        sizes = [tensor.nbytes for _, _, tensor in usable]
        copy_all = sum(sizes) < _COPY_ALL_UNDER_BYTES
        renormed = set() if copy_all else _renormed_weights(tree)

        self._storages = [(tensor, tensor.data) for _, _, tensor in usable]
        self._versions: list[tuple[str, Tensor, int]] = []
        groups: defaultdict[Any, list[Tensor]] = defaultdict(list)
        for (name, kind, tensor), size, (_, data) in zip(
            usable, sizes, self._storages, strict=True
        ):
            small = copy_all or size < _ALWAYS_COPY_UNDER_BYTES
            if small or kind != "parameter" or id(tensor) in renormed:
                groups[data.dtype, data.device].append(data)
            else:
                self._versions.append((name, tensor, private.version(tensor)))
        self._copies = [(group, _flat_bytes(group).clone()) for group in groups.values()]

    def restore(self) -> list[str]:
        for tensor, data in self._storages:
            if not tensor.is_set_to(data):
                tensor.data = data
        for group, saved in self._copies:
            if not torch.equal(_flat_bytes(group), saved):
                parts = saved.view(group[0].dtype).split([data.numel() for data in group])
                for data, part in zip(group, parts, strict=True):
                    if not torch.equal(_flat_bytes([data]), part.view(torch.uint8)):
                        data.copy_(part.view(data.shape))
        return [
            name for name, tensor, before in self._versions if private.version(tensor) != before
        ]


def _has_values(tensor: Tensor) -> bool:
    return (
        type(tensor) in _PLAIN_TENSORS
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_inference())
        and tensor.numel() > 0
    )


def _flat_bytes(group: list[Tensor]) -> Tensor:
    """As bytes, so that NaN equals itself."""
    return private.concatenate_flat(group).resolve_conj().view(torch.uint8)


def _renormed_weights(tree: Tree) -> set[int]:
    tables = (m for m in tree.modules if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {id(table.weight) for table in tables if table.max_norm is not None}
