"""What a step sets up around a model: its mode, its precision, and code paths that can be seen."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import jit, nn
from torch.overrides import TorchFunctionMode

from modinspect.errors import InspectError, describe
from modinspect.patching import attribute_set
from modinspect.runtime import private
from modinspect.runtime.model.randomness import accelerators
from modinspect.runtime.model.tree import Tree, type_name

_CASTS = {
    "float16": nn.Module.half,
    "bfloat16": nn.Module.bfloat16,
    "float32": nn.Module.float,
    "float64": nn.Module.double,
}


@contextmanager
def in_mode(tree: Tree, *, training: bool) -> Iterator[None]:
    root = tree.modules[0]
    was_training = root.training
    with ExitStack() as undo:
        try:
            root.train(training)
        except (RecursionError, NotImplementedError):
            # A cycle of modules, or an exported graph among the children.
            for module in tree.modules:
                if isinstance(module, nn.Module):
                    module.training = training
        except (Exception, SystemExit) as error:
            method = f"{type_name(root)}.{'train' if training else 'eval'}()"
            raise InspectError(f"{method} failed: {describe(error)}") from error
        else:
            # A model's own train() may do more than set flags, such as merging an adapter.
            undo.callback(root.train, was_training)
        yield


@contextmanager
def cast_to(tree: Tree, dtype: str) -> Iterator[None]:
    """Cast as `model.half()` and its like do. The state guard puts the buffers back."""
    if tree.cycles:
        raise InspectError("--dtype cannot cast a model whose modules form a cycle.")
    stored = [(tensor, tensor.data) for _, kind, tensor in tree.tensors() if kind == "parameter"]
    try:
        _CASTS[dtype](tree.modules[0])
        yield
    finally:
        for tensor, data in stored:
            tensor.grad, tensor.data = None, data


class LengthsOnCpu(TorchFunctionMode):
    """Packing takes its lengths only from the CPU, where a caller would have left them.

    Other code wants them beside its tensors, so they are moved like any input, and back here.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") == "_pack_padded_sequence":
            args = (args[0], args[1].cpu(), *args[2:])
        return function(*args, **kwargs or {})


def is_present(device: torch.device) -> bool:
    """Even on fake tensors, autograd asks the device for a stream."""
    return device.type == "cpu" or torch.device(device.type, device.index or 0) in accelerators()


def autocast(device: torch.device, dtype: str | None) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, getattr(torch, dtype)) if dtype else nullcontext()


@contextmanager
def unfused(*, uncompiled: bool) -> Iterator[None]:
    """Compiled code and attention's fast path would skip the calls that we came to see."""
    with ExitStack() as stack:
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        if uncompiled or private.compiler_is_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def fuses_without_grad(tree: Tree) -> bool:
    """TorchScript ignores the switch for the fast path, and avoids it only under autograd."""
    return "TransformerEncoderLayer" in map(type_name, tree.instances(jit.ScriptModule))


def differentiable_rnns(tree: Tree, device: torch.device) -> AbstractContextManager[None]:
    """cuDNN refuses backward through a recurrent layer in eval mode. torch's own kernels do not."""
    refused = device.type == "cuda" and any(
        (isinstance(module, nn.RNNBase) or type_name(module) in ("RNN", "LSTM", "GRU"))
        and not getattr(module, "training", False)
        for module in tree.modules
    )
    return attribute_set(torch.backends.cudnn, "enabled", False) if refused else nullcontext()
