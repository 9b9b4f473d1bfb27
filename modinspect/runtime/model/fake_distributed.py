"""Building a distributed model without weights.

The meta device will not do: FSDP and DDP keep hold of the parameters that they were given, so those
cannot be swapped for fakes later. Nor will plain fake mode: meshes and DDP read their own tensors.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.private import DispatchMode, FakeTensor, FakeTensorMode
from modinspect.runtime.private import distributed as private

Built = TypeVar("Built")

# Constructors read these back, as in `linspace(...).tolist()`.
_SEQUENCES = ("arange", "linspace", "logspace", "scalar_tensor")
_MOST_REAL_INTEGERS = 1 << 20


def build_fake_shards(build: Callable[[], Built]) -> Built:
    private.allow_collectives_on_fakes()
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    replaced: dict[int, tuple[Tensor, nn.Parameter]] = {}

    def as_fake(module: nn.Module, name: str, given: nn.Parameter | None) -> Any:
        if type(given) is not nn.Parameter or is_lazy(given):
            return None
        if id(given) not in replaced:
            with mode:
                fake = torch.empty(given.shape, dtype=given.dtype, device=given.device)
            replaced[id(given)] = given, nn.Parameter(fake, given.requires_grad)
        return replaced[id(given)][1]

    with _FakeWeights(mode), _FewChunks(), register_module_parameter_registration_hook(as_fake):
        return build()


class _FakeWeights(DispatchMode):
    """New tensors that could be weights are fake, also those asked for on the meta device."""

    def __init__(self, mode: Any) -> None:
        super().__init__()
        self._mode = mode

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("device") == torch.device("meta"):
            kwargs = kwargs | {"device": torch.device("cpu")}
        if _makes_weights(operator, args, kwargs):
            with self._mode:
                result = operator(*args, **kwargs)
        else:
            result = operator(*args, **kwargs)
        private.forget_fakes(self._mode)
        return result


def _makes_weights(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name = operator.__name__.partition(".")[0]
    if operator.namespace != "aten" or name in _SEQUENCES or all_tensors(args):
        return False
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    shape = next((each for each in args if isinstance(each, list | tuple)), ())
    large = torch.Size(shape).numel() > _MOST_REAL_INTEGERS
    return dtype.is_floating_point or dtype.is_complex or large


class _FewChunks(TorchFunctionMode):
    """FSDP cuts each weight into a part for every rank, and keeps one. Equal fakes will do."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.chunk and args and isinstance(args[0], FakeTensor):
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller.startswith("torch.distributed.") and args[0].numel():
                return _chunks(*args, **kwargs)
        return function(*args, **kwargs)


def _chunks(whole: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    size = -(-whole.size(dim) // chunks)
    full, rest = divmod(whole.size(dim), size)
    last = [whole.narrow(dim, full * size, rest)] if rest else []
    return (*[whole.narrow(dim, 0, size)] * full, *last)
