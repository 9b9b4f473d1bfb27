"""Which of a project's classes fits stored weights, and which of its arguments the shapes tell."""

import ast
import re
from collections import defaultdict
from pathlib import Path

from msgspec import Struct

from modinspect.recognition.project import Class, Project, last_name
from modinspect.recognition.shapes import Shapes, readings, without_wrappers

_MODULE_BASES = ("Module", "Sequential", "ModuleList", "ModuleDict", "Model", "ModelMixin")
_MOST_DEPTH = 8
_WIDTH = re.compile(
    r"(^|\.)(n_embd|d_model|dim|width|(embed|embedding|emb|hidden|model)_(dim|size))$"
)
_HEADS = re.compile(r"(?:n_?|num_|num_attention_)?heads?")
_USUAL_HEAD = 64
_MAKES_A_TENSOR = ("zeros", "ones", "empty", "randn", "rand")
# torch.nn's layers: each leading argument's name, with the tensor and the axis that hold it.
_LAYERS = {
    r"Linear": (("in_features", "weight", 1), ("out_features", "weight", 0)),
    r"Conv\dd": (("in_channels", "weight", 1), ("out_channels", "weight", 0)),
    r"ConvTranspose\dd": (("in_channels", "weight", 0), ("out_channels", "weight", 1)),
    r"Embedding(Bag)?": (("num_embeddings", "weight", 0), ("embedding_dim", "weight", 1)),
    r"BatchNorm\dd": (("num_features", "running_mean", 0),),
    r"LayerNorm": (("normalized_shape", "weight", 0),),
    r"(LSTM|GRU|RNN)": (("input_size", "weight_ih_l0", 1), ("hidden_size", "weight_hh_l0", 1)),
    r"MultiheadAttention": (("embed_dim", "out_proj.weight", 0),),
}


class OwnClass(Struct, frozen=True):
    path: Path
    name: str
    init: dict[str, int]  # the arguments that shapes tell, where they are not the defaults
    needs: tuple[str, ...]  # those that they do not tell, and that have no default
    assumed: tuple[str, ...] = ()  # the numbers of heads in `init`, which shapes do not tell


def own_classes(stored: Shapes, weights: Path | None) -> list[OwnClass]:
    """The class that fits best, or several that fit equally."""
    project, fits = Project(weights), []
    for _, shapes in readings(without_wrappers(stored)):
        words = {key.partition(".")[0].rstrip("0123456789") or "Sequential" for key in shapes}
        for candidate in project.classes_mentioning(words):
            fit = _Fit(project, candidate, 0)
            if fit.is_module() and fit.takes(shapes) and fit.agreed > 2 * fit.doubted:
                fits.append(fit)
    best = min((fit.rank() for fit in fits), default=None)
    found = [fit.own_class() for fit in fits if fit.rank() == best]
    return sorted(found, key=lambda own: len(own.needs))


