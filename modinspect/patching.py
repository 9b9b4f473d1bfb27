"""Wrapping other people's functions while a script runs, without importing their libraries."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# By their ids: the wrappers that are done with but lie under another, each with what it replaced.
_covered: dict[int, tuple[Any, Any]] = {}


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
    """Closing it puts everything back. What others have put on top of a wrapper stays."""

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original function, and then the call's arguments."""
        earlier = vars(owner).get(name)
        is_of_class = isinstance(earlier, classmethod)
        original = vars(owner)[name].__func__ if is_of_class else getattr(owner, name)

        @wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if id(ours) in _covered:
                return original(*args, **kwargs)
            return wrapper(original, *args, **kwargs)

        ours = classmethod(wrapped) if is_of_class else wrapped
        setattr(owner, name, ours)
        self.callback(_take_off, owner, name, ours, earlier)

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


def _take_off(owner: Any, name: str, ours: Any, earlier: Any) -> None:
    _covered[id(ours)] = ours, earlier
    while top := _covered.pop(id(vars(owner).get(name)), None):
        delattr(owner, name) if top[1] is None else setattr(owner, name, top[1])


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
