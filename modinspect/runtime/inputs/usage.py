"""What the source of a method shows of its arguments: their keys, their items and their ranks."""

import ast
import inspect
import re
from functools import partial
from string import digits
from typing import Any

from torch import Tensor, nn

from modinspect.names import all_ancestors, ancestors
from modinspect.runtime import libraries
from modinspect.runtime.inputs.documented import documented_axes
from modinspect.source import definition_of, text_at

# A tensor can be unpacked and indexed too, so only these are taken for tuples or objects.
HOLDERS = re.compile(r"(\w+_)?batch(ed_inputs)?|data|graph|samples?|inputs|features")
_SAME_VALUE = ("to", "float", "long", "cuda", "contiguous")
_DEEPEST = 3


class Usage:
    """A part of an argument has a dotted path, such as `batch.image` or `batch.0`."""

    def __init__(self, root: Any, method: str) -> None:
        self.roles: dict[str, str] = {}  # the variable that an item is unpacked into
        self.ranks: dict[str, int] = {}
        self.per_sample: set[str] = set()  # a list, with one dict for each sample
        self.by_attribute: set[str] = set()
        self.paths: dict[str, None] = {}
        self.optional: set[str] = set()  # keys that the code can do without, or writes itself
        self.either: set[str] = set()  # what the code takes as a dict or as something else
        self.layers: dict[str, nn.Module] = {}  # the layer of torch's that takes it unchanged
        function = getattr(root, method, None)
        self._texts: list[str] = []
        if (definition := _definition(function)) is not None:
            self._texts = _prose(function, definition)
            names = _parameters(definition, function)
            _Reader(self, root, {name: name for name in names}, 0).read(definition)

    def parts(self, name: str) -> list[str]:
        """The tensors that the argument is made of. It is its own only part if it is one."""
        return [name] if name in self.either else self.keys(name) or [name]

    def keys(self, name: str) -> list[str]:
        known = [path for path in self.paths if path.startswith(f"{name}.")]
        needed = [path for path in known if self.optional.isdisjoint((*ancestors(path), path))]
        holders = all_ancestors(needed)
        # Of keys that are all optional, the first and its like, such as image0 and image1.
        alike = [path for path in known if path.rstrip(digits) == known[0].rstrip(digits)]
        return [path for path in needed if path not in holders] or alike

    def axes(self, path: str) -> list[str]:
        """The words that the method's own text has for the axes of the tensor."""
        return next(filter(None, (documented_axes(text, path) for text in self._texts)), [])

    def role(self, path: str) -> str:
        """The word that says most about what the tensor holds."""
        words = [word for word in path.split(".") if not word.isdigit()]
        return self.roles.get(path, words[-1] if words else path).lower()


