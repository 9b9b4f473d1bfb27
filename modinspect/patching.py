"""Wrapping other people's functions while a script runs, without importing their libraries."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def attribute_set(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For the length of the block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class Patches(ExitStack):
    """Closing it puts everything back."""

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original function, and then the call's arguments."""
        original = getattr(owner, name)

        @wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, wrapped)

    def set_variable(self, name: str, value: str) -> None:
        if name in os.environ:
            self.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            self.callback(os.environ.pop, name, None)
        os.environ[name] = value

    def on_import(self, name: str, then: Callable[[ModuleType], None]) -> None:
        """Call `then` with the module: now if it is loaded, or else as soon as it is."""
        if sys.modules.get(name) is not None:
            then(sys.modules[name])
            return
        finder = _Finder(name, then)
        sys.meta_path.insert(0, finder)
        self.callback(finder.close)


class _Finder:
    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then = name, then

    def close(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_tell(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name:  # a zip's modules share their loader
                    self._then(module)

            spec.loader.exec_module = run_and_tell  # type: ignore[method-assign]
        return spec
