"""The architecture that a file of bare weights was recognised as."""

from typing import Any

from msgspec import Struct


class Recognised(Struct, frozen=True, kw_only=True):
    """`init` holds the arguments that build it. `others` fit the shapes as well."""

    library: str
    name: str
    init: dict[str, Any] = {}
    others: tuple[str, ...] = ()  # each as --model takes it
    notes: tuple[str, ...] = ()  # all this in sentences, with the headline first
