"""Budgets as people type them: `7B`, `1e6`, `1,500,000`, `2GB`, `512 MiB`."""

import re
from decimal import Decimal

from modinspect.errors import InspectError

# A comma must group thousands: "1,5" may mean 1.5.
_QUANTITY = re.compile(r"((?:\d{1,3}(?:[,_ ]\d{3})+|\d*)(?:\.\d+)?(?:e\+?\d{1,2})?)\s*([a-z]*)")
_DECIMAL = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_COUNTS = _DECIMAL | {"b": 10**9, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_BYTES = {"bytes": 1} | {
    prefix + ending: size
    for prefix, size in (_DECIMAL | {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}).items()
    for ending in ("", "b")
}


def parse_count(option: str, typed: object) -> int:
    return _parse(option, typed, _COUNTS, 'a count such as 1500000, "125M" or "7B"')


def parse_bytes(option: str, typed: object) -> int:
    return _parse(option, typed, _BYTES, 'a size such as 1500000, "2GB" or "512MiB"')


def _parse(option: str, typed: object, units: dict[str, int], expected: str) -> int:
    match = _QUANTITY.fullmatch(str(typed).strip().lower())
    if match and match[2] in units and match[1][:1] not in ("", "e"):
        amount = Decimal(re.sub("[,_ ]", "", match[1])) * units[match[2]]
        if match[2] or amount == int(amount):
            return int(amount)
    raise InspectError(f"{option} takes {expected}, but got {typed!r}.")
