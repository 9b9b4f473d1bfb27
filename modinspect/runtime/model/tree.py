"""A model's registered modules and tensors, under the user's own names."""

from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import Any

from torch import Tensor, fx, jit, nn
from torch.nn.cpp import ModuleWrapper
from torch.nn.modules.lazy import LazyModuleMixin

from modinspect.names import join
from modinspect.report.tensors import Kind
from modinspect.runtime import private
from modinspect.runtime.private.distributed import class_before_fsdp

CONTAINERS = ("ModuleList", "ModuleDict", "ParameterList", "ParameterDict")


class Tree:
    """One walk of a model, safe from cycles. It holds the modules, so their ids stay theirs."""

    def __init__(self, root: Any, fqn: str = "") -> None:
        self.named: list[tuple[str, Any]] = []  # a module once for each of its names
        self.names: dict[int, list[str]] = {}  # by id(module); the first is its fqn
        self.modules: list[Any] = []  # each once
        self.wrappers: list[nn.Module] = []  # torch.compile's and the like, which have no name
        self.cycles: list[tuple[str, str]] = []  # a name, and the ancestor that it leads back to

        ancestors: dict[int, str] = {}
        pending: list[tuple[str | None, Any]] = [(fqn, root)]
        while pending:
            name, module = named = pending.pop()
            key = id(module)
            if name is None:
                del ancestors[key]
            elif child := _wrapped_child(type(module)):
                self.wrappers.append(module)
                pending.append((name, private.children(module)[child]))
            elif key in ancestors:
                self.cycles.append((name, ancestors[key]))
            else:
                self.named.append(named)  # type: ignore[arg-type]
                if key in self.names:
                    self.names[key].append(name)
                else:
                    self.names[key] = [name]
                    self.modules.append(module)
                if children := private.children(module).items():
                    ancestors[key], prefix = name, f"{name}." if name else ""
                    pending.append((None, module))
                    pending += reversed([(prefix + k, m) for k, m in children if m is not None])

    def fqn(self, module: Any) -> str:
        return self.names[id(module)][0]

    @cached_property
    def by_name(self) -> dict[str, Any]:
        return dict(self.named)

    @property
    def classes(self) -> set[type]:
        """Read anew, as a lazy module changes its class."""
        return set(map(type, self.modules))

    def instances(self, kind: Any) -> list[Any]:
        """The modules of a class. Most models have none, which their few classes soon tell."""
        wanted = {cls for cls in self.classes if issubclass(cls, kind)}
        return [module for module in self.modules if type(module) in wanted] if wanted else []

    @cached_property
    def graph_parts(self) -> list[nn.Module]:
        """What torch.export adds to a GraphModule: its guards, and its blocks and branches."""
        parts = []
        for module in self.instances(fx.GraphModule):
            read = {node.target for node in module.graph.find_nodes(op="get_attr")}
            for name, child in module.named_children():
                block = name in read and isinstance(child, fx.GraphModule)
                if block or type(child).__name__ == private.EXPORT_GUARDS:
                    parts.append(child)
        return parts

    @cached_property
    def unsaved(self) -> set[str]:
        """The buffers that a state dict leaves out."""
        return {join(fqn, name) for fqn, m in self.named for name in private.unsaved_buffers(m)}

    def tensors(self) -> Iterator[tuple[str, Kind, Tensor]]:
        """Every name of every parameter and buffer, read anew, in state dict order."""
        for fqn, module in self.named:
            prefix = f"{fqn}." if fqn else ""
            for name, tensor in private.own_parameters(module).items():
                if tensor is not None:
                    yield prefix + name, "parameter", tensor
            for name, tensor in private.own_buffers(module).items():
                if tensor is not None:
                    yield prefix + name, "buffer", tensor

    def parameters(self) -> dict[str, Tensor]:
        """Each under its first name."""
        found: dict[int, tuple[str, Tensor]] = {}
        for name, kind, tensor in self.tensors():
            if kind == "parameter":
                found.setdefault(id(tensor), (name, tensor))
        return dict(found.values())


def own_tensors(module: Any) -> list[Tensor]:
    tables = private.own_parameters(module), private.own_buffers(module)
    return [tensor for table in tables for _, tensor in table.items() if tensor is not None]


def unwrap(module: nn.Module) -> nn.Module:
    """The user's model inside torch.compile, DataParallel or DDP."""
    while child := _wrapped_child(type(module)):
        module = private.children(module)[child]
    return module


def type_name(module: Any) -> str:
    """The class that the user wrote, whatever stands in for it now."""
    if name := _plain_type_name(type(module)):
        return name
    if isinstance(module, jit.ScriptModule):
        return str(module.original_name)
    if isinstance(module, LazyModuleMixin):
        return (module.cls_to_become or type(module)).__name__
    if is_cpp(module):
        return type(module.cpp_module).__name__.removesuffix("_")
    # A C++ child has no Python class, and prints as torch::nn::Linear(...).
    return str(module).partition("(")[0].rpartition("::")[2].removesuffix("Impl")


def is_plain_module(cls: type) -> bool:
    """An ordinary Python module: not scripted, lazy or written in C++."""
    return _plain_type_name(cls) is not None


def is_cpp(module: Any) -> bool:
    return isinstance(module, ModuleWrapper)


def is_container(module: Any) -> bool:
    """A holder that is part of names and is never called."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return type(module).forward is nn.Module.forward
    return isinstance(module, nn.ParameterList | nn.ParameterDict) or (
        type_name(module) in CONTAINERS
    )


def _find_plain_type_name(cls: type) -> str | None:
    special = issubclass(cls, jit.ScriptModule | LazyModuleMixin | ModuleWrapper)
    plain = issubclass(cls, nn.Module) and not special
    return class_before_fsdp(cls).__name__ if plain else None


def _find_wrapped_child(cls: type) -> str | None:
    names = (f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
    return next((private.WRAPPERS[name] for name in names if name in private.WRAPPERS), None)


# Both are asked of every module on every walk.
_plain_type_name: Callable[[type], str | None] = cache(_find_plain_type_name)
_wrapped_child: Callable[[type], str | None] = cache(_find_wrapped_child)
