"""Which names a pickle may use without `--trust`."""

import enum
import inspect
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from modinspect.runtime import private
from modinspect.runtime.libraries import LIBRARIES

# Packages whose module classes, enums and dataclasses are safe to build.
_MODEL_PACKAGES = (
    "torch.nn",
    "torch.ao.nn",
    "torch.ao.quantization.stubs",
    *(package for library in LIBRARIES if library.safe_to_unpickle for package in library.packages),
)

_ACTIVATIONS = """
    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax
    logsigmoid mish relu relu6 relu_ rrelu selu sigmoid silu softmax softmin softplus softshrink
    softsign tanh tanhshrink
""".split()  # noqa: SIM905

# Reviewed: none of these reads, writes or imports anything, or calls what the file chooses.
_REVIEWED = {
    *(f"torch.nn.functional.{name}" for name in _ACTIVATIONS),
    *(f"torch._C._nn.{name}" for name in _ACTIVATIONS),
    *(f"torch.{name}" for name in ("relu", "sigmoid", "tanh")),
    *(f"builtins.{name}" for name in ("bool", "bytes", "dict", "float", "frozenset", "int")),
    *(f"builtins.{name}" for name in ("list", "object", "range", "slice", "str", "tuple")),
    "collections.defaultdict",
    "copyreg._reconstructor",
    "functools.partial",
    "torch._C._VariableFunctionsClass",
    "torch.jit._pickle.build_boollist",
    "torch.jit._pickle.build_doublelist",
    "torch.jit._pickle.build_intlist",
    "torch.jit._pickle.build_tensorlist",
    "torch.jit._pickle.restore_type_tag",
    "torch.nn.modules.module._WrappedHook",
    "torch.nn.parameter.UninitializedBuffer",
    "torch.nn.parameter.UninitializedParameter",
    "torch.nn.utils.rnn.PackedSequence",
    "torch.utils.hooks.RemovableHandle",
    "torch.nn.utils.spectral_norm.SpectralNorm",
    "torch.nn.utils.spectral_norm.SpectralNormLoadStateDictPreHook",
    "torch.nn.utils.spectral_norm.SpectralNormStateDictHook",
    "torch.nn.utils.weight_norm.WeightNorm",
    *(
        f"torch.nn.utils.prune.{name}"
        for name in (
            "CustomFromMask",
            "Identity",
            "L1Unstructured",
            "LnStructured",
            "PruningContainer",
            "RandomStructured",
            "RandomUnstructured",
        )
    ),
    *(name for library in LIBRARIES for name in library.reviewed_globals),
}
# With optimizers, what a training script commonly saves beside its own classes.
_SETTINGS = ("argparse.Namespace", "types.SimpleNamespace")
# A pickle reaches torch.relu, or a bound method, through getattr. Unchecked, that reaches anything.
_GETATTR = "builtins.getattr"
_SAFE_METHODS = ("_infer_parameters", "_lazy_load_hook")


class Policy:
    """Resolves the names that a pickle may use. `imports` are the modules from `--import`."""

    def __init__(self, imports: Sequence[ModuleType] = ()) -> None:
        self._imports = imports

    def refused(self, names: Sequence[str]) -> list[str]:
        """Of `module.name` texts. May raise ImportError for a model library that is absent."""
        return [name for name in names if self.resolve(*name.rpartition(".")[::2]) is None]

    def resolve(self, module: str, name: str) -> Any:
        """The object, or None if it is not allowed."""
        full = f"{module}.{name}"
        if full == _GETATTR:
            return _checked_getattr
        if full in private.weights_only_globals():
            return private.weights_only_globals()[full]
        if full in _REVIEWED:
            return getattr(import_module(module), name, None)
        if any(_within(module, package) for package in _MODEL_PACKAGES):
            found = _lookup(module, name)
            if _is_model_part(found) and any(_within(found.__module__, p) for p in _MODEL_PACKAGES):
                return found
        if self._imports and (full in _SETTINGS or _within(module, "torch.optim")):
            found = _lookup(module, name)
            if inspect.isclass(found) and (full in _SETTINGS or hasattr(found, "state_dict")):
                return found
        return self.imported(module, name)

    def imported(self, module: str, name: str) -> Any:
        for source in self._imports:
            homes = [source] if module in ("__main__", source.__name__) else []
            if _within(module, source.__name__):
                found = _lookup(module, name)
                if _within(getattr(found, "__module__", None) or "", source.__name__):
                    return found
            elif module in sys.modules and _is_neighbour(sys.modules[module], source):
                homes.append(sys.modules[module])
            for home in homes:
                found = getattr(home, name, None)
                if _is_model_part(found) or getattr(found, "__module__", None) == home.__name__:
                    return found
            # A library's layer that the imported code builds its model from.
            found = getattr(source, name, None)
            if _is_model_part(found) and found.__module__ == module:
                return found
        return None


def _checked_getattr(owner: Any, name: str) -> Any:
    if getattr(owner, "__name__", "") == "_VariableFunctionsClass" and name in _ACTIVATIONS:
        return getattr(owner, name)
    if isinstance(owner, nn.Module) and (name in _SAFE_METHODS or name.startswith("forward")):
        return getattr(owner, name)
    raise PermissionError(f"getattr(..., {name!r})")


def _within(module: str, package: str) -> bool:
    return module == package or module.startswith(f"{package}.")


def _lookup(module: str, name: str) -> Any:
    if not all(part.isidentifier() and part != "__main__" for part in module.split(".")):
        return None
    import_module(module.partition(".")[0])
    try:
        return getattr(import_module(module), name, None)
    except ImportError:
        return None


def _is_model_part(found: Any) -> bool:
    if not inspect.isclass(found) or found.__module__.startswith("torch.nn.parallel.dist"):
        return False
    return issubclass(found, nn.Module | enum.Enum) or "__dataclass_fields__" in vars(found)


def _is_neighbour(module: ModuleType, source: ModuleType) -> bool:
    """Whether it is the user's own code, imported already from under the source's folder."""
    file, home = getattr(module, "__file__", None), getattr(source, "__file__", None)
    if file is None or home is None or "-packages" in file or file.startswith(sys.base_prefix):
        return False
    return Path(file).is_relative_to(Path(home).parent)
