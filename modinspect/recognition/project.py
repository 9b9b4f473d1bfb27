"""The module classes in a project's Python files, read as text. Nothing is imported or run."""

import ast
import os
import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path

from msgspec import Struct

# A home folder, or a data set beside the code, must not hold up the answer.
_MOST_FOLDERS, _MOST_ENTRIES, _MOST_FILES = 1_000, 1_000, 3_000
_MOST_BYTES_A_FILE, _MOST_BYTES_PARSED = 500_000, 3_000_000
_NOT_THE_PROJECT = ("site-packages", "dist-packages", "node_modules", "__pycache__", "build")
_ENVIRONMENTS = {"pyvenv.cfg", "conda-meta"}
_ROOTS = (".git", "pyproject.toml", "setup.py")
_DEFINES_A_MODULE = re.compile(rb"class |Sequential")
_DEFINITION = re.compile(rb"\n(?:class|def) +(\w+)")
_REGISTERS = ("register_buffer", "register_parameter", "register_module", "add_module")


class Class(Struct, frozen=True, eq=False):
    path: Path
    name: str
    bases: tuple[str, ...]
    has_forward: bool
    parameters: dict[str, ast.expr | None] | None  # of its own __init__, with their defaults
    attributes: dict[str, list[ast.expr]]  # what is assigned; `*` stands for a computed part
    changed: frozenset[str]  # the variables that its constructor assigns to


class Project:
    """The files under the current folder, and under the project that holds the weights."""

    def __init__(self, weights: Path | None) -> None:
        folder = weights.absolute().parent if weights else Path.cwd()
        is_root = (f for f in (folder, *folder.parents) if any((f / r).exists() for r in _ROOTS))
        self._texts: dict[Path, bytes] = {}
        self._classes: dict[Path, list[Class]] = {}
        self._homes: dict[bytes, list[Path]] = {}  # the files that define each name
        self._budget = _MOST_BYTES_PARSED
        for path in islice(_python_files([Path.cwd(), next(is_root, folder)]), _MOST_FILES):
            with suppress(OSError):
                small = path.stat().st_size <= _MOST_BYTES_A_FILE
                if small and _DEFINES_A_MODULE.search(text := path.read_bytes()):
                    self._texts[path] = text
                    for name in set(_DEFINITION.findall(b"\n" + text)):
                        self._homes.setdefault(name, []).append(path)

    def classes_mentioning(self, words: Iterable[str]) -> Iterator[Class]:
        """Those of the files with the most of these words come first."""
        wanted = [word.encode(errors="replace") for word in words]
        counts = {path: sum(word in text for word in wanted) for path, text in self._texts.items()}
        for path in sorted(filter(counts.get, counts), key=lambda path: -counts[path]):
            yield from self._classes_in(path)

    def named(self, name: str, user: Class) -> Class | None:
        """The class that `user` probably means by a name."""
        paths = self._homes.get(name.encode(), [])
        paths.sort(key=lambda path: (path != user.path, path.parent != user.path.parent))
        found = (each for path in paths for each in self._classes_in(path))
        return next((each for each in found if each.name == name and each is not user), None)

    def text_of(self, cls: Class) -> str:
        """The file that defines the class."""
        return self._texts[cls.path].decode(errors="replace")

    def _classes_in(self, path: Path) -> list[Class]:
        if path not in self._classes:
            self._budget -= len(self._texts[path])
            self._classes[path] = _parse(path, self._texts[path]) if self._budget > 0 else []
        return self._classes[path]


def last_name(node: ast.expr) -> str:
    """`Linear` for `torch.nn.Linear`."""
    return getattr(node, "attr", None) or getattr(node, "id", None) or ""


def _python_files(roots: list[Path]) -> Iterator[Path]:
    """The nearest first."""
    waiting, seen = deque(roots), set[Path]()
    while waiting and len(seen) < _MOST_FOLDERS:
        if (folder := waiting.popleft()) in seen:
            continue
        seen.add(folder)
        try:
            with os.scandir(folder) as listing:
                entries = sorted(islice(listing, _MOST_ENTRIES), key=lambda entry: entry.name)
        except OSError:
            continue
        if folder not in roots and any(entry.name in _ENVIRONMENTS for entry in entries):
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _NOT_THE_PROJECT:
                continue
            if entry.is_dir(follow_symlinks=False):
                waiting.append(Path(entry))
            elif entry.name.endswith(".py") and os.path.isfile(entry):
                yield Path(entry)


