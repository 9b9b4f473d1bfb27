"""From a raw recording to a GraphModule that is called as the model is."""

import dataclasses
import keyword
import operator
import re
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from modinspect.report.cost import Phase
from modinspect.runtime.graphs.attributes import Attributes
from modinspect.runtime.graphs.tags import tags
from modinspect.runtime.graphs.taping import Tape
from modinspect.runtime.graphs.tidying import detach_as_no_grad_did, drop_bookkeeping
from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.model.tree import Tree, type_name

_CONSTANTS = (type(None), bool, int, float, str)
_DRAWS_COTANGENT = torch.ops.aten.randn_like.default


class Assembly:
    """`module` takes the `arguments`, then one tensor for each of `cotangents`."""

    def __init__(self, recording: Tape, tree: Tree, arguments: dict[str, Any]) -> None:
        self._recording = recording
        self._graph = fx.Graph()
        self.module = fx.GraphModule(nn.Module(), self._graph, type_name(tree.modules[0]))
        self.module.training = getattr(tree.modules[0], "training", True)
        self.attributes = Attributes(self.module, tree)
        self.cotangents: list[Tensor] = []
        self._holders: dict[int, fx.Node] = {}  # by id() of an input or an attribute
        self._copies: dict[fx.Node, fx.Node] = {}

        raw = recording.raw.graph
        self._sources = dict(zip(raw.find_nodes(op="placeholder"), recording.sources, strict=True))
        drop_bookkeeping(raw, recording.origins)
        self._add_placeholders(arguments)
        for node in raw.nodes:
            if node.op == "call_function" and node not in self._copies:
                self._add_operator(node)
        self._add_output(raw.output_node())
        origins = recording.origins.items()
        detach_as_no_grad_did(
            self.module, {self._copies.get(node) for node, origin in origins if origin.without_grad}
        )
        self.module.recompile()

    def _add_placeholders(self, arguments: dict[str, Any]) -> None:
        placeholders = [self._placeholder(name, "forward") for name in arguments]
        for node in self._recording.raw.graph.find_nodes(
            op="call_function", target=_DRAWS_COTANGENT
        ):
            if self._recording.origins[node].attribution is None:
                self._copies[node] = self._placeholder(
                    f"cotangent{len(self.cotangents)}", "backward"
                )
                self.cotangents.append(node.meta["val"])
                self._copies[node].meta["val"] = node.meta["val"]
        values = {id(tensor): node.meta.get("val") for node, tensor in self._sources.items()}
        for placeholder, value in zip(placeholders, arguments.values(), strict=True):
            self._unpack(placeholder, value)
        for key, node in self._holders.items():
            node.meta["val"] = values[key]

    def _placeholder(self, name: str, phase: Phase) -> fx.Node:
        name = re.sub(r"\W", "_", f"arg{name}" if name[:1].isdigit() else name)
        node = self._graph.placeholder(name + "_" * (keyword.iskeyword(name) or name == "self"))
        node.meta.update(tags(None, phase))
        return node

    def _unpack(self, node: fx.Node, value: Any) -> None:
        """Reach the tensors inside an argument. All else in it is fixed in the graph."""
        if isinstance(value, Tensor):
            self._holders.setdefault(id(value), node)
            return
        for get, key, inner in _parts(value):
            if all_tensors(inner):
                self._unpack(self._glue(get, (node, key)), inner)

    def _glue(self, function: Any, args: tuple[Any, ...], kwargs: Any = None) -> fx.Node:
        node = self._graph.call_function(function, args, kwargs)
        node.meta.update(tags(None, "forward"))
        return node

    def _add_operator(self, node: fx.Node) -> None:
        origin = self._recording.origins[node]
        made = tags(origin.frame, origin.phase)
        copy = self._graph.node_copy(node, lambda source: self._copy_of(source, made))
        copy.meta.update(made)
        self._copies[node] = copy

    def _copy_of(self, node: fx.Node, reader: dict[str, Any]) -> fx.Node:
        """An attribute gets its one node just ahead of the first operator that reads it."""
        if node in self._copies:
            return self._copies[node]
        if node in self._sources:
            value, stem = self._sources[node], "_tensor_constant"
        else:
            value = getattr(self._recording.raw, str(node.target))
            stem = str(node.target).rstrip("0123456789")
        if id(value) not in self._holders:
            target = self.attributes.target(value, stem)
            holder = self._holders[id(value)] = self._graph.create_node("get_attr", target)
            fqn = self.attributes.owners.get(target, reader["fqn"])
            shaped = node.meta.get("val", value) if isinstance(value, Tensor) else None
            holder.meta.update(fqn=fqn, phase=reader["phase"], val=shaped)
        return self._holders[id(value)]

    def _add_output(self, raw: fx.Node) -> None:
        recording, outside = self._recording, tags(None, "forward")
        pairs = zip(recording.results, cast(list[fx.Node], raw.args[0]), strict=True)
        nodes = {id(tensor): self._copy_of(node, outside) for tensor, node in pairs}
        result = self._packed(recording.output, nodes)
        if recording.gradients:
            named = {self._name(tensor): nodes[id(grad)] for tensor, grad in recording.gradients}
            result, outside = (result, named), tags(None, "backward")
        self._graph.output(result).meta.update(outside)

    def _name(self, tensor: Tensor) -> str:
        holder = self._holders.get(id(tensor))
        if holder is None or holder.op == "get_attr":
            return self.attributes.target(tensor)
        return str(holder.target) if holder.op == "placeholder" else holder.name

    def _packed(self, value: Any, nodes: dict[int, fx.Node]) -> Any:
        """The model's output, of nodes. An object that cannot be rebuilt gives its tensors."""
        if isinstance(value, Tensor):
            return nodes[id(value)]
        if isinstance(value, _CONSTANTS):
            return value
        parts = {key: self._packed(inner, nodes) for _, key, inner in _parts(value)}
        if _is_rebuildable(value):
            return self._glue(type(value), (), parts)
        if isinstance(value, Mapping) or dataclasses.is_dataclass(value):
            return parts
        if isinstance(value, list):
            return list(parts.values())
        if isinstance(value, tuple):
            items = tuple(parts.values())
            return self._glue(type(value), items) if hasattr(value, "_fields") else items
        return [nodes[id(tensor)] for tensor in all_tensors(value)] or None


def _parts(value: Any) -> list[tuple[Any, Any, Any]]:
    """For each part of a container: the function that gets it, its key, and the part."""
    if isinstance(value, Mapping):
        items = [(key, inner) for key, inner in value.items() if isinstance(key, _CONSTANTS)]
        return [(operator.getitem, key, inner) for key, inner in items]
    if isinstance(value, tuple | list):
        return [(operator.getitem, index, inner) for index, inner in enumerate(value)]
    if dataclasses.is_dataclass(value):
        return [(getattr, f.name, getattr(value, f.name)) for f in dataclasses.fields(value)]
    return []


def _is_rebuildable(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and all(f.init for f in dataclasses.fields(value))
