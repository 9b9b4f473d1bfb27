"""`torch.export` programs, given back the module tree that they were exported from.

`program.module()` is not used: it refuses `eval()` and can fail in backward.
"""

import inspect
import logging
import warnings
from pathlib import Path
from typing import Any, cast

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from modinspect.errors import InspectError, Refused, describe
from modinspect.patching import attribute_set
from modinspect.report.inventory import Entry, Inventory
from modinspect.runtime import private
from modinspect.runtime.loading.exported_devices import opened_on
from modinspect.runtime.loading.loaded import Loaded
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.inventory import entry_of
from modinspect.runtime.private import operators
from modinspect.runtime.recording.drivers.fx import Program, scopes_of
from modinspect.runtime.recording.drivers.regions import in_line
from modinspect.settings.options import Options


def load_archive(path: Path, stored: Inventory, options: Options, device: torch.device) -> Loaded:
    if not options.trust:
        raise Refused(
            f"{path} is a torch.export archive. Loading one runs Python that it holds "
            "(guards, size expressions and pickled inputs), so it was not loaded.\n"
            "If you trust it, add --trust. `modinspect params` reads it and runs nothing."
        )
    silenced = attribute_set(logging.getLogger("torch.export"), "disabled", True)
    try:
        with silenced, warnings.catch_warnings(action="ignore"), opened_on(path, device) as file:
            program = torch.export.load(file)
    except Exception as error:
        raise InspectError(
            f"torch could not load {path}: {describe(error)}\n"
            "If it uses a library's operators or output classes, add --import LIBRARY."
        ) from error
    for entry in stored.entries:
        if entry.kind == "parameter" and entry.trainable is False:
            program.state_dict[entry.name].requires_grad_(False)  # torch 2.9 forgets it
    return replace(from_program(program), stored=stored)


def from_program(program: ExportedProgram) -> Loaded:
    types = {"": "GraphModule"}
    graph = in_line(program.graph_module)
    for node in graph.nodes:
        types |= {scope.fqn: scope.type for scope in scopes_of(node)}
        for fqn, cls in (node.meta.get("nn_module_stack") or {}).values():
            if not fqn:
                types[""] = str(cls).rpartition(".")[2]

    root = type(types[""], (_Exported,), {"__module__": __name__})(program)
    constants: list[Entry] = []
    tied: dict[Any, Any] = {}
    for spec in program.graph_signature.input_specs:
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            assert spec.target is not None
            tensor = program.state_dict.get(spec.target, program.constants.get(spec.target))
            # Loading turns a tie into two objects on one storage.
            place = (
                private.storage_id(tensor),
                tensor.storage_offset(),
                tensor.shape,
                tensor.stride(),
            )
            tensor = tied.setdefault((spec.kind, place), tensor) if tensor.numel() else tensor
            fqn, _, name = spec.target.rpartition(".")
            owner = _module_at(root, fqn, types)
            if spec.kind == InputKind.PARAMETER:
                owner.register_parameter(name, tensor)
            else:
                owner.register_buffer(name, tensor, persistent=bool(spec.persistent))
        elif spec.kind == InputKind.CONSTANT_TENSOR and spec.target is not None:
            constants.append(entry_of(spec.target, "constant", program.constants[spec.target]))
    for fqn in types:
        _module_at(root, fqn, types)

    root.train(not _was_in_eval(graph))

    example = program.example_inputs
    return Loaded(
        module=root,
        format="pt2",
        inputs=example and Inputs(args=tuple(example[0]), kwargs=dict(example[1])),
        constants=tuple(constants),
        fixed_mode=True,
    )


def _was_in_eval(graph: torch.fx.Graph) -> bool:
    """The mode is not recorded, but dropout and normalisation are told it."""
    told: set[object] = set()
    for node in graph.nodes:
        if schema := operators.schema(node.target):
            given = dict(zip((a.name for a in schema.arguments), node.args, strict=False))
            told.update(given[name] for name in ("train", "training") if name in given)
            told.update([False] if "no_training" in schema.name else [])
    return told == {False}


def _module_at(root: nn.Module, fqn: str, types: dict[str, str]) -> nn.Module:
    module, parts = root, fqn.split(".") if fqn else []
    for depth, part in enumerate(parts, start=1):
        children = private.children(module)
        if part not in children:
            name = types.get(".".join(parts[:depth]), "Module")
            children[part] = type(name, (nn.Module,), {"__module__": __name__})()
        module = children[part]
    return module


class _Exported(Program):
    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        self._program = program
        signature = program.module_call_graph[0].signature
        assert signature is not None
        positional, keywords = signature.in_spec.unflatten([None] * signature.in_spec.num_leaves)
        names = signature.forward_arg_names or [f"arg{n}" for n in range(len(positional))]
        names = [*names[: len(positional)], *keywords]
        self.forward_signature = inspect.Signature(
            [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        program, signature = self._program, self._program.graph_signature
        given = private.tree_leaves(self.forward_signature.bind(*args, **kwargs).args)
        if len(given) != len(signature.user_inputs):
            raise ValueError(f"exported for {len(signature.user_inputs)} inputs, got {len(given)}")
        placeholders = program.graph.find_nodes(op="placeholder")
        values = [
            _checked(node, given.pop(0), program.range_constraints)
            if spec.kind == InputKind.USER_INPUT
            else self._held(spec)
            for node, spec in zip(placeholders, signature.input_specs, strict=True)
        ]
        state = {s.arg.name for s in signature.input_specs if s.kind != InputKind.USER_INPUT}
        state |= {
            s.arg.name for s in signature.output_specs if s.kind == OutputKind.BUFFER_MUTATION
        }
        results = self.interpreter(program.graph_module, state).run(*values)
        pairs = zip(results, signature.output_specs, strict=True)
        outputs = [result for result, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]
        return program.call_spec.out_spec.unflatten(outputs)

    def _held(self, spec: Any) -> Any:
        if spec.kind == InputKind.TOKEN:
            return torch.zeros(0)
        if spec.kind not in (InputKind.PARAMETER, InputKind.BUFFER):
            return self._program.constants[spec.target]
        fqn, _, name = spec.target.rpartition(".")
        return getattr(self.get_submodule(fqn), name)


def _checked(node: torch.fx.Node, value: Any, ranges: dict[Any, Any]) -> Any:
    """Sizes and values are baked into the graph: with others it may run, and be wrong."""
    exported = node.meta.get("val")
    if isinstance(exported, Tensor) and isinstance(value, Tensor):
        # A size that was left open may have been settled while the code was traced.
        sizes = [s if isinstance(s, int) else cast(Any, s).node.expr for s in exported.shape]
        fixed = [int(s) if isinstance(s, int) or s.is_number else None for s in sizes]
        pairs = zip(fixed, value.shape, strict=False)
        if exported.dim() != value.dim() or any(a not in (None, b) for a, b in pairs):
            shape = "x".join("N" if size is None else str(size) for size in fixed)
            raise ValueError(f"{node.name} was exported for the shape {shape}")
        for axis, bounds in enumerate(map(ranges.get, sizes)):
            # torch lets 0 and 1 pass for a lower bound of 2.
            if bounds and not bounds.lower <= max(value.shape[axis], 2) <= max(bounds.upper, 2):
                span = f"from {bounds.lower} to {bounds.upper}".removesuffix(" to int_oo")
                raise ValueError(f"{node.name} was exported for the shapes {span} on axis {axis}")
    elif isinstance(exported, bool | int | float | str) and exported != value:
        raise ValueError(f"{node.name} was exported for the value {exported!r}")
    return value
