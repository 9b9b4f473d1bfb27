"""Call order by another technique than the recorder's: no sequence numbers, no planned order.

Each module has hooks of its own. They walk the autograd graph, claim the nodes that nobody has
claimed yet, and hook each one to see it really run.
"""

from dataclasses import fields, is_dataclass

import torch


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    return (
        [t for inner in value for t in tensors_in(inner)] if isinstance(value, list | tuple) else []
    )


class Oracle:
    def __init__(self, model):
        self.model = model
        self.calls = []  # (fqn, index of the parent)
        self.ran = []  # the call of each node, as it runs
        self.owners = {}
        self._stack = []
        self._in_backward = False

    def run(self, *args, **kwargs):
        hooks = []
        for fqn, module in self.model.named_modules():
            self._claim(vars(module), None)  # made before any call
            hooks.append(module.register_forward_pre_hook(self._enter(fqn), with_kwargs=True))
            hooks.append(module.register_forward_hook(self._exit, always_call=True))
        output = self.model(*args, **kwargs)
        self._in_backward = True
        loss = getattr(output, "loss", None)
        outputs = [t for t in tensors_in(output if loss is None else loss) if t.requires_grad]
        sum((t * torch.rand_like(t)).sum() for t in outputs).backward(retain_graph=True)
        for hook in hooks:
            hook.remove()
        self.model.zero_grad()
        return self

    def lineage(self, call):
        return [] if call is None else [*self.lineage(self.calls[call][1]), call]

    def backward(self):
        return list(dict.fromkeys(call for owner in self.ran for call in self.lineage(owner)))

    def _enter(self, fqn):
        def hook(module, args, kwargs):
            parent = self._stack[-1] if self._stack else None
            self._claim((args, kwargs), parent)
            if parent is None and self._in_backward:
                parent = next(first for name, first in self.calls if name == fqn)
            self._stack.append(len(self.calls))
            self.calls.append((fqn, parent))

        return hook

    def _exit(self, module, args, output):
        self._claim(output, self._stack.pop())

    def _claim(self, value, call):
        pending = [tensor.grad_fn for tensor in tensors_in(value)]
        while pending:
            node = pending.pop()
            if node is None or node in self.owners or "AccumulateGrad" in node.name():
                continue
            self.owners[node] = call
            node.register_prehook(lambda _, call=call: self.ran.append(call))
            pending += [earlier for earlier, _ in node.next_functions]
