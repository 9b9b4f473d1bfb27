"""What the rules about values have in common."""

from modinspect.report.inventory import Entry
from modinspect.rules.facts import Facts
from modinspect.rules.rule import CannotCheck


def is_parameter(entry: Entry) -> bool:
    """A state dict does not say, so there the name decides."""
    unknown = entry.kind == "unknown"
    return entry.name.endswith(("weight", "bias")) if unknown else entry.kind == "parameter"


def with_values(facts: Facts) -> list[Entry]:
    entries = [entry for entry in facts.distinct() if entry.shape and 0 not in entry.shape]
    if entries and not any(entry.read for entry in entries):
        raise CannotCheck("the tensors have no values")
    return [entry for entry in facts.distinct() if entry.read]


def digest(entry: Entry) -> bytes:
    from hashlib import blake2b

    assert entry.read is not None
    hashed = blake2b()
    for chunk in entry.read():
        hashed.update(chunk.tobytes())
    return hashed.digest()
