"""The arguments of a method as named tensors: which are needed, their shapes, and their nesting."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from msgspec.structs import replace
from torch import jit

from modinspect.names import ancestors, parent
from modinspect.runtime.inputs.attempts import Attempt
from modinspect.runtime.inputs.documented import with_axes
from modinspect.runtime.inputs.layers import Layers
from modinspect.runtime.inputs.roles import (
    CONTEXT,
    EDGES,
    LENGTHS,
    MASK,
    NODES,
    TARGETS,
    Roles,
    in_batch,
)
from modinspect.runtime.inputs.signature import Argument, Signature
from modinspect.runtime.inputs.usage import Usage
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.specs import BATCH, SAMPLE_RATE, Spec, Specs
from modinspect.runtime.model.tree import Tree

UNKNOWN_KEY = "input"  # of a dict, until the model has asked for one

_PLAIN_VALUES: dict[str, object] = {"int": 1, "float": 1.0, "bool": False, "none": None}
_NAMED_VALUES = {
    r"(batch|dataloader|optimizer)_(idx|index|nb)": 0,
    r"sr|sampl\w*_rate": SAMPLE_RATE,
    r"temperature|\w*_(prob|ratio)": 0.5,
}
_STATE = re.compile(r"^(h|h0|hx|hidden|hidden_state|state)$")
# Such an argument steers or replaces a part of the model. It never brings another into play.
_STEERING = re.compile(
    r"cache|past_|^mems?$|position|pos_|inputs_embeds|residual|return_|output_|kwargs|^num_|size$"
    r"|bias$|weights?$|prob$|scale$|rotary|prev_"
)


class Record(dict[str, Any]):
    """A batch whose keys the model reads as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]


