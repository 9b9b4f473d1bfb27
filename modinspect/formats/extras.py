"""What a state dict holds besides tensors, which only a faithful copy of it needs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from modinspect.formats.inert import Global, Key, Object, as_bytes
from modinspect.formats.limits import MAX_NESTING
from modinspect.formats.rebuild import is_tensor, size_of
from modinspect.formats.walk import Walker, children, is_single, label
from modinspect.report.inventory import Entry, Extras, Opaque

_MAX_VALUES = 1_000_000
# A module stores these under one key, whatever they are made of.
_WHOLE = ("_extra_state", "_packed_params")


def extras_of(node: Any, walker: Walker) -> Callable[[], Extras]:
    """Put off until it is asked for. A plain state dict is not kept alive for that."""
    noted = noted_modules(node)
    is_plain = isinstance(node, dict) and all(map(is_tensor, node.values()))
    return partial(_extras, None if is_plain else node, noted, None if is_plain else walker)


def _extras(node: Any, noted: dict[str, Any], walker: Walker | None) -> Extras:
    versions = {
        fqn: fields["version"]
        for fqn, fields in noted.items()
        if isinstance(fields, dict) and type(fields.get("version")) is int
    }
    return Extras(values=_Finder(walker).search("", node) if walker else {}, versions=versions)


def noted_modules(node: Any) -> dict[str, Any]:
    """What `state_dict()` notes about each module, beside the tensors."""
    state = getattr(node, "state", None)
    noted = state.get("_metadata") if type(state) is dict else None
    return {k: v for k, v in noted.items() if type(k) is str} if isinstance(noted, dict) else {}


class _Finder:
    def __init__(self, walker: Walker) -> None:
        self._walker = walker
        self._left = _MAX_VALUES
        self._path: list[Any] = []
        self.values: dict[str, Any] = {}

    def search(self, prefix: str, node: Any) -> dict[str, Any]:
        """A container of tensors gives them dotted names, so its other items get such names too."""
        if is_single(node) or (type(node) is Object and self._walker.members(node)):
            return self.values
        self._path.append(node)
        for key, value in children(node):
            name = prefix + label(key)
            if is_single(value) or any(value is above for above in self._path):
                continue
            self._walker.begin()
            if name.endswith(_WHOLE) or not self._walker.contents(value, name, self._path):
                self.values[name] = self._plain(name, value, 0)
            else:
                self.search(f"{name}.", value)
        self._path.pop()
        return self.values

    def _plain(self, name: str, node: Any, depth: int) -> Any:
        self._left -= 1
        if self._left < 0 or depth > MAX_NESTING // 4:
            return Opaque("very large value")
        if is_tensor(node):
            return self._walker.rebuilder.entry(name, node)
        if type(node) in (bool, int, float, str, type(None), Entry):
            return node
        if type(node) is Key:
            return self._plain(name, node.value, depth)
        if type(node := size_of(node)) in (list, tuple):
            items = [self._plain(name, item, depth + 1) for item in node]
            return next((item for item in items if type(item) is Opaque), type(node)(items))
        if isinstance(node, dict):
            pairs = self._plain(name, list(node.items()), depth)
            is_plain = type(pairs) is list and all(type(key) in (str, int) for key, _ in pairs)
            return dict(pairs) if is_plain else pairs if type(pairs) is Opaque else Opaque("dict")
        if type(node) is Global:
            return Opaque(node.name, is_name=True)
        if type(node) is not Object or node.maker == "_codecs.encode":
            is_text = getattr(node, "text", False)
            return node.span.read().decode(errors="replace") if is_text else as_bytes(node)
        return Opaque(node.class_name)