class _Fit:
    """Counts what a class's source and the stored shapes agree on.

    What a branch or a computed name could explain is doubted. A size that differs refutes it.
    """

    def __init__(self, project: Project, cls: Class, depth: int) -> None:
        self.project, self.cls, self.depth = project, cls, depth
        self.agreed = self.doubted = 0
        self.refuted = False
        self.sizes: dict[str, int] = {}
        self.lineage = [cls]
        for each in self.lineage:
            bases = filter(None, (project.named(base, each) for base in each.bases))
            self.lineage += [base for base in bases if base not in self.lineage]
        self.attributes = {k: v for c in reversed(self.lineage) for k, v in c.attributes.items()}
        self.parameters = next((c.parameters for c in self.lineage if c.parameters is not None), {})

    def is_module(self) -> bool:
        bases = [base for each in self.lineage for base in each.bases]
        has_forward = bool(bases) and any(each.has_forward for each in self.lineage)
        return has_forward or any(base.endswith(_MODULE_BASES) for base in bases)

    def takes(self, shapes: Shapes) -> bool:
        """Whether every key begins with one of its attributes, and no shape refutes it."""
        children = _children(shapes)
        starts = tuple(name[:-1] for name in self.attributes if name[1:].endswith("*"))
        is_list = any(b in ("Sequential", "ModuleList") for c in self.lineage for b in c.bases)
        for name, inner in children.items():
            if name in self.attributes:
                self.agreed += 1
                # With several assignments, a branch decides what it is.
                if len(values := self.attributes[name]) == 1:
                    self._compare(values[0], inner)
            elif name.startswith(starts):
                self.agreed += 1
            elif "*" in self.attributes or (is_list and name.isdigit()):
                self.doubted += 1
            else:
                return False
        for name, values in self.attributes.items():
            is_layer = all(isinstance(v, ast.Call) and _places(v) for v in values)
            self.doubted += is_layer and name not in children and not name.endswith("*")
        return not self.refuted

    def rank(self) -> tuple[int, int]:
        return self.doubted, -self.agreed

    def own_class(self) -> OwnClass:
        defaults = {name: getattr(value, "value", None) for name, value in self.parameters.items()}
        init = {n: self.sizes[n] for n in defaults if self.sizes.get(n, defaults[n]) != defaults[n]}
        init |= {name: size for name, size in self.sizes.items() if "." in name}
        heads = self._heads(init)
        init |= heads
        told = {name.partition(".")[0] for name in init}
        needs = (n for n, value in self.parameters.items() if value is None and n not in told)
        return OwnClass(self.cls.path, self.cls.name, init, tuple(needs), tuple(heads))

    def _heads(self, init: dict[str, int]) -> dict[str, int]:
        """A number of heads that divides the width, where the default does not or there is none."""
        width = next((size for name, size in init.items() if _WIDTH.search(name)), None)
        if not width:
            return {}
        text = self.project.text_of(self.cls)
        names = [name for name in self.parameters if _HEADS.fullmatch(name)]
        for holder in {name.partition(".")[0] for name in init if "." in name}:
            names += re.findall(rf"\b{holder}\.{_HEADS.pattern}\b", text)[:1]
        heads = {}
        for name in names:
            stated = re.search(rf"\b{name.rpartition('.')[2]}(?:: *int)? *= *([1-9]\d*)", text)
            if name not in self.sizes and (not stated or width % int(stated[1])):
                heads[name] = width // _USUAL_HEAD if width % _USUAL_HEAD == 0 else 1
        return heads

    def _compare(self, value: ast.expr, shapes: Shapes) -> None:
        if not isinstance(value, ast.Call) or self.depth > _MOST_DEPTH:
            return
        kind = last_name(value.func)
        if kind in ("Sequential", "ModuleList"):
            self._compare_list(value.args, _children(shapes))
        elif kind == "ModuleDict":
            children = _children(shapes)
            for name, item in _items(value.args):
                self._compare(item, children.get(name, {}))
        elif kind == "Parameter" and value.args:
            self._compare_tensor(value.args[0], shapes.get("", ()))
        elif places := _places(value):
            bias = next((k.value for k in value.keywords if k.arg == "bias"), None)
            if "weight" in shapes and (switch := self._parameter(bias)):
                self.sizes.setdefault(switch, "bias" in shapes)
            self.doubted += places[0][1] not in shapes
            self.refuted |= "weight" in shapes and _rank(kind) not in (None, len(shapes["weight"]))
            grouped = len(value.args) > 6 or any(k.arg == "groups" for k in value.keywords)
            for at, (name, tensor, axis) in enumerate(places):
                if axis < len(shapes.get(tensor, ())) and not (grouped and axis == 1):
                    self._compare_size(_argument(value, at, name), shapes[tensor][axis])
        elif child := self.project.named(kind, self.cls):
            fit = _Fit(self.project, child, self.depth + 1)
            if not fit.takes(shapes):
                # It may inherit from a library's class, or be a namesake of the one that is meant.
                self.doubted += 1
                self.refuted |= fit.refuted and child.path == self.cls.path
            else:
                self.agreed, self.doubted = self.agreed + fit.agreed, self.doubted + fit.doubted
                for name, size in fit.sizes.items():
                    parameter, _, field = name.partition(".")
                    given = _argument(value, list(fit.parameters).index(parameter), parameter)
                    self._compare_size(
                        ast.Attribute(given, field) if given and field else given, size
                    )

    def _compare_tensor(self, made: ast.expr, shape: tuple[int, ...]) -> None:
        if isinstance(made, ast.Call) and last_name(made.func) in _MAKES_A_TENSOR and made.args:
            sizes = getattr(made.args[0], "elts", made.args)
            if len(sizes) == len(shape) and not any(isinstance(s, ast.Starred) for s in sizes):
                for written, size in zip(sizes, shape, strict=True):
                    if name := self._parameter(written):
                        self.sizes.setdefault(name, size)

    def _compare_list(self, items: list[ast.expr], children: dict[str, Shapes]) -> None:
        match items:
            case [ast.List(inner)] | [ast.Starred(ast.List(inner))]:
                self._compare_list(inner, children)
            case [ast.Starred(inner)]:
                self._compare_list([inner], children)
            case [ast.ListComp(item, [loop]) | ast.GeneratorExp(item, [loop])]:
                self._compare(item, children.get("0", {}))
                match loop.iter:
                    case ast.Call(ast.Name("range"), [length]) if not loop.ifs:
                        self._compare_size(length, len(children))
            case _ if not any(isinstance(item, ast.Starred) for item in items):
                for at, item in enumerate(items):
                    self._compare(item, children.get(str(at), {}))

    def _compare_size(self, written: ast.expr | None, size: int) -> None:
        if isinstance(written, ast.Constant) and type(written.value) is int:
            self.agreed += written.value == size
            self.refuted |= written.value != size
        elif name := self._parameter(written):
            self.sizes.setdefault(name, size)

    def _parameter(self, written: ast.expr | None) -> str | None:
        """The argument, or the field of one, that an expression stands for unchanged."""
        match written:
            case ast.Name(name) if name in self.parameters:
                return None if any(name in each.changed for each in self.lineage) else name
            case ast.Attribute(ast.Name("self"), name):
                match self.attributes.get(name):
                    case [ast.Name() as value]:
                        return self._parameter(value)
            case ast.Attribute(owner, field) if outer := self._parameter(owner):
                return f"{outer}.{field}"
        return None


