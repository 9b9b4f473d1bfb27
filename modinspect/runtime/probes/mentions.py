"""Which attributes a method's source mentions, and whether an argument decides if it gets there.

This is a reading of the text, with no claim to be complete. It only ever softens a finding.
"""

import ast
import inspect
from types import FunctionType
from typing import Any, NamedTuple

from modinspect.source import definition_of

ANY = "*"  # stands for a child that is found at run time, as by `getattr` or `children()`

_DYNAMIC = {"children", "named_children", "modules", "named_modules", "_modules", "get_submodule"}
_PICKING = {"enumerate", "zip", "reversed", "items", "values", "getattr", "len", "str", *_DYNAMIC}
# What follows an attribute that is looked after, and not computed with.
_UPKEEP = {"data", "device", "dtype", "eval", "parameters", "requires_grad", "requires_grad_"}
_UPKEEP |= {"load_state_dict", "named_parameters", "shape", "size", "state_dict", "train"}
_SETTINGS = (bool, int, float, str, type(None))
_UNKNOWN = object()


class Mention(NamedTuple):
    name: str
    on_self: bool
    optional: bool  # an argument decides whether this code runs
    result: bool = False  # it is a value computed by the attribute that is used here


def mentions(function: FunctionType, module: Any) -> set[Mention]:
    """Branches that the module's own settings rule out are left out."""
    definition = definition_of(function.__code__)
    if definition is None:
        optional = bool(function.__defaults__ or function.__kwdefaults__)
        names = (ANY if n in (*_DYNAMIC, "getattr") else n for n in function.__code__.co_names)
        return {Mention(name, on_self, optional) for name in names for on_self in (True, False)}
    return _Reader(definition, module).found


def functions_of(cls: type) -> list[tuple[str, Any]]:
    """The functions and properties of a class, with what it inherits, except from torch."""
    bases = (base for base in cls.__mro__ if not base.__module__.startswith("torch."))
    members = (member for base in bases for member in vars(base).items())
    return [(name, each) for name, each in members if isinstance(each, FunctionType | property)]


def methods_of(cls: type) -> list[ast.FunctionDef]:
    functions = (inspect.unwrap(getattr(each, "fget", each)) for _, each in functions_of(cls))
    codes = (each.__code__ for each in functions if inspect.isfunction(each))
    return list(filter(None, map(definition_of, codes)))


