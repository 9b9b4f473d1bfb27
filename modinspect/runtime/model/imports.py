"""The user's own modules, importable while their code runs and out of sight at other times."""

import os
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Self

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class Imports:
    """Inside the block, Python finds modules as it would for a script in the first folder.

    Afterwards `sys.path`, `sys.modules` and `sys.argv` are the caller's again, but for installed
    libraries that were imported. The block can be entered again, and gets the same modules.
    """

    def __init__(self, first: tuple[str, ...] = (), last: tuple[str, ...] = ()) -> None:
        """The folders `first` go in front of the search path, and those in `last` behind it."""
        self._first, self._last = list(first), list(last)
        self._folders = first
        self._modules: dict[str, ModuleType] = {}
        self._versions: dict[str, object] = {}
        self._depth = 0

    def __enter__(self) -> Self:
        self._depth += 1
        if self._depth == 1 and self._folders:
            self._path, self._argv = sys.path.copy(), sys.argv
            self._displaced = {name: sys.modules.pop(name) for name in self._namesakes()}
            self._callers = set(sys.modules)
            own = {n: m for n, m in self._modules.items() if _top(n) not in self._callers}
            sys.modules.update(own)
            sys.path[:] = [*self._first, *self._path, *self._last]
            sys.argv = sys.argv[:1]  # a script that parses its arguments must not see ours
        return self

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._depth or not self._folders:
            return
        # What the user's code added to the path stays with it.
        added = [str(p) for p in sys.path if p not in self._path and p not in self._first]
        self._first += [p for p in added if p not in self._last]
        folders = {os.path.realpath(folder) for folder in (*self._first, *self._last)}
        new = sys.modules.keys() - self._callers
        own = {name for name in new if "." not in name and _home(sys.modules[name]) in folders}
        for name in new:
            if _top(name) in own:
                self._modules[name] = module = sys.modules.pop(name)
                self._versions.setdefault(name, _version(module))
        sys.modules.update(self._displaced)
        sys.path[:], sys.argv = self._path, self._argv
        self._displaced = {}

    def forget_if_edited(self) -> None:
        if not self._depth and any(
            _version(module) != self._versions[name] for name, module in self._modules.items()
        ):
            self._modules, self._versions = {}, {}

    def _namesakes(self) -> list[str]:
        """The caller's own modules, such as its `utils`, that the first folder has too."""
        folder = Path(self._folders[0])
        names = {entry.removesuffix(".py") for entry in os.listdir(folder)} & sys.modules.keys()
        taken = {
            name
            for name in names - {"__main__", _top(__name__)}
            if _home(sys.modules[name]) not in (None, str(folder))
            and ((folder / f"{name}.py").is_file() or (folder / name / "__init__.py").is_file())
        }
        return [name for name in sys.modules if _top(name) in taken] if taken else []


NO_IMPORTS = Imports()
_known: list[Imports] = []


def imports_for(*sources: str, folders: Iterable[Path] = ()) -> Imports:
    """For these files and modules, the current folder, and any further `folders`."""
    files = [Path(source).expanduser().resolve() for source in sources if source.endswith(".py")]
    files = [file for file in files if file.is_file()]
    roots = (*map(package_root, files), *folders, Path.cwd())
    first = tuple(dict.fromkeys(os.path.realpath(root) for root in roots))
    # A script inside a package may still import its neighbours by their bare names.
    imports = _imports(first, tuple(str(f.parent) for f in files if str(f.parent) not in first))
    imports.forget_if_edited()
    return imports


@cache
def _imports(first: tuple[str, ...], last: tuple[str, ...]) -> Imports:
    """One for each project, since many modules register things and cannot be imported twice."""
    _known.append(Imports(first, last))
    return _known[-1]


def package_root(file: Path) -> Path:
    """The folder from which the file is imported."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").is_file())


def module_of(cls: type) -> ModuleType | None:
    """The module that defines the class, also while it is out of sight."""
    tables = (sys.modules, *(imports._modules for imports in reversed(_known)))
    found = [table[cls.__module__] for table in tables if cls.__module__ in table]
    defining = (module for module in found if vars(module).get(cls.__name__) is cls)
    return next(defining, found[0] if found else None)


def _top(name: str) -> str:
    return name.partition(".")[0]


def _home(module: Any) -> str | None:
    """The folder on the search path where a top-level module lies. None for an installed one."""
    spec = getattr(module, "__dict__", {}).get("__spec__")
    if spec is None:
        return None
    found = next(iter(spec.submodule_search_locations or ()), spec.has_location and spec.origin)
    place = str(found or "")  # some finders give a Path
    if not place or "-packages" in place or place.startswith(_STANDARD_LIBRARY):
        return None
    return os.path.realpath(os.path.dirname(place))


def _version(module: ModuleType) -> object:
    try:
        status = os.stat(vars(module).get("__file__") or "")
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
