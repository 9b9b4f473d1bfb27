"""Models named as `file.py:name`, `package.module:name` or `timm:NAME`."""

import difflib
import importlib
import importlib.util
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
from modinspect.runtime import libraries
from modinspect.runtime.loading.arguments import call_with
from modinspect.runtime.loading.loaded import Loaded
from modinspect.runtime.loading.memory import stop_before_memory_runs_out
from modinspect.runtime.model.fake import build_without_weights
from modinspect.runtime.model.imports import package_root
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.source import user_line
from modinspect.settings.options import Options
from modinspect.settings.targets import Code, Stock


def load_code(code: Code, options: Options) -> Loaded:
    spec = f"{code.source}:{code.name}"
    for source in options.imports:
        import_source(source)
    function = builder_of(code)
    if function is None:
        if options.init:
            raise InspectError(f"--init is for a class or a function, and {spec} is already built.")
        built = attribute(import_source(code.source), code)
    else:
        with user_code(f"Building {spec}"), stop_before_memory_runs_out():
            build = partial(call_with, function, options.init, spec)
            built = build_without_weights(build) if options.fake else build()

    is_pair = isinstance(built, tuple | list) and len(built) == 2
    model, inputs = built if is_pair else (built, None)
    if (loaded := as_loaded(model, "code")) is None:
        raise InspectError(
            f"{spec} gave {type(built).__name__}, not a torch.nn.Module or (module, inputs)."
        )
    return loaded if inputs is None else replace(loaded, inputs=Inputs.of(inputs))


def as_loaded(model: Any, format: str) -> Loaded | None:
    """None for what is neither a module nor an exported program."""
    if type(model).__name__ == "ExportedProgram":
        from modinspect.runtime.loading.exported import from_program

        return from_program(model)
    return Loaded.of(model, format) if isinstance(model, nn.Module) else None


def builder_of(code: Code) -> Callable[..., Any] | None:
    """The class or function that the code names. None for a model that is already built."""
    if isinstance(code, Stock):
        return lambda **init: libraries.named(code.source).create(code.name, init)
    named = attribute(import_source(code.source), code)
    if isinstance(named, nn.Module) or not callable(named):
        return None
    builders = (each.builder(named) for each in libraries.LIBRARIES if isinstance(named, type))
    return next(filter(None, builders), named)


def import_source(source: str) -> ModuleType:
    """Import a file or a module. Call it inside `imports_for(source)`."""
    path = Path(source).expanduser()
    is_file = source.endswith(".py")
    if is_file and not path.is_file():
        raise InspectError(f"{source}: no such file.")
    importlib.invalidate_caches()
    with user_code(f"Importing {source}"):
        return _import_file(path.resolve()) if is_file else importlib.import_module(source)


def _import_file(path: Path) -> ModuleType:
    root = package_root(path)
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if root != path.parent:
        return importlib.import_module(name)
    # A library may have the file's name, or the name may be none that Python can import.
    name = name.replace(".", "_")
    while name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
        if file and Path(file).resolve() == path:
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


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
        stack = traceback.extract_tb(error.__traceback__)
        where = f" at {line}" if (line := user_line(stack)) else ""
        # A bare assertion has no message, but its test says what is wrong.
        test = f"\n  {stack[-1].line}" if stack[-1].line and not str(error) else ""
        raise InspectError(f"{doing} failed{where}: {describe(error)}{test}") from error