class Arguments:
    """`settled` are the names for which the user has given a value or a shape."""

    def __init__(
        self, root: Any, method: str, signature: Signature, settled: Collection[str]
    ) -> None:
        self._signature, self._usage = signature, Usage(root, method)
        self._by_name = {argument.name: argument for argument in signature.arguments}
        self._settled = set(settled)
        self.layers = Layers(Tree(root))
        self._roles = Roles(self.layers)
        self.role = self._usage.role

        begun = {name.partition(".")[0] for name in settled}
        unset = [a for a in signature.arguments if a.required and a.name not in begun]
        self.plain: dict[str, Any] = {}
        for argument in unset:
            named = (v for names, v in _NAMED_VALUES.items() if re.fullmatch(names, argument.name))
            if (value := next(named, _PLAIN_VALUES.get(argument.kind, ...))) is not ...:
                self.plain[argument.name] = value
        if self.layers.is_recurrent and not isinstance(root, jit.ScriptModule):
            # A recurrent layer makes its own first state.
            later = (a for a in unset if a is not signature.arguments[0])
            self.plain |= {a.name: None for a in later if _STATE.search(a.name)}
        wanted = [a for a in signature.arguments if a.required or a.name in begun]
        wanted = [a for a in wanted if a.name not in self.plain and a.name not in settled]
        self.unguessable = [a.name for a in wanted if a in unset and not self._is_guessable(a)]
        parts = (path for argument in wanted for path in self.parts(argument.name))
        self.needed = [path for path in parts if self._settled.isdisjoint((*ancestors(path), path))]
        if any(name.partition(".")[2] for name in settled):
            self.needed = [path for path in self.needed if not path.endswith(f".{UNKNOWN_KEY}")]

    def parts(self, name: str) -> list[str]:
        """The names of the tensors that make up the argument."""
        parts, argument = self._usage.parts(name), self._by_name.get(name)
        kind = argument.kind if argument else "tensor"
        if TARGETS.search(name) and (kind == "dicts" or f"{name}.boxes" in parts):
            return list(dict.fromkeys(f"{name}.boxes" if p == name else p for p in parts))
        is_observed = hasattr(self.layers.stated.space("observation_space"), "keys")
        if parts == [name] and (kind in ("dict", "dicts") or (is_observed and "obs" in name)):
            return self.keys_of(name)
        if parts == [name] and kind == "tuple":
            return [f"{name}.0", f"{name}.1"]
        return parts

    def keys_of(self, name: str) -> list[str]:
        """The parts of an argument that is known to be a dict."""
        spaces = getattr(self.layers.stated.space("observation_space"), "spaces", None)
        if isinstance(spaces, dict) and "." not in name:
            return [f"{name}.{key}" for key in spaces]
        return self._usage.keys(name) or [f"{name}.{UNKNOWN_KEY}"]

    def other_keys(self, holder: str) -> list[str]:
        """Those that the code reads from a dict, whether or not it can do without them."""
        return [path.rpartition(".")[2] for path in self._usage.paths if parent(path) == holder]

    def is_real(self, path: str) -> bool:
        """As opposed to the key that stands in for one that the model has yet to ask for."""
        return not path.endswith(f".{UNKNOWN_KEY}") or path in self._usage.paths

    def takes_keyword(self, name: str) -> bool:
        return name in self._by_name or self._signature.more_keywords

    def is_passed_on(self, name: str) -> bool:
        """Whether a keyword of this name would go to `**kwargs`."""
        is_new = name.isidentifier() and name not in self._by_name and name not in self._settled
        return is_new and self._signature.more_keywords

    def absent(self, specs: Specs) -> list[str]:
        """The optional arguments that could hold tensors, and that nothing has filled."""
        filled = {
            str(name).partition(".")[0] for name in (*self._settled, *(s.name for s in specs))
        }
        optional = (a for a in self._signature.arguments if a.may_be_tensor and not a.required)
        return [argument.name for argument in optional if argument.name not in filled]

    def ways_in(self, specs: Specs) -> list[str]:
        """The absent arguments that may bring another part of the model into play."""
        others = (_STEERING, _STATE, MASK, LENGTHS)
        return [name for name in self.absent(specs) if not any(p.search(name) for p in others)]

    def added(self, name: str, after: Attempt) -> Specs:
        """The specs of a try, with a guess at one more argument."""
        return self.with_paths(after.specs, self.parts(name), after)

    def starts(self, given: Specs, paths: list[str]) -> list[Specs]:
        """The given specs and a guess for each path, once for each form of the first input."""
        if given or not paths:
            return [self.with_paths(given, paths)]
        # Lengths describe another input, so they cannot lead.
        first, *others = sorted(paths, key=lambda path: bool(LENGTHS.search(self.role(path))))
        return [self.with_paths((lead,), others) for lead in self._leading(first, others)]

    def with_paths(self, specs: Specs, paths: Iterable[str], after: Attempt | None = None) -> Specs:
        paths = list(paths)
        if specs and any(EDGES.search(self.role(path)) for path in paths):
            specs = (self.as_nodes(specs[0]), *specs[1:])
        for path in paths:
            choices = self.choices(path, specs, after) if specs else self._leading(path, paths)
            specs = (*specs, choices[0])
        return specs

    def as_nodes(self, spec: Spec) -> Spec:
        """A graph's first input has a row for each node, and no batch."""
        return in_batch(spec, NODES) if spec.name and spec.name not in self._settled else spec

    def choices(self, path: str, specs: Specs, after: Attempt | None = None) -> list[Spec]:
        """For an input beside the first of `specs`, with what the try `after` has shown."""
        role, lead = self.role(path), specs[0]
        boxes = next((spec for spec in specs if spec.name == f"{parent(path)}.boxes"), None)
        if boxes and re.search("labels|masks|classes", role):
            shape = boxes.shape[:2] + (lead.shape[-2:] if "masks" in role else ())
            return [Spec(path, shape, "uint8" if "masks" in role else "int64")]
        waiting = self.layers.first_inputs(after.waiting) if after else []
        output = after.output_shape if after else None
        is_awaited = CONTEXT.search(role) or role.startswith("edge_")
        if after and after.failing_module is not None and is_awaited:
            waiting = self.layers.first_inputs([after.failing_module]) + waiting
        taken = self._taken_as(path)
        choices = self._roles.following(role, lead, output=output, waiting=taken + waiting)
        if not any(EDGES.search(self.role(str(name))) for name in (path, *(s.name for s in specs))):
            batch = (lead.shape or (BATCH,))[lead.stretch == (0,)]
            choices = self._as_documented(path, choices, batch)
        rank = self._usage.ranks.get(path)
        choices.sort(key=lambda spec: rank is not None and len(spec.shape) != rank)
        return [replace(spec, name=path) for spec in choices]

    def assembled(self, named: Mapping[str, Any]) -> tuple[Inputs, dict[str, Any]]:
        """The call, and what each name became in it: a tensor, or a list of its samples."""
        tree: dict[str, Any] = {}
        leaves = dict(named)
        for path, value in named.items():
            argument = self._by_name.get(path)
            is_list = argument and argument.kind == "tensors" and hasattr(value, "shape")
            if is_list or self._is_per_sample(parent(path), named):
                leaves[path] = list(value)
            *holders, last = path.split(".")
            holder = tree
            for key in holders:
                inner = holder[key] = dict(holder.get(key) or {})
                holder = inner
            holder[last] = leaves[path]
        nested = {name for path in named for name in ancestors(path)}

        def built(path: str, value: Any) -> Any:
            if path not in nested:
                return value
            parts = {key: built(f"{path}.{key}", inner) for key, inner in value.items()}
            if self._is_per_sample(path, named):
                return [
                    dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=False)
                ]
            if all(str(key).isdigit() for key in parts):
                items = [parts.get(str(n)) for n in range(max(map(int, parts)) + 1)]
                is_tuple = path in self._by_name and self._by_name[path].kind == "tuple"
                return tuple(items) if is_tuple else items
            return Record(parts) if path in self._usage.by_attribute else parts

        return self._signature.arrange({n: built(n, v) for n, v in tree.items()}), leaves

    def _leading(self, path: str, others: list[str]) -> list[Spec]:
        rank, roles = self._usage.ranks.get(path), [self.role(other) for other in others]
        choices = self._roles.leading(self.role(path), rank, roles, self._taken_as(path))
        if not any(map(EDGES.search, roles)):
            choices = self._as_documented(path, choices, BATCH)
        return [replace(spec, name=path) for spec in choices]

    def _taken_as(self, path: str) -> list[Spec]:
        """What the layer asks for to which the method hands this input."""
        layer = self._usage.layers.get(path)
        return self.layers.first_inputs(Tree(layer).modules, most=1) if layer is not None else []

    def _as_documented(self, path: str, choices: list[Spec], batch: int) -> list[Spec]:
        """A documented shape comes first where the best guess has another number of axes."""
        if not (words := self._usage.axes(path)):
            return choices
        spec = with_axes(words, choices[0], self.layers.stated, batch)
        literal = (axis for axis, word in enumerate(words) if word.isdigit())
        agrees = len(words) == len(choices[0].shape) and all(
            spec.shape[axis] == choices[0].shape[axis] for axis in literal
        )
        return list(dict.fromkeys([*choices[:agrees], spec, *choices]))

    def _is_per_sample(self, path: str, named: Collection[str]) -> bool:
        """A detector's targets are a list, with a dict for each image."""
        is_annotated_so = path in self._by_name and self._by_name[path].kind == "dicts"
        has_boxes = TARGETS.search(self.role(path)) and f"{path}.boxes" in named
        return bool(path and (is_annotated_so or has_boxes or path in self._usage.per_sample))

    def _is_guessable(self, argument: Argument) -> bool:
        return argument.kind != "other" or self._usage.parts(argument.name) != [argument.name]
