"""Works out from its source what a constructor would build. None of the user's code runs.

This follows a small part of Python. The only real calls are to the layers of torch.nn, on the meta
device, and to the functions and methods that are listed here. All else has an unknown result.
"""

import ast
import inspect
import math
import operator
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn

from modinspect.recognition.project import Project

_MOST_STEPS, _STEPS_A_LAYER, _MOST_ITEMS = 500_000, 20, 10_000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Pow: operator.pow,
    ast.USub: operator.neg, ast.Not: operator.not_, ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Is: operator.is_, ast.IsNot: operator.is_not,
    ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b,
}  # fmt: skip
_PURE: tuple[Callable[..., Any], ...] = (
    len, int, float, bool, str, list, tuple, dict, min, max, sum, abs, round, any, all, range, zip,
    enumerate, reversed, isinstance, math.ceil, math.floor, math.sqrt, math.log2, OrderedDict,
    deepcopy, torch.zeros, torch.ones, torch.empty, torch.randn, torch.rand, torch.arange,
    torch.tensor, torch.tril, torch.triu, torch.eye, torch.full,
)  # fmt: skip
_FUNCTIONS = {function.__name__: function for function in _PURE}
_FUNCTIONS |= dict.fromkeys(("Tensor", "FloatTensor"), torch.empty)
_BUILDS = ("append", "extend", "insert", "add_module", "register_buffer", "register_parameter")
_METHODS = (*_BUILDS, "get", "items", "keys", "values", "lower", "view", "unsqueeze", "transpose")
_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict", "ParameterList")


class Unsure(Exception):
    """What would be built depends on something that the source alone does not tell."""


class Unknown:
    def __bool__(self) -> bool:
        raise Unsure


UNKNOWN = Unknown()


class Outside(Struct):
    """Something that is imported from beyond the project, by the last part of its name."""

    name: str


class Scope(Struct):
    path: Path
    names: dict[str, Any]
    owner: "Defined | None" = None  # the class whose method this is


class Defined(Struct, eq=False):
    """A class or function of the project."""

    node: ast.ClassDef | ast.FunctionDef
    scope: Scope


class _Returned(Exception):
    pass


