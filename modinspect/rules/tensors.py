"""What the rules about values have in common."""

import shlex

from modinspect.report.inventory import Entry
from modinspect.rules.facts import Facts, lacks_values
from modinspect.rules.rule import CannotCheck


def is_parameter(entry: Entry) -> bool:
    """A state dict does not say, so there the name decides."""
    unknown = entry.kind == "unknown"
    return entry.name.endswith(("weight", "bias")) if unknown else entry.kind == "parameter"


def with_values(facts: Facts) -> list[Entry]:
    entries = facts.distinct()
    if lacks_values(entries):
        raise CannotCheck("the tensors have no values")
    return [entry for entry in entries if entry.read]


def mend(facts: Facts, advice: str, section: str = "") -> str:
    """The advice, and the `convert` command for a fault that it repairs."""
    if facts.convert is None:
        return advice
    if not section and facts.stored and any(c.role == "model" for c in facts.stored.companions):
        section = facts.stored.section or ""
    key = f" --key {shlex.quote(section)}" if section else ""
    return f"{advice} To write a mended copy: {facts.convert}{key}"


def digest(entry: Entry) -> bytes:
    from hashlib import blake2b

    assert entry.read is not None
    hashed = blake2b()
    for chunk in entry.read():
        hashed.update(chunk.tobytes())
    return hashed.digest()
