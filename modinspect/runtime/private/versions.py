"""The version of each module, which `state_dict()` notes and `load_state_dict` consults."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any


def versions_in(state: Mapping[str, Any]) -> dict[str, int]:
    noted = getattr(state, "_metadata", {})
    return {fqn: fields["version"] for fqn, fields in noted.items() if "version" in fields}


def with_versions(values: Mapping[str, Any], versions: Mapping[str, int]) -> OrderedDict[str, Any]:
    state: Any = OrderedDict(values)
    if versions:
        state._metadata = OrderedDict((fqn, {"version": n}) for fqn, n in versions.items())
    return state  # type: ignore[no-any-return]