class Evaluator:
    """All its calls share one budget of steps."""

    def __init__(self, project: Project) -> None:
        self.project, self._left = project, _MOST_STEPS
        self._classes: dict[type, Defined] = {}

    def built(self, maker: Defined, arguments: dict[str, Any]) -> Any:
        with torch.device("meta"):
            return self._call(maker, [], arguments)

    def lookup(self, name: str, scope: Scope) -> Any:
        if name in scope.names:
            return scope.names[name]
        path, node = self.project.definition(name, scope.path)
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            return Defined(node, Scope(path, {}))
        if isinstance(node, ast.expr):
            return self.value(node, Scope(path, {}))
        return _FUNCTIONS.get(node, Outside(node))

    def lineage(self, cls: Defined) -> list[Any]:
        """The class and its bases, of which those from outside end their line."""
        self._spend()
        bases = (self.value(base, cls.scope) for base in getattr(cls.node, "bases", ()))
        lines = (self.lineage(base) if type(base) is Defined else [base] for base in bases)
        return [cls, *(base for line in lines for base in line)]

    def member(self, lineage: list[Any], name: str) -> Any:
        """A method or a class's variable. None if the project's own classes have none."""
        for cls in (each for each in lineage if type(each) is Defined):
            for node in cls.node.body:
                match node:
                    case ast.FunctionDef() if node.name == name:
                        return Defined(node, Scope(cls.scope.path, {}, cls))
                    case ast.Assign([ast.Name(found)], value) | ast.AnnAssign(
                        ast.Name(found), _, ast.expr() as value
                    ) if found == name:
                        return self.value(value, cls.scope)
        return None

    def value(self, node: ast.expr | None, scope: Scope) -> Any:
        self._spend()
        value = partial(self.value, scope=scope)
        match node:
            case None:
                return None
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return self.lookup(name, scope)
            case ast.Attribute(ast.Call(ast.Name("super")), "__init__") if scope.owner:
                return partial(self._initialise, self.lineage(scope.owner)[1:], scope.names[""])
            case ast.Attribute(owner, name):
                return self._attribute(value(owner), name)
            case ast.Call(function, args, keywords):
                named: dict[str, Any] = {}
                for keyword in keywords:
                    given = value(keyword.value)
                    named |= {keyword.arg: given} if keyword.arg else dict(given)
                return self._call(value(function), self._items(args, scope), named)
            case ast.List(items):
                return self._items(items, scope)
            case ast.Tuple(items):
                return tuple(self._items(items, scope))
            case ast.Dict(keys, values):
                return dict(zip(map(value, keys), map(value, values), strict=True))
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops):
                if value(loops[0].iter) is UNKNOWN:
                    return UNKNOWN
                return [self.value(item, inner) for inner in self._rounds(loops, scope)]
            case ast.IfExp(test, then, otherwise):
                return value(then if value(test) else otherwise)
            case ast.BoolOp(kind, [*firsts, last]):
                for first in map(value, firsts):
                    if first is UNKNOWN or bool(first) == isinstance(kind, ast.Or):
                        return first
                return value(last)
            case ast.UnaryOp(kind, operand):
                return _operate(kind, value(operand))
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
                return _operate(kind, value(left), value(right))
            case ast.Slice(start, stop, step):
                return slice(value(start), value(stop), value(step))
            case ast.Subscript(holder, index):
                held, at = value(holder), value(index)
                return UNKNOWN if _is_unknown(held, at) else held[at]
            case ast.JoinedStr(parts):
                texts = [*map(value, parts)]
                return UNKNOWN if _is_unknown(*texts) else _bounded("".join(map(str, texts)))
            case ast.FormattedValue(inner, _, None):
                return value(inner)
        return UNKNOWN

    def _spend(self, steps: int = 1) -> None:
        self._left -= steps
        if self._left < 0:
            raise Unsure

    def _items(self, nodes: list[ast.expr], scope: Scope) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            is_starred = isinstance(node, ast.Starred)
            value = self.value(node.value if isinstance(node, ast.Starred) else node, scope)
            items += value if is_starred else [value]
        _bounded(items)
        return items

    def _rounds(self, loops: list[ast.comprehension], scope: Scope) -> Iterator[Scope]:
        if not loops:
            yield scope
            return
        inner = Scope(scope.path, dict(scope.names), scope.owner)
        for item in self.value(loops[0].iter, scope):
            self._assign(loops[0].target, item, inner)
            if all(self.value(test, inner) for test in loops[0].ifs):
                yield from self._rounds(loops[1:], inner)

    def _attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is Outside:
            return _FUNCTIONS.get(name, Outside(name))
        if type(owner) is Defined:
            return self.member(self.lineage(owner), name)
        if isinstance(owner, SimpleNamespace):
            if name not in vars(owner):
                raise AttributeError(name=name, obj=owner)
            return vars(owner)[name]
        if isinstance(owner, nn.Module):
            held = vars(owner)
            for place in (held["_modules"], held["_parameters"], held["_buffers"], held):
                if name in place:
                    return place[name]
            own = self._classes.get(type(owner))
            if (member := own and self.member(self.lineage(own), name)) is not None:
                return partial(self._call_method, member, owner) if _is_function(member) else member
        if name in _METHODS and not _is_unknown(owner):
            return getattr(owner, name)
        keeps_shapes = name in ("to", "cuda", "float") or re.fullmatch("[a-z][a-z_]*_", name)
        return (lambda *args, **kwargs: owner) if keeps_shapes else UNKNOWN

    def _call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if type(function) is Defined:
            if _is_function(function):
                return self._run_function(function, args, kwargs)
            lineage = self.lineage(function)
            if not any(type(base) is Outside for base in lineage):
                raise Unsure  # it is no module
            bases = (_layer_named(base) for base in lineage if type(base) is Outside)
            cls: Any = type(function.node.name, (next(filter(None, bases), nn.Module),), {})
            self._classes[cls], made = function, cls.__new__(cls)
            nn.Module.__init__(made)
            self._initialise(lineage, made, *args, **kwargs)
            return made
        kwargs = {name: value for name, value in kwargs.items() if name != "device"}
        if type(function) is Outside:
            self._spend(_STEPS_A_LAYER)
            return _call_outside(function, args, kwargs)
        if isinstance(function, nn.Module) or not callable(function):
            return UNKNOWN
        if function in _FUNCTIONS.values() and _is_unknown(*args, *kwargs.values()):
            return UNKNOWN
        return _bounded(function(*args, **kwargs))

    def _call_method(self, method: Defined, made: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_static = any(ast.unparse(d) == "staticmethod" for d in method.node.decorator_list)
        return self._run_function(method, [*args] if is_static else [made, *args], kwargs)

    def _initialise(self, lineage: list[Any], made: Any, /, *args: Any, **kwargs: Any) -> None:
        if method := self.member(lineage, "__init__"):
            self._run_function(method, [made, *args], kwargs)
        elif (base := type(made).__bases__[0]) is not nn.Module:
            initialise: Any = inspect.getattr_static(base, "__init__")
            initialise(made, *map(_as_layer, args), **kwargs)

    def _run_function(self, function: Defined, args: list[Any], kwargs: dict[str, Any]) -> Any:
        assert isinstance(function.node, ast.FunctionDef)
        declared, outer = function.node.args, function.scope
        defaults = parameters_of(function.node)
        names = dict(zip((each.arg for each in declared.args), args, strict=False))
        names |= {name: value for name, value in kwargs.items() if name in defaults}
        for name in defaults.keys() - names:
            if defaults[name] is None:
                raise Unsure
            names[name] = self.value(defaults[name], outer)
        if declared.vararg:
            names[declared.vararg.arg] = tuple(args[len(declared.args) :])
        if declared.kwarg:
            names[declared.kwarg.arg] = {n: v for n, v in kwargs.items() if n not in defaults}
        names[""] = args[0] if args else None  # for `super()`
        try:
            self._run(function.node.body, Scope(outer.path, outer.names | names, outer.owner))
        except _Returned as returned:
            return returned.args[0]
        return None

    def _run(self, body: list[ast.stmt], scope: Scope) -> None:
        for node in body:
            match node:
                case ast.Assign(targets, source):
                    value = self.value(source, scope)
                    for target in targets:
                        self._assign(target, value, scope)
                case ast.AnnAssign(target, _, ast.expr() as source):
                    self._assign(target, self.value(source, scope), scope)
                case ast.AugAssign(target, kind, source):
                    self._assign(target, self.value(ast.BinOp(target, kind, source), scope), scope)
                case ast.FunctionDef(name):
                    scope.names[name] = Defined(node, scope)
                case ast.Return(source):
                    raise _Returned(self.value(source, scope))
                case ast.Assert(test):
                    if not ((holds := self.value(test, scope)) is UNKNOWN or holds):
                        raise Unsure
                case ast.If(test) if (chosen := self.value(test, scope)) is not UNKNOWN:
                    self._run(node.body if chosen else node.orelse, scope)
                case ast.For(target, source) if (each := self.value(source, scope)) is not UNKNOWN:
                    for item in each:
                        self._assign(target, item, scope)
                        self._run(node.body, scope)
                case ast.Expr(source):
                    self.value(source, scope)
                case _:
                    _pass_over(node, scope)

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        self._spend()
        match target:
            case ast.Name(name):
                scope.names[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                values = [UNKNOWN] * len(parts) if value is UNKNOWN else value
                for part, item in zip(parts, values, strict=True):
                    self._assign(part, item, scope)
            case ast.Attribute(owner, name):
                _set(self.value(owner, scope), name, value)
            case ast.Subscript(holder, index):
                if not isinstance(held := self.value(holder, scope), Tensor | Unknown):
                    held[self.value(index, scope)] = value


def parameters_of(function: ast.FunctionDef) -> dict[str, ast.expr | None]:
    """With their defaults."""
    declared = function.args
    defaults = [None] * (len(declared.args) - len(declared.defaults)) + declared.defaults
    pairs = zip(declared.args + declared.kwonlyargs, defaults + declared.kw_defaults, strict=True)
    return {argument.arg: default for argument, default in pairs}


def _pass_over(node: ast.stmt, scope: Scope) -> None:
    """A statement that cannot be followed, such as a loop that initialises, must build nothing."""
    for inner in ast.walk(node):
        match inner:
            case ast.Name(name, ast.Store()):
                scope.names[name] = UNKNOWN
            case ast.Return() | ast.Break() | ast.Continue() | ast.Delete() | ast.Name("setattr"):
                raise Unsure
            case ast.Attribute(ast.Name("self"), _, ast.Store()):
                raise Unsure
            case ast.Attribute(_, name) if name in _BUILDS:
                raise Unsure
    if isinstance(node, ast.Raise):
        raise Unsure


def _call_outside(function: Outside, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if function.name == "Parameter":
        return nn.Parameter(args[0].float())
    if function.name == "hasattr" and args[0] == Outside("functional"):
        return args[1] in vars(nn.functional)
    if function.name == "setattr":
        return _set(*args)
    if re.match("Drop|Rearrange|Reduce", function.name):
        return nn.Identity()
    if layer := _layer_named(function):
        layers = function.name in _CONTAINERS
        return layer(*(map(_as_layer, args) if layers else map(_bounded, args)), **kwargs)
    if function.name[0].isupper() and not function.name.endswith("Error"):
        raise Unsure  # a class from another library, which may have weights
    return UNKNOWN


def _layer_named(outside: Outside) -> type | None:
    found = getattr(nn, outside.name, None)
    is_layer = isinstance(found, type) and issubclass(found, nn.Module)
    return found if is_layer and found not in (nn.Module, nn.DataParallel) else None


def _as_layer(value: Any) -> Any:
    if value is UNKNOWN:
        raise Unsure
    return value


def _set(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, nn.Module | SimpleNamespace) and not name.startswith("__"):
        setattr(owner, name, value)


def _operate(kind: ast.AST, *operands: Any) -> Any:
    inner = operands[-1] if isinstance(kind, ast.Mod) and type(operands[-1]) is tuple else ()
    if _is_unknown(*operands, *inner) or type(kind) not in _OPERATORS:
        return UNKNOWN
    # Nothing may be asked for that would fill the memory.
    numbers = [abs(each) for each in operands if type(each) is int]
    if isinstance(kind, ast.Pow) and type(operands[1]) is int and operands[1] > 64:
        raise Unsure
    if any(isinstance(each, str | list | tuple) for each in operands):
        repeats = isinstance(kind, ast.Mult) and max(numbers, default=0) > _MOST_ITEMS
        if repeats or (isinstance(kind, ast.Mod) and re.search(r"\d{3}|\*", str(operands[0]))):
            raise Unsure
    return _bounded(_OPERATORS[type(kind)](*operands))


def _bounded(value: Any) -> Any:
    is_long = isinstance(value, str | list | tuple | range) and len(value) > _MOST_ITEMS
    if is_long or (type(value) is int and abs(value) > 1 << 40):
        raise Unsure
    return value


def _is_unknown(*values: Any) -> bool:
    return any(type(value) in (Unknown, Outside) for value in values)


def _is_function(value: Any) -> bool:
    return type(value) is Defined and isinstance(value.node, ast.FunctionDef)