def _children(shapes: Shapes) -> dict[str, Shapes]:
    children: dict[str, Shapes] = defaultdict(dict)
    for key, shape in shapes.items():
        name, _, rest = key.partition(".")
        children[name][rest] = shape
    return children


def _items(arguments: list[ast.expr]) -> list[tuple[str, ast.expr]]:
    """The keys and values of `{"a": x}` or `dict(a=x)`."""
    match arguments:
        case [ast.Dict(keys, values)]:
            pairs = zip(keys, values, strict=True)
            return [(str(key.value), item) for key, item in pairs if isinstance(key, ast.Constant)]
        case [ast.Call(ast.Name("dict"), [], keywords)]:
            return [(keyword.arg, keyword.value) for keyword in keywords if keyword.arg]
    return []


def _places(call: ast.Call) -> tuple[tuple[str, str, int], ...]:
    kind = last_name(call.func)
    return next((places for name, places in _LAYERS.items() if re.fullmatch(name, kind)), ())


def _rank(layer: str) -> int | None:
    """The dimensions of its weight, where they are fixed."""
    if convolution := re.fullmatch(r"Conv(Transpose)?(\d)d", layer):
        return 2 + int(convolution[2])
    return 2 if layer in ("Linear", "Embedding") else None


def _argument(call: ast.Call, at: int, name: str) -> ast.expr | None:
    if at < len(call.args):
        return call.args[at]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
