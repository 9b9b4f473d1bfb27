"""What a pickle's globals and objects become when nothing is imported and nothing is called."""

from typing import Any

from msgspec import Struct

from modinspect.formats.spans import Span


class Global(Struct, frozen=True, gc=False):
    """A class or function, by its `module.name`."""

    name: str


class Object(Struct, eq=False):
    """The call `maker(*args)` that was not made, and what the pickle then did to its result."""

    maker: str
    args: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] | None = None
    elements: list[Any] | None = None

    @property
    def class_name(self) -> str:
        return self.maker.rpartition(".")[2]

    @property
    def attributes(self) -> dict[Any, Any]:
        """Its `__dict__` and slots, if it was pickled the usual way."""
        state = self.state
        if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:
            return state[0] | state[1] if type(state[0]) is dict else state[1]
        return state if type(state) is dict else {}


class Persistent(Struct, eq=False):
    """A reference to something outside the pickle, which for torch is a storage."""

    id: Any


class Key(Struct, eq=False):
    """A dict key that is never hashed, since hashing a tuple can be made to take for ever."""

    value: Any


class Blob(Struct, eq=False):
    """A long string, left where it is."""

    span: Span
    text: bool


class StateDict(dict[Any, Any]):
    """An OrderedDict. One that came from `state_dict()` has `_metadata` in its `state`."""

    __slots__ = ("state",)
    state: Any


def as_bytes(value: Any) -> bytes | None:
    """Protocols before 3 spell bytes as a call that encodes a string."""
    try:
        if type(value) is Object and value.maker == "_codecs.encode" and value.args:
            value = value.args[0]
        if type(value) is Blob:
            data = value.span.read()
            return data.decode().encode("latin-1") if value.text else data
        if type(value) is str:
            return value.encode("latin-1")
    except UnicodeError:
        return None
    return value if type(value) is bytes else None
