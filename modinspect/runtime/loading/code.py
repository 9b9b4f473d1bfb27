"""Models named as `file.py:name` or `package.module:name`."""

import difflib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from msgspec.structs import replace
from torch import nn

from modinspect.errors import InspectError, describe
from modinspect.runtime.loading.loaded import Loaded
from modinspect.runtime.loading.memory import stop_before_memory_runs_out
from modinspect.runtime.model.fake import build_without_weights
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.source import user_line
from modinspect.settings.options import Options
from modinspect.settings.targets import Code


def load_code(code: Code, options: Options) -> Loaded:
    spec = f"{code.source}:{code.name}"
    for source in options.imports:
        import_source(source)
    named = attribute(import_source(code.source), code)
    if isinstance(named, nn.Module) or not callable(named):
        if options.init:
            raise InspectError(f"--init is for a class or a function, and {spec} is already built.")
        built = named
    else:
        _check_arguments(named, options.init, spec)
        with user_code(f"Building {spec}"), stop_before_memory_runs_out():
            build = partial(named, **options.init)
            built = build_without_weights(build) if options.fake else build()

    is_pair = isinstance(built, tuple | list) and len(built) == 2
    model, inputs = built if is_pair else (built, None)
    if type(model).__name__ == "ExportedProgram":
        from modinspect.runtime.loading.exported import from_program

        loaded = from_program(model)
    elif isinstance(model, nn.Module):
        loaded = Loaded.of(model, "code")
    else:
        raise InspectError(
            f"{spec} gave {type(built).__name__}, not a torch.nn.Module or (module, inputs)."
        )
    return loaded if inputs is None else replace(loaded, inputs=Inputs.of(inputs))


def import_source(source: str) -> ModuleType:
    """Import a file or a module, as `python file.py` or `python -m` would find its imports."""
    path = Path(source).expanduser()
    is_file = source.endswith(".py")
    if is_file and not path.is_file():
        raise InspectError(f"{source}: no such file.")
    search_folder(Path.cwd())
    with user_code(f"Importing {source}"), _arguments_hidden(source):
        if not is_file:
            return importlib.import_module(source)
        return _import_file(path.resolve())


def search_folder(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _import_file(path: Path) -> ModuleType:
    top, parts = path.parent, [path.stem] if path.stem != "__init__" else []
    while (top / "__init__.py").is_file():
        top, parts = top.parent, [top.name, *parts]
    search_folder(top)
    _forget_namesakes(top)
    name = ".".join(parts)
    if top != path.parent:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        return importlib.import_module(name)

    if name in sys.modules or "." in name:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name = f"{name.replace('.', '_')}_{len(sys.modules)}"  # a library has this name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


_folders: set[Path] = set()


def _forget_namesakes(folder: Path) -> None:
    """With a/model.py and b/model.py as targets, each must get its own `layers`."""
    sys.path.remove(str(folder))
    sys.path.insert(0, str(folder))
    here = {entry.stem for entry in folder.iterdir() if entry.suffix in (".py", "")}
    others = _folders - {folder}
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        if top in here and (file := getattr(module, "__file__", None)):
            homes = (other / top for other in others)
            if any(Path(file).with_suffix("").is_relative_to(home) for home in homes):
                del sys.modules[name]
    _folders.add(folder)


def attribute(module: ModuleType, code: Code) -> Any:
    found: Any = module
    for part in code.name.split("."):
        if not hasattr(found, part):
            models = [name for name, value in vars(module).items() if _is_own(value, module)]
            alike = [name for name in dir(found) if name.lower() == part.lower()]
            close = alike or difflib.get_close_matches(part, dir(found), n=1) or models[:8]
            hint = f" Did you mean {' or '.join(close)}?" if close else ""
            raise InspectError(f"{code.source} has no {code.name}.{hint}")
        found = getattr(found, part)
    return found


def _is_own(value: Any, module: ModuleType) -> bool:
    defined_here = getattr(value, "__module__", None) == module.__name__
    return isinstance(value, nn.Module) or (defined_here and callable(value))


def _check_arguments(function: Callable[..., Any], given: dict[str, Any], spec: str) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:
        return
    try:
        signature.bind(**given)
    except TypeError as error:
        raise InspectError(
            f"Cannot build {spec}{signature}: {error}.\nPass arguments with --init NAME=VALUE."
        ) from error


@contextmanager
def user_code(doing: str) -> Iterator[None]:
    try:
        yield
    except InspectError:
        raise
    except SystemExit as error:
        raise InspectError(
            f"{doing} ended in sys.exit({error.code!r}). "
            'Put the script\'s work under `if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        line = user_line(traceback.extract_tb(error.__traceback__))
        where = f" at {line}" if line else ""
        raise InspectError(f"{doing} failed{where}: {describe(error)}") from error


@contextmanager
def _arguments_hidden(source: str) -> Iterator[None]:
    """A script that parses its arguments on import must not see ours."""
    saved, sys.argv = sys.argv, [source]
    try:
        yield
    finally:
        sys.argv = saved