def _parse(path: Path, text: bytes) -> list[Class]:
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    classes = [_class(path, node) for node in body if isinstance(node, ast.ClassDef)]
    functions = (_as_class(path, node) for node in body if isinstance(node, ast.FunctionDef))
    return [*classes, *filter(None, functions)]


def _as_class(path: Path, function: ast.FunctionDef) -> Class | None:
    """A function that ends by returning a Sequential serves --model as well as a class."""
    match function.body[-1]:
        case ast.Return(ast.Call(maker, layers)) if last_name(maker) == "Sequential":
            attributes = {name: [layer] for name, layer in _numbered(layers)}
            parameters = _parameters(function.args, skipped=0)
            changed = _changed(function)
            return Class(
                path, function.name, ("Sequential",), False, parameters, attributes, changed
            )
    return None


def _numbered(layers: list[ast.expr]) -> Iterator[tuple[str, ast.expr]]:
    """Up to the first `*layers`, after which the numbers are not known."""
    known = takewhile(lambda layer: not isinstance(layer, ast.Starred), layers)
    return ((str(at), layer) for at, layer in enumerate(known))


def _class(path: Path, node: ast.ClassDef) -> Class:
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    attributes: dict[str, list[ast.expr]] = {}
    for inner in ast.walk(node):
        for name, value in _assignments(inner):
            attributes.setdefault(name, []).append(value)
    return Class(
        path=path,
        name=node.name,
        bases=tuple(map(last_name, node.bases)),
        has_forward="forward" in methods,
        parameters=_parameters(methods["__init__"].args, 1) if "__init__" in methods else None,
        attributes=attributes,
        changed=_changed(methods["__init__"]) if "__init__" in methods else frozenset(),
    )


def _changed(function: ast.FunctionDef) -> frozenset[str]:
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
    return frozenset(name.id for name in names if isinstance(name.ctx, ast.Store))


def _parameters(arguments: ast.arguments, skipped: int) -> dict[str, ast.expr | None]:
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    pairs = zip(positional + arguments.kwonlyargs, defaults + arguments.kw_defaults, strict=True)
    return {argument.arg: default for argument, default in islice(pairs, skipped, None)}


def _assignments(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    match node:
        case ast.Assign(targets=targets, value=value):
            for target in targets:
                yield from _bound(target, value)
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            yield from _bound(target, value)
        case ast.Call(ast.Attribute(ast.Name("self"), method), [name, value, *_]):
            if method in _REGISTERS:
                yield _as_glob(name), value
        case ast.Call(ast.Attribute(ast.Call(ast.Name("super")), "__init__"), layers):
            yield from (pair for pair in _numbered(layers) if isinstance(pair[1], ast.Call))
        case ast.Call(ast.Name("register_buffer"), [name, value, *_]):  # a local shorthand
            yield _as_glob(name), value
        case ast.Call(ast.Name("setattr"), [ast.Name("self"), name, value]):
            yield _as_glob(name), value


def _bound(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    match target:
        case ast.Attribute(ast.Name("self"), name):
            yield name, value
        case ast.Tuple(parts) | ast.List(parts):
            values = value.elts if isinstance(value, ast.Tuple) else []
            for at, part in enumerate(parts):
                yield from _bound(part, values[at] if len(values) == len(parts) else target)


def _as_glob(name: ast.expr) -> str:
    """`layer*` for `f"layer{i}"`, `"layer%d" % i`, `"layer" + str(i)` and `"layer{}".format(i)`."""
    match name:
        case ast.Constant(str(text)):
            return text
        case (
            ast.JoinedStr([ast.Constant(str(text)), *_])
            | ast.BinOp(ast.Constant(str(text)))
            | ast.Call(ast.Attribute(ast.Constant(str(text))))
        ):
            return text.partition("%")[0].partition("{")[0] + "*"
    return "*"