class _Reader(ast.NodeVisitor):
    """Follows the arguments through one function, and into the methods and layers that it calls."""

    def __init__(self, usage: Usage, owner: Any, variables: dict[str, str], depth: int) -> None:
        self._usage, self._owner, self._variables, self._depth = usage, owner, variables, depth
        self._samples: set[str] = set()  # variables that run over an argument

    def read(self, definition: ast.FunctionDef) -> None:
        for statement in definition.body:
            self.visit(statement)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if (path := self._path(node)) and isinstance(node.ctx, ast.Store):
            self._usage.optional |= {path} - self._usage.paths.keys()
        elif path:
            self._usage.paths[path] = None
            if isinstance(node.value, ast.Name) and node.value.id in self._samples:
                self._usage.per_sample.add(self._variables[node.value.id])
        self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if (path := self._path(node)) and isinstance(node.ctx, ast.Load):
            self._usage.paths[path] = None
            self._usage.by_attribute.add(path.rpartition(".")[0])
        self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> None:
        holder = self._path(node.comparators[0])
        if holder and isinstance(node.ops[0], ast.In | ast.NotIn) and (key := _key(node.left)):
            self._usage.optional |= {f"{holder}.{key}"} - self._usage.paths.keys()
        self.generic_visit(node)

    def visit_If(self, node: ast.If | ast.IfExp) -> None:
        match node.test:
            case ast.Call(func=ast.Name(id="isinstance"), args=[tested, _]):
                self._usage.either |= set(filter(None, [self._path(tested)]))
        self.generic_visit(node)

    visit_IfExp = visit_If

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit(node.value)
        for target in node.targets:
            self.visit(target)
            self._bind(target, node.value)

    def visit_For(self, node: ast.For | ast.comprehension) -> None:
        if isinstance(node.target, ast.Name) and (path := self._path(node.iter)):
            self._variables[node.target.id] = path
            self._samples.add(node.target.id)
        self.generic_visit(node)

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> None:
        for loop in node.generators:
            self.visit_For(loop)
        self.visit(node.elt)

    visit_GeneratorExp = visit_ListComp

    def visit_Call(self, node: ast.Call) -> None:
        called = node.func
        if isinstance(called, ast.Attribute) and (holder := self._path(called.value)):
            self.visit(called.value)
            if called.attr in ("get", "pop") and node.args and (key := _key(node.args[0])):
                self._usage.paths[f"{holder}.{key}"] = None
                if len(node.args) > 1:
                    self._usage.optional.add(f"{holder}.{key}")
        else:
            self._follow(node)
            self.visit(called)
        for argument in (*node.args, *node.keywords):
            self.visit(argument)

    def _follow(self, call: ast.Call) -> None:
        callee = self._member(call.func)
        owner = callee if isinstance(callee, nn.Module) else getattr(callee, "__self__", None)
        function = getattr(callee, "forward", callee)
        by_position = [None if self._is_sample(each) else self._path(each) for each in call.args]
        by_name = {keyword.arg: self._path(keyword.value) for keyword in call.keywords}
        if self._depth == _DEEPEST or not any((*by_position, *by_name.values())):
            return
        if (definition := _definition(function)) is None:
            if isinstance(callee, nn.Module) and by_position and by_position[0]:
                self._usage.layers.setdefault(by_position[0], callee)
            return
        if spread := by_name.pop(None, None):
            self._usage.paths |= dict.fromkeys(f"{spread}.{key}" for key in _keywords(callee))
        given = dict(zip(_parameters(definition, function), by_position, strict=False)) | by_name
        variables = {str(name): path for name, path in given.items() if path}
        _Reader(self._usage, owner, variables, self._depth + 1).read(definition)

    def _member(self, node: ast.expr) -> Any:
        """The layer or method that `self.a.b` stands for. No property is run to find it."""
        if isinstance(node, ast.Name):
            return self._owner if node.id == "self" else None
        holder = self._member(node.value) if isinstance(node, ast.Attribute) else None
        if not isinstance(holder, nn.Module) or not isinstance(node, ast.Attribute):
            return None
        names = (node.attr, f"_{node.attr}")  # a property mostly hands out the second
        plain = (n for n in names if not isinstance(getattr(type(holder), n, None), property))
        return getattr(holder, next(plain, ""), None)

    def _bind(self, target: ast.expr, value: ast.expr | None) -> None:
        path = self._path(value) if value else None
        if isinstance(target, ast.Name):
            self._variables.pop(target.id, None)
            self._samples.discard(target.id)
            if path:
                self._variables[target.id] = path
                if path.rpartition(".")[2].isdigit():
                    self._usage.roles.setdefault(path, target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            items = target.elts
            measured = self._measured(value)
            if measured and not any(isinstance(item, ast.Starred) for item in items):
                self._usage.ranks.setdefault(measured, len(items))
            values: list[Any] = [None] * len(items)
            if isinstance(value, ast.Tuple) and len(value.elts) == len(items):
                values = list(value.elts)
            elif value and path and _is_holder(path):
                values = [ast.Subscript(value, ast.Constant(n)) for n in range(len(items))]
                self._usage.paths |= dict.fromkeys(f"{path}.{n}" for n in range(len(items)))
            for item, inner in zip(items, values, strict=True):
                self._bind(item, inner)

    def _measured(self, node: ast.expr | None) -> str | None:
        """The path of `x` in `x.shape` or `x.size()`."""
        node = node.func if isinstance(node, ast.Call) and not node.args else node
        if isinstance(node, ast.Attribute) and node.attr in ("shape", "size"):
            return None if self._is_sample(node.value) else self._path(node.value)
        return None

    def _is_sample(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id in self._samples

    def _path(self, node: ast.expr) -> str | None:
        match node:
            case ast.Name(id=name):
                return self._variables.get(name)
            case ast.Call(func=ast.Attribute(value=inner, attr=method)) if method in _SAME_VALUE:
                return self._path(inner)
            case ast.Call(ast.Attribute(inner, "get" | "pop"), [index, *_]) if _key(index):
                return self._path(ast.Subscript(inner, index))
            case ast.Subscript(value=inner, slice=index) if holder := self._path(inner):
                number = index.value if isinstance(index, ast.Constant) else None
                is_item = type(number) is int and holder.endswith("batch")
                is_item = is_item or (type(number) is int and f"{holder}.0" in self._usage.paths)
                return f"{holder}.{index.value}" if is_item or _key(index) else None  # type: ignore[attr-defined]
            case ast.Attribute(value=inner, attr=name) if holder := self._path(inner):
                is_field = not any(hasattr(kind, name) for kind in (Tensor, dict, list))
                return f"{holder}.{name}" if is_field and _is_holder(holder) else None
        return None


def _is_holder(path: str) -> bool:
    return bool(HOLDERS.fullmatch(path)) or path.rpartition(".")[2].isdigit()


def _key(node: ast.expr) -> str | None:
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return str(node.value) if is_text and "." not in str(node.value) else None  # type: ignore[attr-defined]


def _keywords(callee: Any) -> list[str]:
    """What `callee(**batch)` needs in a batch."""
    library, model = libraries.behind(callee) if isinstance(callee, nn.Module) else (None, callee)
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    described = library.described_inputs(model)[:1] if library else []
    names = [spec.name for specs in described for spec in specs if spec.name]
    plain = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return names + [p.name for p in plain if p.default is p.empty or p.name == "labels"]


def _definition(function: Any) -> ast.FunctionDef | None:
    """None for torch's own code, which holds nothing of interest, and where there is no source."""
    is_python = inspect.ismethod(function) or inspect.isfunction(function)
    code = getattr(inspect.unwrap(function), "__code__", None) if is_python else None
    if code is None or str(function.__module__).startswith("torch."):
        return None
    return definition_of(code)


def _prose(function: Any, definition: ast.FunctionDef) -> list[str]:
    """Where a function may describe its arguments: its header, its docstring and its comments."""
    text = partial(text_at, inspect.unwrap(function).__code__.co_filename, definition.lineno)
    header, lines = text(definition.body[0].lineno - 1), text(definition.end_lineno).splitlines()
    comments = (line.strip("# ") for line in lines if line.lstrip().startswith("#"))
    return [header, inspect.cleandoc(function.__doc__ or ""), "\n".join(comments)]


def _parameters(definition: ast.FunctionDef, function: Any) -> list[str]:
    arguments = definition.args
    names = [each.arg for each in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)]
    return names[1:] if inspect.ismethod(function) else names
