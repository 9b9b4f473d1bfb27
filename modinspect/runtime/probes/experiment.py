"""A model with its inputs, to be stepped again and again."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from msgspec.structs import replace
from torch import Tensor, fx, jit
from torch.nn.parameter import is_lazy

from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors, is_inexact
from modinspect.runtime.model.source import class_source, is_installed
from modinspect.runtime.model.tree import Tree, type_name
from modinspect.runtime.private.distributed import local_part
from modinspect.runtime.recording.backward import named_losses
from modinspect.runtime.step import Step
from modinspect.settings.options import Mode, Options

_LARGE_ELEMENTS = 20_000_000


class Experiment:
    def __init__(self, loaded: Loaded, options: Options, inputs: Inputs) -> None:
        self.loaded, self.options, self.inputs = loaded, options, inputs
        tree = Tree(loaded.module)
        self.has_values = not (options.fake or loaded.weightless(tree))
        sizes = (tensor.numel() for _, _, tensor in tree.tensors() if not is_lazy(tensor))
        self.is_large = sum(sizes) > _LARGE_ELEMENTS
        self.has_graphs = any(
            isinstance(m, jit.ScriptModule | fx.GraphModule) for m in tree.modules
        )
        self.tensors = all_tensors((inputs.args, inputs.kwargs))
        self.leading = next((t for t in self.tensors if not t.is_nested and t.dim()), None)
        single = self.leading is not None and len(self.leading) == 1 and not loaded.fixed_mode
        self.norms_in_eval = [m for m in tree.modules if single and is_batch_norm(m)]

    @contextmanager
    def step(self, mode: Mode, number: int = 0) -> Iterator[Step]:
        """Each `number` has its own seed."""
        options = replace(
            self.options,
            mode=None if self.loaded.fixed_mode else mode,
            seed=self.options.seed + number,
            backward=True,
        )
        with Step(self.loaded, options, in_eval=self.norms_in_eval) as step:
            yield step

    def outputs(
        self, inputs: Inputs, number: int = 0, *, losses: bool = True
    ) -> list[Tensor] | None:
        """In eval mode. None if the model fails."""
        with self.step("eval", number) as step:
            output = step.forward(inputs)
            passed_over = set() if losses else set(map(id, named_losses(output)))
            outputs = [plain(t).clone() for t in all_tensors(output) if id(t) not in passed_over]
        return None if step.error else outputs


def is_batch_norm(module: object) -> bool:
    return any("BatchNorm" in name for name in (type_name(module), *map(str, type(module).__mro__)))


def plain(tensor: Tensor) -> Tensor:
    """The values, as a dense tensor that every comparison takes."""
    tensor = local_part(tensor.detach())
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        sparse = "sparse" in str(tensor.layout)
        return tensor.to_sparse_coo().coalesce().values() if sparse else tensor.to_dense()
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def changed(before: Tensor, after: Tensor) -> Tensor:
    """Where two tensors of one shape differ by more than another order of summing explains."""
    if not is_inexact(before) or not before.numel():
        return before != after
    limits = torch.finfo(before.dtype)
    sizes = before.abs().nan_to_num(0, 0, 0)
    scale = sizes.masked_fill(sizes >= min(1e4, limits.max / 2), 0).max()  # a mask sets no scale
    noise = max(2e-5, 4 * limits.eps)
    return ~torch.isclose(before, after, rtol=noise, atol=noise * float(scale), equal_nan=True)


def is_own_code(module: object) -> bool:
    """Whether its class has source that is no library's."""
    return class_source(type(module))[0] is not None and not is_installed(type(module))
