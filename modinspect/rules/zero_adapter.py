import re
from collections.abc import Iterator

from modinspect.rules.facts import Facts
from modinspect.rules.rule import CannotCheck, Fault, rule

_SECOND_FACTOR = re.compile(r"(^|[._])lora[_.](b|up)($|[._])", re.IGNORECASE)


@rule("warning")
def zero_adapter(facts: Facts) -> Iterator[Fault]:
    """A saved LoRA adapter whose every `lora_B` is zero.

    B starts at zero, so this adapter changes nothing: it was saved before training, its parameters
    were not in the optimizer, or a fresh copy was saved in place of the trained one.

    Check that the adapter's parameters are in the optimizer, and save the model that was trained.

    One `lora_B` that is not zero is enough. A model that is built from code is not checked.
    """
    entries = facts.stored.entries if facts.stored else ()
    factors = [e for e in entries if _SECOND_FACTOR.search(e.name) and 0 not in (e.shape or ())]
    if not all(entry.read for entry in factors):
        raise CannotCheck("the tensors have no values")
    if factors and not any(chunk.any() for e in factors if e.read for chunk in e.read()):
        yield Fault(
            subjects=tuple(entry.name for entry in factors),
            message="Every lora_B is zero, as before training, so this adapter changes nothing.",
            fix="Check that the optimizer had the adapter's parameters, and which model was saved.",
        )
