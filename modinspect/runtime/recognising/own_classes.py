"""Which of a project's classes takes every stored weight, and with which arguments."""

import ast
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from msgspec import Struct
from torch import nn

from modinspect.errors import InspectError
from modinspect.recognition.project import Project
from modinspect.recognition.shapes import Shapes, comparable, readings, without_wrappers
from modinspect.report.inventory import Mismatch
from modinspect.runtime.loading.arguments import SETTINGS_ARGUMENT, SETTINGS_CLASS
from modinspect.runtime.loading.mending import HEADS, mended
from modinspect.runtime.recognising.constructors import Defined, Evaluator, Scope, parameters_of

# For arguments with no default. Each is its own, so that a shape tells which one it follows.
_TRIAL_SIZES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)
_USUAL_HEAD = 64


class OwnClass(Struct, frozen=True):
    path: Path
    name: str
    init: dict[str, int]  # the arguments that shapes tell, where they are not the defaults
    needs: tuple[str, ...]  # those that change no shape, and that have no default
    assumed: tuple[str, ...]  # the numbers of heads in `init`, which shapes do not tell


def own_classes(stored: Shapes, weights: Path | None, known: Mapping[str, Any]) -> list[OwnClass]:
    """The simplest to call comes first. `known` are the arguments that the checkpoint stores."""
    evaluator, found = Evaluator(Project(weights)), list[OwnClass]()
    for _, shapes in readings(without_wrappers(stored)):
        words = {key.partition(".")[0].rstrip("0123456789") or "Sequential" for key in shapes}
        for path, node in evaluator.project.makers_mentioning(words):
            # Whatever a constructor that is only partly understood raises, it does not fit.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                maker = Defined(node, Scope(path, {}))
                found += _Trial(evaluator, maker, known, shapes).fitting()
    found.sort(key=lambda own: (len(own.needs), len(own.init)))
    return found


class _Trial:
    def __init__(
        self, evaluator: Evaluator, maker: Defined, known: Mapping[str, Any], shapes: Shapes
    ) -> None:
        self._evaluator, self._maker, self._known, self._shapes = evaluator, maker, known, shapes
        self._holders: list[str] = []  # the arguments that are a whole config
        self._required: list[str] = []
        self._start: dict[str, Any] = {}
        function = evaluator.member(evaluator.lineage(maker), "__init__") or maker
        declared = (
            parameters_of(function.node) if isinstance(function.node, ast.FunctionDef) else {}
        )
        for name, default in list(declared.items())[function is not maker :]:
            if default is None and SETTINGS_ARGUMENT.fullmatch(name):
                self._holders.append(name)
                for field, value in _fields_beside(evaluator.project, function.scope.path):
                    self._add(f"{name}.{field}", value, function.scope)
            else:
                self._add(name, default, function.scope)

    def _add(self, name: str, default: ast.expr | None, scope: Scope) -> None:
        if (field := name.rpartition(".")[2]) in self._known:
            self._start[name] = self._known[field]
        elif default is not None:
            self._start[name] = self._evaluator.value(default, scope)
        else:
            self._start[name] = 1 if HEADS.search(name) else _TRIAL_SIZES[len(self._required)]
            self._required.append(name)

    def fitting(self) -> Iterator[OwnClass]:
        first = self._fit_with({})
        if len(first.unexpected) == len(self._shapes):
            return
        changes, heads, fit = mended(first, list(self._shapes), self._start, self._fit_with)
        init = {name: self._start[name] for name in self._required} | heads | changes
        if fit != Mismatch():
            return
        untold = [name for name in init if name not in changes]
        assumed = [name for name in untold if HEADS.search(name)]
        needs = [n for n in untold if n not in assumed and self._fits(init | {n: init[n] + 1})]
        for name in assumed:
            usual = (size // _USUAL_HEAD for size in init.values() if size % _USUAL_HEAD == 0)
            init[name] = min((n for n in usual if n and self._fits(init | {name: n})), default=1)
        init = {name: init[name] for name in self._start if name in init and name not in needs}
        yield OwnClass(self._maker.scope.path, self._maker.node.name, init, (*needs,), (*assumed,))

    def _fits(self, changes: dict[str, Any]) -> bool:
        with suppress(InspectError):
            return self._fit_with(changes) == Mismatch()
        return False

    def _fit_with(self, changes: dict[str, Any]) -> Mismatch:
        state = self._built(changes).state_dict(keep_vars=True)
        built, stored = comparable((n, tuple(t.shape)) for n, t in state.items()), self._shapes
        filled = {id(state[name]) for name in built if name in stored}
        return Mismatch(
            missing=tuple(name for name in built if id(state[name]) not in filled),
            unexpected=tuple(name for name in stored if name not in built),
            misshapen=tuple((n, stored[n], s) for n, s in built.items() if stored.get(n, s) != s),
        )

    def _built(self, changes: dict[str, Any]) -> nn.Module:
        holders = {name: SimpleNamespace() for name in self._holders}
        arguments: dict[str, Any] = dict(holders)
        for name, value in (self._start | changes).items():
            holder, _, field = name.rpartition(".")
            (vars(holders[holder]) if holder else arguments)[field] = value
        try:
            model = self._evaluator.built(self._maker, arguments)
        except Exception as error:
            for holder, settings in holders.items():
                if isinstance(error, AttributeError) and error.obj is settings:
                    self._add(f"{holder}.{error.name}", None, self._maker.scope)
                    return self._built(changes)
            raise InspectError("It cannot be built.") from error
        if not isinstance(model, nn.Module):
            raise InspectError("It is no model.")
        return model


def _fields_beside(project: Project, path: Path) -> Iterator[tuple[str, ast.expr]]:
    """The defaults of the file's one class of settings. None stands for a size that is unset."""
    classes = [n for n in project.body_of(path) if isinstance(n, ast.ClassDef)]
    settings = [
        cls for cls in classes if SETTINGS_CLASS.search(cls.name) and "Train" not in cls.name
    ]
    for node in settings[0].body if len(settings) == 1 else ():
        match node:
            case ast.AnnAssign(_, ast.Name("int"), ast.Constant(None)):
                pass
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as value
            ):
                yield name, value