class _Reader:
    def __init__(self, definition: ast.FunctionDef, module: Any) -> None:
        self.found: set[Mention] = set()
        names = [node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
        self._self, self._module = next(iter(names), ""), module
        self._from_arguments = set(names[1:])
        self._held: dict[str, set[Mention]] = {}  # what each local variable stands for
        self._block(definition.body, optional=False)

    def _block(self, statements: list[Any], optional: bool) -> None:
        for statement in statements:
            self._visit(statement, optional)
            test = getattr(statement, "test", None) or getattr(statement, "subject", None)
            if test and self._depends_on_arguments(test):
                leaves = (ast.Return, ast.Continue, ast.Break)
                optional |= any(isinstance(node, leaves) for node in ast.walk(statement))

    def _visit(self, node: Any, optional: bool) -> None:
        match node:
            case list():
                self._block(node, optional)
            case ast.If() | ast.IfExp():
                known = self._value(node.test)
                inside = optional or self._depends_on_arguments(node.test)
                if known is _UNKNOWN or known:
                    self._visit(node.body, inside)
                if known is _UNKNOWN or not known:
                    self._visit(node.orelse, inside)
            case ast.With() if "no_grad" in ast.dump(node.items[0]):
                pass  # nothing in it can train
            case ast.For():
                self._bind([node.target], node.iter, optional)
                self._block(node.body, optional or self._counts_by_arguments(node.iter))
            case ast.ListComp() | ast.GeneratorExp():
                self._block(node.generators, optional)
                counted = any(self._counts_by_arguments(each.iter) for each in node.generators)
                self._visit(node.elt, optional or counted)
            case ast.Match():
                self._visit(node.subject, optional)
                self._block(node.cases, optional or self._depends_on_arguments(node.subject))
            case ast.Assign():
                self._bind(node.targets, node.value, optional)
            case ast.Return(value=ast.Attribute(value=ast.Name())):
                pass  # a getter
            case ast.Return(value=ast.expr() as value):
                results = self._bind([], value, optional)
                self.found |= results
            case ast.Attribute() if node.attr in _UPKEEP:
                pass
            case ast.Attribute():
                name = ANY if node.attr in _DYNAMIC else node.attr
                self.found.add(Mention(name, self._is_self(node.value), optional))
                if not self._is_self(node.value):
                    self._visit(node.value, optional)
            case ast.Call(func=ast.Name(id="getattr"), args=[holder, name, *_]):
                text = str(name.value) if isinstance(name, ast.Constant) else ANY
                chosen = optional or self._depends_on_arguments(name)
                self.found.add(Mention(text, self._is_self(holder), chosen))
            case ast.Call(func=called) if self._is_self(called):
                self.found.add(Mention("forward", on_self=True, optional=optional))
                self._block([*node.args, *node.keywords], optional)
            case ast.Subscript() if not isinstance(node.slice, ast.Slice | ast.Tuple):
                self._visit(node.value, optional or self._depends_on_arguments(node.slice))
                self._visit(node.slice, optional)
            case ast.Name() if self._is_self(node):
                self.found.add(Mention(ANY, on_self=True, optional=optional))
            case ast.Name():
                held = self._held.get(node.id, ())
                self.found.update(
                    each._replace(optional=optional or (each.optional and not each.result))
                    for each in held
                )
            case _:
                for child in ast.iter_child_nodes(node):
                    self._visit(child, optional)

    def _bind(self, targets: list[ast.expr], value: ast.expr, optional: bool) -> set[Mention]:
        earlier, self.found = self.found, set()
        self._visit(value, optional)
        held, self.found = self.found, earlier | self.found
        if _computes(value):
            held = {each._replace(result=True) for each in held}
        names = {n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)}
        names.discard(self._self)
        self._held |= dict.fromkeys(names, held)
        if optional or self._depends_on_arguments(value):
            self._from_arguments |= names
        return held

    def _is_self(self, node: ast.AST) -> bool:
        is_super = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super"
        return is_super or (isinstance(node, ast.Name) and node.id == self._self)

    def _depends_on_arguments(self, node: ast.AST) -> bool:
        """As `mask is None` does. `x.shape[0] > 1` and `x.max() > 9` are about the data."""
        match node:
            case ast.Name():
                return node.id in self._from_arguments
            case ast.Attribute() if node.attr not in ("get", "pop"):
                return False
        return any(map(self._depends_on_arguments, ast.iter_child_nodes(node)))

    def _counts_by_arguments(self, items: ast.expr) -> bool:
        """Whether an argument alone says how often a loop runs, which may be never."""
        return self._depends_on_arguments(items) and not any(map(self._is_self, ast.walk(items)))

    def _value(self, node: ast.expr) -> Any:
        """The value of a test that only the module's plain settings decide."""
        match node:
            case ast.Constant():
                return node.value
            case ast.Attribute() if node.attr != "training":
                value = self._setting(node)
                return value if isinstance(value, _SETTINGS) else _UNKNOWN
            case ast.UnaryOp(op=ast.Not()):
                value = self._value(node.operand)
                return value if value is _UNKNOWN else not value
            case ast.BoolOp():
                decisive = isinstance(node.op, ast.Or)
                known = [v for v in map(self._value, node.values) if v is not _UNKNOWN]
                if any(bool(value) is decisive for value in known):
                    return decisive
                return not decisive if len(known) == len(node.values) else _UNKNOWN
            case ast.Compare(ops=[ast.Is() | ast.Eq() | ast.IsNot() | ast.NotEq() as operator]):
                left, right = self._value(node.left), self._value(node.comparators[0])
                if left is not _UNKNOWN and right is not _UNKNOWN:
                    return (left == right) is isinstance(operator, ast.Is | ast.Eq)
        return _UNKNOWN

    def _setting(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return inspect.getattr_static(self._setting(node.value), node.attr, _UNKNOWN)
        return self._module if self._is_self(node) else _UNKNOWN


def _computes(value: ast.expr) -> bool:
    """As `self.head(x)` does, where `self.heads[0]` and `enumerate(self.heads)` only pick."""
    calls = (node.func for node in ast.walk(value) if isinstance(node, ast.Call))
    names = {getattr(called, "id", None) or getattr(called, "attr", None) for called in calls}
    return isinstance(value, ast.BinOp) or not names <= _PICKING
